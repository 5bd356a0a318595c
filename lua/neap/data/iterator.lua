-- Iterators whose position a checkpoint can hold.

---@class DataIterator
---@field state_dict fun(self: DataIterator): table
---@field load_state_dict fun(self: DataIterator, state: table)
---@overload fun(): ...: Tensor

---@param turn fun(): ...: Tensor
---@param save fun(): table
---@param restore fun(state: table) raises, and changes nothing, if the state does not fit
---@return DataIterator
return function(turn, save, restore)
  local methods = { state_dict = save, load_state_dict = function(_, state) restore(state) end }
  return setmetatable({}, { __call = turn, __index = methods }) --[[@as DataIterator]]
end
