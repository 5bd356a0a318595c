-- Compiles the kernels that passes have written: together where it can, and each source once.
local core = require "neap.core"

---@param list Step[] of one device and header
local function compile_together(list)
  local number_of, names, texts = {}, {}, { ('#include "cuda/%s.cuh"'):format(list[1].header) }
  for _, s in ipairs(list) do
    if not number_of[s.source] then
      names[#names + 1] = "fused_" .. #names + 1
      texts[#texts + 1] = 'extern "C" __global__ void ' .. s.source:gsub("NAME", names[#names])
      number_of[s.source] = #names
    end
  end
  local functions = core.compile(list[1].device, table.concat(texts, "\n"), names)
  for _, s in ipairs(list) do
    s.attrs[1] = functions[number_of[s.source]]
  end
end

---@param steps Step[]
---@return Step[] steps
return function(steps)
  local batches = {}
  for _, s in ipairs(steps) do
    if s.source then
      local key = s.device .. s.header
      batches[key] = batches[key] or {}
      table.insert(batches[key], s)
    end
  end
  for _, list in pairs(batches) do
    compile_together(list)
  end
  return steps
end
