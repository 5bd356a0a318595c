-- What `expand` and `lower` leave of elementwise ops, reductions and the library's formulas.
local dtype = require "neap.base.dtype"
local expand = require "neap.compile.passes.expand"
local shader = require "neap.compile.shaders.shader"
local view = require "neap.compile.ir.view"

local maps = {} ---@type table<string, ShaderTemplate>

function maps.elementwise(f, s, target) -- a division of integers
  local divisor = s.inputs[2] or f:set(f:new("int64", {}), s.numbers[2])
  shader(f, target, {
    code = "if (divisor(place(i)) == 0) raise(flag, ZERO_DIVISOR, 0L, 0L);",
    reads = { divisor = divisor },
    walks = { place = divisor },
    count = view.count(divisor),
  })
  f:into(s.outputs[1], s.op, s.inputs[1] or s.numbers[1], divisor)
  f.steps[#f.steps].has_safe_divisor = true
end

function maps.ramp(f, s, target)
  local out = s.outputs[1]
  local is_narrow = dtype.is_float(out.dtype) and out.dtype ~= "float64"
  shader(f, target, {
    code = "set_values(place(i), fma(by, real(i), first));",
    writes = { values = out },
    walks = { place = out },
    numbers = { first = s.attrs[1], by = s.attrs[2] },
    real = is_narrow and dtype.widest(s.device) or "float64",
    count = view.count(out),
  })
end

function maps.reduce(f, s)
  local x, out = s.inputs[1], s.outputs[1]
  if view.count(x) == 0 then
    f:set(out, ({ sum = 0, mean = 0 / 0, prod = 1 })[s.op])
    return
  end
  local kept, line, whole = { unpack(x.shape) }, {}, f:as "int64"
  for i = 3, #s.attrs do
    kept[s.attrs[i]] = 1
  end
  for d, size in ipairs(x.shape) do
    line[d] = size / kept[d]
  end
  local op = s.op:gsub("^arg", "")
  local found = f:primitive(op, "reduce", f:new(f.compute, kept), x, s.attrs)
  if op ~= s.op then -- the first place that has the extreme, which is NaN if any is
    local is_found = f:op("logical_or", f:op("eq", x, found), f:op("isnan", x))
    local places = whole:op("where", is_found, f:ramp(line) + 1, view.count(x))
    found = whole:primitive("min", "reduce", f:new("int64", kept), places, s.attrs)
  end
  found.formula:set(out, view.of(found.buffer, out.shape))
end

function maps.is_sound(f, s) -- after nothing
  f:primitive(s.op, s.kernel, s.outputs[1], f:set(f:new("bool", {}), 0), {})
end

-- These have an empty operand. So will some steps of their formulas, which then come back here.
for kernel in ("squares sum_squares norm norm_backward cross_entropy adam clip"):gmatch "%S+" do
  maps[kernel] = function(f, s, target)
    for _, each in ipairs(expand({ s }, function() return target end)) do
      table.insert(f.steps, each)
    end
  end
end

return maps
