-- Probability distributions, by the names of torch.distributions. They are read on first use.
local later = require "neap.base.later"

---@class neap.distributions
---@field kl_divergence fun(p: Distribution, q: Distribution): Tensor
---@field [string] fun(...): Distribution|Transform
local M = {}

for file, names in pairs {
  distribution = "kl_divergence",
  continuous = "Normal LogNormal Uniform Exponential Laplace Cauchy Gumbel",
  gamma = "Gamma Beta Dirichlet StudentT",
  counts = "Bernoulli Binomial Geometric Poisson",
  classes = "Categorical OneHotCategorical Multinomial",
  multivariate = "MultivariateNormal",
  compound = "Independent MixtureSameFamily TransformedDistribution",
  transforms = "AffineTransform ExpTransform SigmoidTransform SoftplusTransform TanhTransform",
} do
  later(M, "neap.distributions." .. file, names)
end

return M
