local expect = require "spec.support.expect"
local neap = require "neap"
local on_devices = require "spec.support.on_devices"

local D = neap.distributions

-- Each makes a batch of two from two positive vectors.
local MAKERS = {
  Normal = D.Normal,
  LogNormal = function(a, b) return D.LogNormal(a, b / 5) end,
  Uniform = function(a, b) return D.Uniform(-a, b) end,
  Exponential = function(a) return D.Exponential(a) end,
  Laplace = D.Laplace,
  Gumbel = D.Gumbel,
  Gamma = D.Gamma,
  Beta = D.Beta,
  StudentT = function(a, b) return D.StudentT(a + 9, a, b) end,
  Dirichlet = function(a, b) return D.Dirichlet(neap.stack({ a, b, a * b }, 2)) end,
  Bernoulli = function(a) return D.Bernoulli { logits = a } end,
  Binomial = function(a) return D.Binomial(40, a / 3) end,
  Geometric = function(a) return D.Geometric(a / 3) end,
  Poisson = function(a) return D.Poisson(a * 8) end,
  OneHotCategorical = function(a, b) return D.OneHotCategorical(neap.stack({ a, b, a }, 2)) end,
  Multinomial = function(a, b) return D.Multinomial(9, { logits = neap.stack({ a, b, -a }, 2) }) end,
  MultivariateNormal = function(a, b)
    return D.MultivariateNormal(a:outer(b), a:outer(a) + b:diag())
  end,
  Independent = function(a, b) return D.Independent(D.Normal(a:outer(a), b), 1) end,
  MixtureSameFamily = function(a, b)
    return D.MixtureSameFamily(D.Categorical(a), D.Normal(a:outer(b), b))
  end,
}
local NO_ENTROPY = { Poisson = true, MixtureSameFamily = true }
local NO_KL = { StudentT = true, Multinomial = true, MixtureSameFamily = true }

-- The mean of independent draws must be within five standard errors.
local function expect_mean(wanted, draws, what)
  local slack = 5 * draws:std(1) / math.sqrt(#draws) + 1e-9
  assert((draws:mean(1) - wanted):abs():le(slack):all():item(), what .. " is off")
end

on_devices("distributions", function(device)
  local OPTIONS = { dtype = "float64", device = device }
  local function tensor(values) return neap.tensor(values, OPTIONS) end

  for name, make in pairs(MAKERS) do
    it(name .. " draws what its moments, entropy and divergence say", function()
      local a, b = tensor { 0.6, 1.9 }, tensor { 1.4, 0.8 }
      local p, q = make(a, b), make(a * 1.3, b * 1.1)
      local x = p:sample(3000)
      assert.same({ 2 }, p.batch_shape)
      assert.same({ 3000, 2, unpack(p.event_shape) }, x.shape)
      assert.same({ 0, 2, unpack(p.event_shape) }, p:sample(0).shape)
      expect_mean(p.mean, x, "the mean")
      expect_mean(p.variance, (x - p.mean):square(), "the variance")
      local logs = p:log_prob(x)
      if not NO_ENTROPY[name] then expect_mean(p:entropy(), -logs, "the entropy") end
      if not NO_KL[name] then
        expect_mean(D.kl_divergence(p, q), logs - q:log_prob(x), "the divergence")
      end
    end)
  end

  it("gives gradients through rsample that are right on average", function()
    for _, name in ipairs { "Gamma", "Beta", "Laplace" } do
      local a = tensor({ 0.3, 25 }):expand(3000, 2):clone()
      a.requires_grad = true
      local d = MAKERS[name](a, 2)
      local wanted = neap.gradients(d.mean:sum(), { a })[1][1]
      expect_mean(wanted, neap.gradients(d:rsample():sum(), { a })[1], name)
      assert.is_false(d:sample().requires_grad)
    end
  end)

  it("has a cdf and its inverse, far into the tail", function()
    local u = tensor { 1e-200, 0.2, 0.5, 0.9 }
    for _, name in ipairs { "Normal", "LogNormal", "Laplace", "Cauchy", "Gumbel" } do
      local d = D[name](1, 2)
      expect.close({ 1, 1, 1, 1 }, d:cdf(d:icdf(u)) / u, 1e-10)
    end
  end)

  it("counts classes from 1", function()
    local d = D.Categorical(tensor { { 0, 1, 3 }, { 1, 0, 0 } })
    local ids = d:sample(2000)
    assert.equal("int64", ids.dtype)
    expect_mean(tensor { 2.75, 1 }, ids:to "float64", "the mean id")
    expect.close({ math.log(0.25), -math.huge }, d:log_prob(2))
    expect.close({ -math.log(0.25) / 4 - math.log(0.75) * 0.75, 0 }, d:entropy())
    expect.error(function() d:log_prob(0):totable() end, "add 1")
  end)

  it("gives -inf outside the support, with finite gradients", function()
    local rate = tensor(2)
    rate.requires_grad = true
    local logs = D.Gamma(3, rate):log_prob(tensor { -1, 0, 1, 0 / 0 })
    expect.close({ -math.huge, -math.huge, math.log(4) - 2, 0 / 0 }, logs)
    expect.close(
      0.5,
      neap.gradients(D.Gamma(3, rate):log_prob(tensor { -1, 1 }):sum(), { rate })[1]
    )
    expect.close({ -math.huge, -math.huge }, D.Poisson(rate):log_prob(tensor { 0.5, -1 }))
    expect.close({ 0, -math.huge }, D.Bernoulli(1):log_prob(tensor { 1, 0 }))
    expect.close(-math.huge, D.Dirichlet(tensor { 1, 2 }):log_prob(tensor { 0.5, 0.6 }))
  end)

  it("keeps float32 draws where their log_prob is finite", function()
    local small = neap.full({ 3 }, 1e-3, { device = device })
    local squashed = D.TransformedDistribution(D.Normal(small, 50), D.TanhTransform())
    for _, d in ipairs { D.Gamma(small, 1), D.Beta(small, small), D.Dirichlet(small), squashed } do
      assert.is_true(d:log_prob(d:sample(200)):isfinite():all():item())
    end
  end)

  it("transforms a distribution, with a draw for each of a transform's parameters", function()
    local loc = tensor { 0, 1 }
    local maps = { D.AffineTransform(loc, -2), D.ExpTransform() }
    local d = D.TransformedDistribution(D.Normal(0, 1, OPTIONS), maps)
    local x = d:sample(5)
    expect.close(D.LogNormal(loc, 2):log_prob(x), d:log_prob(x))
    assert.is_true((x:log() - loc):var(2):gt(1e-9):all():item())
    expect.close({ -math.huge, -math.huge }, d:log_prob(tensor(-1)))
  end)

  it("repeats with a seed, compiled too, and follows its parameters", function()
    local a, b = tensor { 0.6, 1.9 }, tensor { 1.4, 0.8 }
    local outside = D.Beta(a, b)
    local function run()
      local counts = MAKERS.Multinomial(a, b)
      local mixed = MAKERS.MixtureSameFamily(a, b)
      return outside:rsample()
        + counts:log_prob(counts:sample())
        + mixed:sample()
        + neap.poisson(b * 20)
    end
    local compiled = neap.compile(run)
    for seed = 1, 3 do
      a:mul_(1.2)
      neap.seed(seed)
      local wanted = { run(), run() }
      neap.seed(seed)
      expect.close(wanted[1], compiled())
      expect.close(wanted[2], compiled())
    end
    expect.close(a / (a + b), outside.mean)
  end)

  it("works under vmap", function()
    local a = tensor { 0.5, 2, 2 }
    expect.close(
      D.Gamma(a, 2):entropy(),
      neap.vmap(function(x) return D.Gamma(x, 2):entropy() end)(a)
    )
    local draws = neap.vmap(
      function(x) return D.Gamma(x, 2):sample() end,
      { randomness = "different" }
    )(a)
    assert.are_not.equal(draws:item(2), draws:item(3))
  end)

  it("refuses bad parameters, or where it cannot read them, gives NaN", function()
    expect.error(function() D.Normal(0, -1) end, "distributions_spec.lua", "scale is -1", "above 0")
    expect.error(function() D.Beta(tensor { 1, 0 }, 1) end, "concentration1", "above 0")
    expect.error(function() D.Uniform(2, 1) end, "low must be below high")
    expect.error(function() D.Bernoulli(0.5, { logits = 0 }) end, "exactly one of probs, logits")
    expect.error(function() D.Normal(tensor { 1, 2 }, tensor { 1, 2, 3 }) end, "do not broadcast")
    expect.error(function() D.Dirichlet({ 1, 2 }):log_prob(neap.ones(3)) end, "must end with [2]")
    expect.error(function() D.Poisson(1):rsample() end, "Poisson has none")
    expect.error(function() D.kl_divergence(D.Normal(0, 1), D.Poisson(1)) end, "no formula")
    local draw = neap.compile(function(p) return D.Bernoulli(p):sample() end)
    expect.close({ 1, 0 / 0 }, draw(tensor { 1, 2 }))
    expect.close({ 0, 0 / 0 }, neap.poisson(tensor { 0, -1 }))
  end)
end)
