"""Special functions and random draws."""

from support.adapters import *

RENAMED = dict(igamma="gammainc", igammac="gammaincc", lgamma="gammaln", mvlgamma="multigammaln")
RENAMED |= {"special.modified_bessel_i0": "i0", "special.modified_bessel_i1": "i1"}
RENAMED |= {name: name for name in "digamma erfinv i0 sinc".split()}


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
        shifted_chebyshev_polynomial_w spherical_bessel_j0 xlog1py zeta airy_ai bessel_j0 bessel_j1 bessel_y0 bessel_y1
        """,
        "special.",
        "special.",
    ),
    **{theirs: neap.special[ours] for theirs, ours in RENAMED.items()},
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
