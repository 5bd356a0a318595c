local Array = require "spec.support.array"
local input = require "spec.support.input"

local function all(value) return input.values({ 20, 100 }, { low = value, high = value }) end

-- Holds the share of draws that are at most `point` to five standard errors.
local function draw(point, share, ...)
  return {
    derivatives = 0,
    dtypes = "float64 float32 bfloat16",
    layouts = { "transposed" },
    samples = { { ... } },
    verify = function(results)
      local draws = results[1]
      local found = Array.total(#draws, function(i) return draws[i] <= point and 1 or 0 end) / 2000
      assert(
        math.abs(found - share) < 5 * math.sqrt(share * (1 - share) / 2000),
        "the share is " .. found
      )
    end,
  }
end

local BLANK = input.values({ 20, 100 }, { constant = true })
local BELOW_ONE_DEVIATION = 0.8413

return {
  bernoulli = draw(0, 0.75, all(0.25)),
  binomial = draw(1, 0.75 ^ 6 + 6 * 0.25 * 0.75 ^ 5, 6, all(0.25)),
  normal = draw(5, BELOW_ONE_DEVIATION, all(3), 2),
  poisson = draw(10, 0.5830, all(10)),
  randint_like = draw(4, 0.4, BLANK, 3, 7),
  bernoulli_ = draw(0, 0.2, BLANK, 0.8),
  cauchy_ = draw(3, 0.75, BLANK, { median = 1, sigma = 2 }),
  exponential_ = draw(0.25, 1 - math.exp(-1), BLANK, { lambd = 4 }),
  geometric_ = draw(2, 0.36, BLANK, 0.2),
  log_normal_ = draw(math.exp(3), BELOW_ONE_DEVIATION, BLANK),
  normal_ = draw(5, BELOW_ONE_DEVIATION, BLANK, { mean = 3, std = 2 }),
  uniform_ = draw(0, 0.25, BLANK, { from = -1, to = 3 }),
}
