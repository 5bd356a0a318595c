-- Rotary positions.
local check = require "neap.base.check"
local core = require "neap.core"
local define = require "neap.base.define"
local dtype = require "neap.base.dtype"
local rule = require "neap.ops.rule"

local ops = core.ops

---@class neap.rope
local M = {}

---The [T, D] table of cosines and sines that the primitive takes. Angles are found in float64,
---since float32 would be a thousandth of a turn off by position 100,000.
---@param x Tensor
---@param base number
---@param offset number|Tensor
---@return Tensor
local function angles_for(x, base, offset)
  local positions, width = x:size(-2), x:size(-1)
  local wide = dtype.widest(x.device)
  local rates = ops.pow(base, ops.ramp(0, -2 / width, wide, x.device, width / 2))
  local angles = (ops.ramp(0, 1, wide, x.device, positions, 1) + offset) * rates
  return ops.cat({ angles:cos(), angles:sin() }, 2):to(dtype.compute(x.dtype))
end

-- Every layer of a model asks for the same table.
local tables, table_count, MOST_TABLES = {}, 0, 8

---@param x Tensor
---@param base number
---@param offset number
---@return Tensor
local function cached_angles(x, base, offset)
  local shape = x.shape
  local key = ("%s %s %d %d %a %a"):format(
    x.device,
    x.dtype,
    shape[#shape - 1],
    shape[#shape],
    base,
    offset
  )
  if not tables[key] then
    if table_count == MOST_TABLES then
      tables, table_count = {}, 0
    end
    tables[key], table_count = core.pin(core.untraced(angles_for, x, base, offset)), table_count + 1
  end
  return tables[key]
end

---Rotary positions: turns each pair of features of [..., T, D] by angles that grow with the row.
---@type fun(x: Tensor, options: { base: number?, offset: number|Tensor?, interleaved: boolean? }?): Tensor
M.rope = define(
  "rope",
  "x",
  { base = 10000, offset = { "value", 0 }, interleaved = false },
  function(x, options)
    local base, offset = options.base, options.offset
    if x.ndim < 2 or x:size(-1) % 2 ~= 0 then
      check.fail(
        "rope",
        "x has shape %s; it must be [..., T, D] with an even D",
        check.shape_text(x.shape)
      )
    end
    if base <= 0 or base ~= base then
      check.fail("rope", "base is %.14g; it must be above 0", base)
    end
    if type(offset) == "number" then
      return ops.rope(x, cached_angles(x, base, offset), options.interleaved)
    end
    if not check.is_tensor(offset) or offset:numel() ~= 1 then
      check.fail("rope", "offset must be one number")
    end
    return ops.rope(x, angles_for(x, base, offset:detach():view {}), options.interleaved)
  end
)

rule.each(
  "rope",
  function(g, angles, interleaved, inverse) return ops.rope(g, angles, interleaved, not inverse) end
)

return M
