"""Holds the distributions to PyTorch's values and gradients, their draws to SciPy's laws, and L-BFGS to PyTorch's path.

The arguments are a device, and the word `compile`.
"""

import itertools
import sys

import numpy as np
import scipy.stats as st
import torch
import torch.distributions as D
from support import bridge
from support.bridge import lua

COMPILED = "compile" in sys.argv
bridge.start(next((word for word in sys.argv[1:] if word != "compile"), "cpu"), COMPILED)
bridge.run("D = neap.distributions")
torch.set_default_dtype(torch.float64)
torch.manual_seed(0)
failed = []


def real(*shape: int) -> torch.Tensor:
    return torch.randn(shape or (2, 3))


def positive(*shape: int) -> torch.Tensor:
    return real(*shape).exp()


def share() -> torch.Tensor:
    return real().sigmoid()


def spread(*batch: int) -> torch.Tensor:
    a = real(*batch, 3, 3)
    return a @ a.mT + torch.eye(3)


def symmetric(a: torch.Tensor) -> torch.Tensor:
    return (a + a.mT) / 2


# A distribution in Lua, with `a`, `b` and `c` for its tensors; a maker of those; and PyTorch's, if its text differs.
CASES = [
    *((f"D.{name}(a, b)", lambda: (real(), positive(3))) for name in "Normal LogNormal Laplace Cauchy Gumbel".split()),
    *((f"D.{name}(a, b)", lambda: (positive(), positive(3))) for name in ("Gamma", "Beta")),
    *((f"D.{name}(a)", lambda: (positive(),)) for name in ("Exponential", "Poisson", "Dirichlet")),
    ("D.Uniform(a, b)", lambda: (-positive(), positive(3))),
    ("D.StudentT(a, b, c)", lambda: (2 * positive(), real(3), positive())),
    *(
        case
        for start in "Bernoulli( Geometric( Binomial(7, Categorical( OneHotCategorical( Multinomial(7,".split()
        for case in (
            (f"D.{start} a)", lambda: (share(),)),
            (f"D.{start} {{ logits = a }})", lambda: (3 * real(),), f"D.{start} logits=a)"),
        )
    ),
    ("D.MultivariateNormal(a, b)", lambda: (real(), spread())),
    (
        "D.MultivariateNormal(a, { precision_matrix = b })",
        lambda: (real(3), spread(2)),
        "D.MultivariateNormal(a, precision_matrix=b)",
    ),
    (
        "D.MultivariateNormal(a, { scale_tril = b:tril() })",
        lambda: (real(), spread(2)),
        "D.MultivariateNormal(a, scale_tril=b.tril())",
    ),
    ("D.Independent(D.Normal(a, b), 1)", lambda: (real(), positive())),
    ("D.MixtureSameFamily(D.Categorical(a), D.Normal(b, c))", lambda: (share(), real(), positive())),
    ("D.MixtureSameFamily(D.Categorical(a), D.Dirichlet(b))", lambda: (share(), positive(2, 3, 4))),
    *(
        (f"D.TransformedDistribution(D.Normal(a, b), D.{name}Transform())", lambda: (real(), share()))
        for name in "Exp Sigmoid Softplus Tanh".split()
    ),
    (
        "D.TransformedDistribution(D.Gamma(a, 1), { D.AffineTransform(b, c), D.SoftplusTransform() })",
        lambda: (1 + positive(3), real(), -share()),
        "D.TransformedDistribution(D.Gamma(a.expand(2, 3), 1), [D.AffineTransform(b, c), D.SoftplusTransform()])",
    ),
]


def compare(title: str, source: str, theirs: object, tensors: dict) -> None:
    """`theirs` gives PyTorch's result, where it has one."""
    try:
        wanted = theirs()
    except NotImplementedError:
        return
    try:
        got = lua(source, **tensors)
        torch.testing.assert_close(got, wanted, rtol=1e-8, atol=1e-9, equal_nan=True)
        leaves = [x for x in tensors.values() if x.requires_grad]
        if wanted.requires_grad and wanted.isfinite().all():
            upstream = torch.randn_like(wanted)
            options = dict(materialize_grads=True, retain_graph=True)
            sides = (torch.autograd.grad(y, leaves, upstream, **options) for y in (got, wanted))
            for ours, right in zip(*sides):
                if "MultivariateNormal" in source and ours.shape[-2:] == (3, 3):
                    ours, right = symmetric(ours), symmetric(right)
                torch.testing.assert_close(ours, right, rtol=1e-6, atol=1e-7)
    except (AssertionError, bridge.LuaError) as error:
        failed.append(title)
        print(f"WRONG {title}:", " ".join(str(error).split())[:300], flush=True)


def check_formulas(text: str, make: object, python: str | None = None) -> None:
    p_values, q_values = ({name: x.requires_grad_() for name, x in zip("abc", make())} for _ in "pq")
    p, q = (eval(python or text, {"D": D}, values) for values in (p_values, q_values))
    x, has_ids = p.sample((4,)), isinstance(p, D.Categorical)
    compare(f"{text} log_prob", f"{text}:log_prob(x)", lambda: p.log_prob(x), {**p_values, "x": x + has_ids})
    if not has_ids and "Transformed" not in text:
        compare(f"{text} mean", f"{text}.mean", lambda: p.mean, p_values)
        compare(f"{text} variance", f"{text}.variance", lambda: p.variance, p_values)
        compare(f"{text} icdf", f"{text}:icdf(x)", lambda: p.icdf(x.sigmoid() / 2), {**p_values, "x": x.sigmoid() / 2})
        constants = {name: value.detach() if "Gamma" in text else value for name, value in p_values.items()}
        fixed = eval(python or text, {"D": D}, constants)
        compare(f"{text} cdf", f"{text}:cdf(x)", lambda: fixed.cdf(x), {**constants, "x": x})
    compare(f"{text} entropy", f"{text}:entropy()", p.entropy, p_values)
    if "Affine" not in text:
        other = f"(function(a, b, c) return {text} end)(qa, qb, qc)"
        both = {**p_values, **{"q" + name: value for name, value in q_values.items()}}
        compare(f"{text} kl", f"D.kl_divergence({text}, {other})", lambda: D.kl_divergence(p, q), both)
    drawn = lua(f"{text}:sample(5, 4)", **p_values)
    assert drawn.shape == p.sample((5, 4)).shape and p.log_prob(drawn - 1 if has_ids else drawn).isfinite().all(), text


for case in CASES:
    check_formulas(*case)

LAWS = {
    "Normal(1, 2": st.norm(1, 2),
    "LogNormal(1, 0.5": st.lognorm(0.5, scale=np.e),
    "Uniform(-1, 2": st.uniform(-1, 3),
    "Exponential(4": st.expon(scale=0.25),
    "Laplace(1, 2": st.laplace(1, 2),
    "Cauchy(1, 2": st.cauchy(1, 2),
    "Gumbel(1, 2": st.gumbel_r(1, 2),
    "StudentT(0.7, 1, 2": st.t(0.7, 1, 2),
    "Beta(0.3, 40": st.beta(0.3, 40),
    "Geometric(0.1": st.geom(0.1, -1),
    "Bernoulli(0.3": st.bernoulli(0.3),
    **{f"Gamma({a}, 2": st.gamma(a, scale=0.5) for a in (0.02, 0.9, 1, 1.1, 30, 1e9)},
    **{f"Poisson({rate}": st.poisson(rate) for rate in (0.01, 3, 8.5, 700, 1e12)},
    **{f"Binomial({n}, {p}": st.binom(n, p) for n, p in itertools.product((1, 9, 1000, 10**10), (0.003, 0.5, 0.98))},
}
for start, law in {} if COMPILED else LAWS.items():
    x = lua(f"D.{start}, options):sample(100000)", options=dict(dtype=torch.float64, device=None)).numpy()
    shares = law.cdf(x)
    if hasattr(law, "pmf"):  # spread over each step, which makes the shares uniform
        shares -= torch.rand(len(x)).numpy() * law.pmf(x)
    if not st.kstest(shares, "uniform").pvalue > 1e-4:
        failed.append(start)
        print(f"WRONG {start}): the draws do not follow the law")

ROSENBROCK = """(function()
  local a, b, calls = x[{ { 1, 2 } }]:clone(), x[{ { 3, -1 } }]:clone(), 0
  a.requires_grad, b.requires_grad = true, true
  local opt = neap.optim.LBFGS({ a, b }, options)
  for _ = 1, 3 do
    opt:step(function()
      local x = neap.cat { a, b }
      local loss = (100 * (x[{ { 2, -1 } }] - x[{ { 1, -2 } }] ^ 2) ^ 2 + (1 - x[{ { 1, -2 } }]) ^ 2):sum()
      opt:zero_grad()
      loss:backward()
      calls = calls + 1
      return loss
    end)
  end
  return neap.cat { a, b }, calls
end)()"""
WOLFE = dict(line_search_fn="strong_wolfe")
SETTINGS = [WOLFE, dict(lr=0.1), dict(WOLFE, history_size=2, max_iter=7)]
SETTINGS += [dict(WOLFE, lr=1e-3, max_eval=9), dict(WOLFE, lr=50)]
for options in [] if COMPILED else SETTINGS * 3:
    start, calls = real(5), []
    x = start.clone().requires_grad_()
    opt = torch.optim.LBFGS([x], **options)

    def closure() -> torch.Tensor:
        loss = (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()
        opt.zero_grad()
        loss.backward()
        calls.append(loss)
        return loss

    for _ in range(3):
        opt.step(closure)
    got, count = lua(ROSENBROCK, x=start, options=options)
    if count != len(calls) or not torch.allclose(got, x, atol=1e-5):
        failed.append(f"LBFGS {options}")
        print(f"WRONG LBFGS {options}: {count} calls for {len(calls)}, and off by {(got - x).abs().max():.1e}")

assert not failed, failed
print(f"{len(CASES)} distributions agree with PyTorch's")
