"""Reductions, scans, sorting and products."""

from support.adapters import *


def reduction(name):
    def call(x, dim=None, keepdim=False, **options):
        needs(dim != () or name not in ("all", "any"), "an empty list of dimensions")
        return neap[name](x, None if dim in ((), []) else from1(dim), keepdim=keepdim, **options)

    return call


def spread(name):
    def call(x, dim=None, unbiased=None, keepdim=False, correction=None):
        if isinstance(dim, bool):
            dim, unbiased = None, dim
        return reduction(name)(x, dim, keepdim, correction=correction if unbiased is None else int(unbiased))

    return call


def norm(x, p=2, dim=None, keepdim=False):
    needs(p != "nuc", "the nuclear norm, which is linalg.matrix_norm's")
    return reduction("norm")(x, dim, keepdim, p=2 if p == "fro" else p)


def position(name):
    return lambda x, dim=None, keepdim=False: from0(neap[name](x, from1(dim), keepdim=keepdim))


def sort(name):
    def stable(x, dim=-1, descending=False, stable=None):
        return getattr(torch, name)(x, dim=dim, descending=descending, stable=True)

    def call(x, dim=-1, descending=False, stable=None):
        return from0(neap[name](x, from1(dim), descending=descending))

    return Op(call, reference=stable)


def topk(x, k, dim=-1, largest=True, is_sorted=True):
    return from0(neap.topk(x, k, from1(dim), largest=largest))


def chosen_values(results, x, k, dim=-1, *_):
    """PyTorch may give any of several equal elements."""
    return results[0], x.gather(dim, results[1])


def searchsorted(edges, values, out_int32=False, right=False, side=None, sorter=None):
    lacks(out_int32=out_int32, sorter=sorter)
    return from0(neap.searchsorted(edges, values, right=right or side == "right"))


def bincount(ids, weights=None, minlength=0):
    classes = max(minlength, int(ids.max()) + 1 if ids.numel() else 0)
    needs(weights is None or weights.is_floating_point(), "integer weights, which PyTorch sums as float64")
    return neap.bincount(from1(ids), classes, weights=weights)


ADAPTERS = {
    **same("matmul outer"),
    **{name: reduction(name) for name in "all any logsumexp max mean min prod sum".split()},
    **{name: neap.matmul for name in "bmm dot mm mv".split()},
    "__rmatmul__": lambda a, b: neap.matmul(b, a),
    "amax": reduction("max"),
    "amin": reduction("min"),
    "argmax": position("argmax"),
    "argmin": position("argmin"),
    "argsort": sort("argsort"),
    "bincount": bincount,
    "bucketize": lambda values, edges, **options: searchsorted(edges, values, **options),
    "cumprod": lambda x, dim, dtype=None: neap.cumprod(x, from1(dim), dtype=dtype),
    "cumsum": lambda x, dim, dtype=None: neap.cumsum(x, from1(dim), dtype=dtype),
    "einsum": lambda operands, spec: neap.einsum(spec, *operands),
    "max/reduction_with_dim": Op(reduction("max"), view=first),
    "min/reduction_with_dim": Op(reduction("min"), view=first),
    "norm": norm,
    "searchsorted": searchsorted,
    "sort": sort("sort"),
    "std": spread("std"),
    "topk": Op(topk, view=chosen_values),
    "var": spread("var"),
    "vdot": neap.linalg.vecdot,
}
