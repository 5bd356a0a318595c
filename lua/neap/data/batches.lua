-- Passes over a data set that is held in tensors.
local check = require "neap.base.check"
local core = require "neap.core"
local iterator = require "neap.data.iterator"
local neap = require "neap"

local read =
  check.signature("batches", "tensors:tensors size:size", { shuffle = true, drop_last = false })

---@param tensors Tensor[]
---@return integer
local function count_rows(tensors)
  if #tensors == 0 then check.fail("batches", "needs at least one tensor") end
  for i, x in ipairs(tensors) do
    if x.ndim == 0 then check.fail("batches", "tensor %d has 0 dimensions, and so no rows", i) end
    if #x ~= #tensors[1] then
      check.fail("batches", "tensor 1 has %d rows and tensor %d has %d", #tensors[1], i, #x)
    end
  end
  return #tensors[1]
end

---An iterator that visits every row once. Each turn gives a copy of the same `size` rows of each
---tensor; the last may give fewer.
---@param ... Tensor[]|integer|{ shuffle: boolean?, drop_last: boolean? } tensors, size, options
---@return DataIterator
return function(...)
  local given, size, options = read(...)
  local tensors, rows, done = { unpack(given) }, count_rows(given), 0
  local order = core.pin(
    options.shuffle and neap.randperm(rows, { device = tensors[1].device })
      or core.ops.ramp(1, 1, "int64", tensors[1].device, rows)
  )
  local function take(count)
    local ids, batch = order:narrow(1, done + 1, count), {}
    for i, x in ipairs(tensors) do
      batch[i] = x:index_select(1, ids:to(x.device))
    end
    done = done + count
    return unpack(batch)
  end
  local function turn()
    local count = math.min(size, rows - done)
    if count < (options.drop_last and size or 1) then return end
    return core.keep(core.mark(), take(count))
  end
  local function restore(state)
    local name = "load_state_dict"
    check.argument(name, "order", "tensor", check.argument(name, "the state", "table", state).order)
    if state.order.ndim ~= 1 or #state.order ~= rows then
      check.fail(name, "the state is of %d rows, not %d", state.order:numel(), rows)
    end
    done = check.argument(name, "done", "count", state.done)
    order:copy_(state.order)
  end
  return iterator(turn, function() return { order = order:clone(), done = done } end, restore)
end
