"""Holds the special functions to mpmath's, far into their tails, and to SciPy's at the ends of their domains."""

import itertools
import math
import sys

import mpmath as mp
import numpy as np
import scipy.special as sp
import torch
from support import bridge
from support.bridge import neap

DEVICE = sys.argv[1] if len(sys.argv) > 1 else "cpu"
bridge.start(DEVICE, False)
mp.mp.dps = 40
random = np.random.default_rng(0)
ENDS = [0.0, 1.0, -1.0, 2.0, -2.0, 0.5, -0.5, math.inf, -math.inf, math.nan]


def between(low: float, high: float, count: int = 60) -> np.ndarray:
    return random.uniform(low, high, count)


def powers(low: float, high: float, count: int = 60) -> np.ndarray:
    return 10 ** between(low, high, count)


def join(*parts: np.ndarray) -> np.ndarray:
    return np.concatenate(parts)


def log_cdf(x: mp.mpf) -> mp.mpf:
    return mp.log1p(-mp.ncdf(-x)) if x > 0 else mp.log(mp.ncdf(x))


def quantile(p: float) -> mp.mpf:
    return mp.findroot(lambda x: mp.log(mp.ncdf(x) / p), sp.ndtri(p))


def zeta(s: float, q: float) -> mp.mpf:
    with mp.workdps(400):
        return mp.zeta(s, q)


def gamma_tail(a: float, x: float, upper: bool) -> mp.mpf:
    if x > a or (upper and a < 1):
        tail = mp.gammainc(a, x, mp.inf, regularized=True) if a < 1e3 else by_quadrature(a, x, 1)
        return tail if upper else 1 - tail
    tail = mp.gammainc(a, 0, x, regularized=True) if a < 1e3 else by_quadrature(a, x, -1)
    return 1 - tail if upper else tail


def by_quadrature(a: float, x: float, side: int) -> mp.mpf:
    a, x, unit = mp.mpf(a), mp.mpf(x), side * a / (abs(x - a) + math.sqrt(a))
    marks = [max(unit * k, -x) for k in (0, 3, 12, 70)]
    area = mp.quad(lambda t: mp.exp((a - 1) * mp.log1p(t / x) - t), marks, method="gauss-legendre")
    return abs(area) * mp.exp((a - 1) * mp.log(x) - x - mp.loggamma(a))


REAL, POSITIVE = join(between(-30, 30), between(-2, 2), powers(-300, 0, 20)), join(powers(-300, 0, 20), powers(-2, 2.8))
WIDE = join(REAL, powers(1, 12), -powers(1, 12))
SHAPES = join(powers(-20, 0, 30), powers(-1, 3, 90), powers(3, 14, 30))
NEAR = np.abs(SHAPES + np.sqrt(SHAPES + 1) * between(-1, 1, 150) * powers(-1, 1.4, 150))
A, B = powers(-3, 3, 200), powers(-3, 3, 200)
SHARES = join(between(0, 1, 100), powers(-30, 0, 50), 1 - powers(-15, 0, 50))

# For each: the arguments, mpmath's function, SciPy's, and the size below which the error is absolute.
# That is for the functions with zeros, near which no relative error is small.
CASES = {
    "gamma": ([join(REAL, between(30, 171))], mp.gamma, sp.gamma, 0),
    "gammaln": ([WIDE], lambda x: mp.loggamma(x).real, None, 1),
    "digamma": ([WIDE], mp.digamma, sp.digamma, 1),
    "zeta": ([1 + powers(-8, 1.5), powers(-3, 8)], zeta, lambda s, q: sp.zeta(s, q) if math.isfinite(s) else None, 0),
    "betaln": ([powers(-5, 15), powers(-5, 15)], lambda a, b: mp.log(mp.beta(a, b)), None, 1),
    "gammainc": ([SHAPES, NEAR], lambda a, x: gamma_tail(a, x, False), sp.gammainc, 0),
    "gammaincc": ([SHAPES, NEAR], lambda a, x: gamma_tail(a, x, True), sp.gammaincc, 0),
    "betainc": ([A, B, SHARES], lambda a, b, x: mp.betainc(a, b, 0, x, regularized=True), None, 0),
    "erfcx": ([join(between(-26, 30), powers(-9, 9))], lambda x: mp.exp(x * x) * mp.erfc(x), sp.erfcx, 0),
    "erfinv": ([join(SHARES, -SHARES)], mp.erfinv, sp.erfinv, 0),
    "ndtr": ([between(-37, 9)], mp.ncdf, sp.ndtr, 0),
    "log_ndtr": ([join(REAL, -powers(1, 9))], log_cdf, sp.log_ndtr, 0),
    "ndtri": ([join(SHARES, powers(-320, -30))], quantile, sp.ndtri, 0),
    "sinc": ([WIDE], mp.sincpi, None, 0),
    "spherical_bessel_j0": ([WIDE], mp.sinc, lambda x: sp.spherical_jn(0, x), 0),
    "entr": ([POSITIVE], lambda x: -x * mp.log(x), sp.entr, 0),
    "xlog1py": ([between(-9, 9), powers(-30, 9)], lambda x, y: x * mp.log1p(y), sp.xlog1py, 0),
    "airy_ai": ([join(REAL, between(30, 100))], mp.airyai, None, lambda x: x < 0),
}
WAVE = 0.01 if DEVICE == "cpu" else 5  # NVIDIA states an absolute error of 5e-12
for n in 0, 1:
    CASES |= {
        f"bessel_j{n}": ([WIDE], lambda x, n=n: mp.besselj(n, x), None, WAVE),
        f"bessel_y{n}": ([POSITIVE], lambda x, n=n: mp.bessely(n, x), None, WAVE),
        f"i{n}": ([join(REAL, between(600, 713))], lambda x, n=n: mp.besseli(n, x), None, 0),
        f"i{n}e": ([WIDE], lambda x, n=n: mp.besseli(n, x) * mp.exp(-abs(x)), getattr(sp, f"i{n}e"), 0),
        f"modified_bessel_k{n}": ([POSITIVE], lambda x, n=n: mp.besselk(n, x), getattr(sp, f"k{n}"), 0),
        f"scaled_modified_bessel_k{n}": (
            [abs(WIDE)],
            lambda x, n=n: mp.besselk(n, x) * mp.exp(x),
            getattr(sp, f"k{n}e"),
            0,
        ),
    }
for n in 1, 2, 7, 200:
    points = join(between(-30, 30), powers(-2, 9)) if n < 100 else between(30, 300)
    CASES[f"polygamma {n}"] = ([points], lambda x, n=n: mp.psi(n, x), None, lambda x: x < 0)


def ours(name: str, columns: list) -> np.ndarray:
    name, *order = name.split()
    return neap.special[name](*map(int, order), *(torch.tensor(np.array(each)) for each in columns)).numpy()


failed = []
for name, (columns, exact, at_ends, floor) in CASES.items():
    worst, where = 0.0, None
    for got, *point in zip(ours(name, columns), *columns):
        wanted = exact(*map(mp.mpf if name not in ("ndtri", "gammainc", "gammaincc") else float, point))
        size = max(abs(wanted), float(floor(*point)) if callable(floor) else floor, 1e-300)
        error = 0 if got == float(wanted) else float(abs(got - wanted) / size)
        if not error <= worst:
            worst, where = math.inf if math.isnan(error) else error, point
    print(f"{name:28} {worst:8.1e} at", *(where or []), flush=True)
    if worst > 1e-12:
        failed.append(name)
    points = list(itertools.product(ENDS, repeat=len(columns)))
    for got, point in zip(ours(name, list(zip(*points))), points):
        wanted = at_ends and at_ends(*point)
        if wanted is not None and not np.isclose(got, wanted, rtol=1e-12, atol=0, equal_nan=True):
            print(f"  {name}{point} is {got}, not {wanted}")
            failed.append(name)
assert not failed, failed
