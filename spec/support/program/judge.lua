-- Decides whether two runs of a random program differ by more than rounding. Integers must match.
-- Floats may differ by the tolerance of the program's roughest dtype, relative to the tensor's own
-- size. Terms that cancel leave more than that, so a larger gap passes if it is within a few times
-- the distance of the wanted run from the same program in float64.
local dtypes = require "spec.support.dtypes"

local NOISE_SLACK = 6
local MOST_SLACK = 16 -- tolerances, of the largest value or 1, that no noise excuses
local FEW = 16 -- the noise in so few elements may be low by chance
local LEAST_SCALE = 2 ^ -14 -- where the steps between float16 values stop shrinking

local function exact(x, device) return x:to(device, "float64") end

-- A wrong element shows in the largest magnitude, and a slight error in all of them in the mean square.
local function sizes(x)
  return { largest = x:abs():max():item(), rms = x:square():mean():sqrt():item() }
end

local function kind(entry) return ("%s [%s]"):format(entry[2], table.concat(entry[1].shape, ", ")) end

local function describe(entry, a, b, gap, scale)
  local gaps = (a - b):abs():flatten()
  local rest, index = gaps:argmax():item() - 1, {}
  for d = b.ndim, 1, -1 do
    index[d], rest = rest % b:size(d) + 1, math.floor(rest / b:size(d))
  end
  return ("%s, %s, is off by %.3g among values up to %.3g (rms %.3g in %.3g): [%s] is %.9g, not %.9g"):format(
    entry.what,
    kind(entry),
    gap.largest,
    scale.largest,
    gap.rms,
    scale.rms,
    table.concat(index, ", "),
    a:item(unpack(index)),
    b:item(unpack(index))
  )
end

-- How far a subject is from its float64 twin, at worst over the calls.
local function noise_of(subject, wanted, wide)
  local worst = { largest = 0, rms = 0 }
  for i, entry in ipairs(wanted) do
    if entry.subject == subject then
      for measure, size in pairs(sizes(exact(entry[1], wanted.device) - wide[i][1])) do
        worst[measure] = math.max(worst[measure], size)
      end
    end
  end
  return worst
end

-- Returns the first difference, in words. `run_wide` gives the float64 run.
return function(got, wanted, tolerance, run_wide)
  if #got ~= #wanted then return ("%d tensors were seen, not %d"):format(#got, #wanted) end
  local wide
  local function is_rounding(entry, gap, scale)
    if not dtypes.is_float(entry[2]) then return false end
    if gap.largest > MOST_SLACK * tolerance * math.max(scale.largest, 1) then return false end
    local least = (entry[1]:numel() < FEW or scale.largest == 0) and 1 or LEAST_SCALE
    local floor = math.min(tolerance, dtypes.tolerance "float32") / 8 -- a sum that should be 0
    local function is_within(noise)
      return gap.largest
          <= 2 * tolerance * math.max(scale.largest, least) + floor + NOISE_SLACK * noise.largest
        and gap.rms
          <= tolerance / 2 * math.max(scale.rms, least) + floor + NOISE_SLACK * noise.rms
    end
    if is_within { largest = 0, rms = 0 } then return true end
    wide = wide or run_wide()
    return is_within(noise_of(entry.subject, wanted, wide))
  end
  for i, entry in ipairs(wanted) do
    if kind(got[i]) ~= kind(entry) then
      return ("%s is %s, not %s"):format(entry.what, kind(got[i]), kind(entry))
    end
    if entry[1]:numel() > 0 then
      local a, b = exact(got[i][1], wanted.device), exact(entry[1], wanted.device)
      local gap = sizes(a - b)
      if gap.largest ~= 0 then
        local scale = sizes(b)
        if scale.rms == math.huge or scale.rms ~= scale.rms then return end -- the program overflowed
        if not is_rounding(entry, gap, scale) then return describe(entry, a, b, gap, scale) end
      end
    end
  end
end
