"""Special functions and random draws."""

import scipy.special
from support.adapters import *

RENAMED = dict(igamma="gammainc", igammac="gammaincc", lgamma="gammaln", mvlgamma="multigammaln")
RENAMED |= {"special.modified_bessel_i0": "i0", "special.modified_bessel_i1": "i1"}
RENAMED |= {name: name for name in "digamma erfinv i0 sinc".split()}


def wave(name, function):
    """These were good to only 6 digits in PyTorch 2.11, so before 2.16 SciPy stands in."""

    def reference(x):
        return torch.as_tensor(function(x.double().numpy())).to(x.dtype if x.is_floating_point() else torch.float32)

    return Op(neap.special[name], reference=reference if torch.__version__ < "2.16" else None)


def polygamma(x, n):
    return neap.special.polygamma(n, x)


def filling(name, *options):
    return Op(lambda x, *values: neap[name](x.clone(), **dict(zip(options, values))), values=False)


def normal(mean, std, size=None, **options):
    return needs(size is None, "a shape in place of a tensor") or neap.normal(mean, std)


def randint_like(x, *bounds, **options):
    low, high = (0, *bounds)[-2:]
    return neap.randint_like(x, low, high - 1, **options)


ADAPTERS = {
    **same(
        """
        chebyshev_polynomial_t chebyshev_polynomial_u chebyshev_polynomial_v chebyshev_polynomial_w entr erfcx
        hermite_polynomial_h hermite_polynomial_he i0e i1 i1e laguerre_polynomial_l legendre_polynomial_p log_ndtr
        modified_bessel_k0 modified_bessel_k1 ndtr ndtri scaled_modified_bessel_k0 scaled_modified_bessel_k1
        shifted_chebyshev_polynomial_t shifted_chebyshev_polynomial_u shifted_chebyshev_polynomial_v
        shifted_chebyshev_polynomial_w spherical_bessel_j0 xlog1py zeta
        """,
        "special.",
        "special.",
    ),
    **{theirs: neap.special[ours] for theirs, ours in RENAMED.items()},
    **{f"special.bessel_{n}": wave(f"bessel_{n}", getattr(scipy.special, n)) for n in ("j0", "j1", "y0", "y1")},
    "special.airy_ai": wave("airy_ai", lambda x: scipy.special.airy(x)[0]),
    "polygamma": polygamma,
    "special.polygamma": polygamma,
    "bernoulli": Op(neap.bernoulli, values=False),
    "cauchy": filling("cauchy_", "median", "sigma"),
    "exponential": filling("exponential_", "lambd"),
    "geometric": Op(lambda x, p: neap.geometric_(x.clone(), p), values=False),
    "log_normal": filling("log_normal_", "mean", "std"),
    "normal": Op(normal, values=False),
    "normal/in_place": filling("normal_", "mean", "std"),
    "randint_like": Op(randint_like, values=False),
    "uniform": filling("uniform_", "from", "to"),
}
