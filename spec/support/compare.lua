-- Measures error as max|difference| / max|reference|, and raises if it is too large. NaN and
-- infinities must be matched exactly.
local Array = require "spec.support.array"
local dtypes = require "spec.support.dtypes"
local neap = require "neap"

local compare = {}

local GRADIENT_SLACK = 4 -- a gradient is often several rounded steps
local LEAST_NORMAL_FLOAT16 = 2 ^ -14 -- below it, the steps between values stop shrinking

local function fail(format, ...) error(format:format(...), 0) end

local function text_of(shape) return "[" .. table.concat(shape, ", ") .. "]" end

local function check_shape(what, got, wanted)
  if text_of(got.shape) ~= text_of(wanted.shape) then
    fail("%s has shape %s, not %s", what, text_of(got.shape), text_of(wanted.shape))
  end
end

local function judge(what, gap, scale, tolerance, describe)
  local relative = gap / (scale > 0 and scale or 1)
  if relative <= tolerance then return end
  fail("%s has error %.3g, over %.3g: %s", what, relative, tolerance, describe())
end

local function describe_element(shape, position, got, wanted)
  local index, rest = {}, position - 1
  for d = #shape, 1, -1 do
    index[d], rest = rest % shape[d] + 1, math.floor(rest / shape[d])
  end
  return ("element %s is %.9g, not %.9g"):format(text_of(index), got, wanted)
end

-- Holds a tensor to a plain array, using none of the library's arithmetic.
function compare.to_array(what, tensor, wanted, tolerance)
  check_shape(what, tensor, wanted)
  local got, gap, scale, worst = Array.from_tensor(tensor), 0, 0, nil
  for i, value in ipairs(wanted) do
    value = dtypes.wrap(tensor.dtype, value)
    if math.abs(value) < math.huge then scale = math.max(scale, math.abs(value)) end
    if got[i] ~= value and (got[i] == got[i] or value == value) then
      local distance = math.abs(got[i] - value)
      if distance ~= distance then distance = math.huge end
      if distance > gap then
        gap, worst = distance, i
      end
    end
  end
  judge(
    what,
    gap,
    scale,
    tolerance,
    function() return describe_element(wanted.shape, worst, got[worst], wanted[worst]) end
  )
end

-- Holds one tensor to another, with the CPU's ops. The tolerance defaults to that of its dtype.
function compare.tensors(what, got, wanted, tolerance)
  check_shape(what, got, wanted)
  tolerance = tolerance or dtypes.tolerance(got.dtype)
  if got:numel() == 0 then return end
  local is_short = dtypes.is_float(got.dtype) and got.dtype ~= "float64"
  local function flat(x) return x:detach():to("cpu", is_short and "float32" or "float64"):flatten() end
  local a, b = flat(got), flat(wanted)
  local gaps = (a - b):abs_()
  local gap, scale = gaps:max():item(), b:abs():max():item()
  if gap + scale == math.huge or gap ~= gap then
    gaps:masked_fill_(gaps:isnan(), math.huge)
    gaps:masked_fill_(a:eq(b):logical_or(a:isnan():logical_and(b:isnan())), 0)
    gap, scale = gaps:max():item(), neap.where(b:isfinite(), b, 0):abs():max():item()
  end
  if got.dtype == "float16" then scale = math.max(scale, LEAST_NORMAL_FLOAT16) end
  judge(what, gap, scale, tolerance, function()
    local worst, wrong = gaps:argmax():item(), gaps:gt(tolerance * scale):sum():item()
    local element = describe_element(got.shape, worst, a:item(worst), b:item(worst))
    return ("%s; %d of %d are off"):format(element, wrong, got:numel())
  end)
end

-- Holds one result of `Case:run` to another.
function compare.runs(case, got, wanted)
  if #got ~= #wanted then fail("there are %d results and gradients, not %d", #got, #wanted) end
  local roughest = 0 -- a float32 gradient is no better than the half-precision values behind it
  for i, entry in ipairs(got) do
    local tolerance = dtypes.tolerance(entry[2].dtype)
    roughest = math.max(roughest, tolerance)
    if entry.is_gradient then
      tolerance = GRADIENT_SLACK * math.max(roughest, dtypes.tolerance(case.dtype))
    end
    compare.tensors(entry[1], entry[2], wanted[i][2], tolerance * case.slack)
  end
end

return compare
