---Gives `into` functions whose code is read on first use.
---@generic T: table
---@param into T
---@param module string that returns a table of the functions
---@param names string apart by spaces
---@return T into
return function(into, module, names)
  for name in names:gmatch "%S+" do
    into[name] = function(...) return require(module)[name](...) end
  end
  return into
end
