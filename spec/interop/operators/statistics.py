"""Statistics, sets, differences and distances."""

from support.adapters import *

F = "nn.functional."


def dims_of(dim):
    return None if dim == () or dim == [] else from1(dim)


def reduction(name):
    return lambda x, dim=None, **options: neap[name](x, dims_of(dim), **options)


def with_mean(name):
    def call(x, dim=None, unbiased=None, keepdim=False, correction=None):
        if isinstance(dim, bool):
            dim, unbiased = None, dim
        correction = correction if unbiased is None else int(unbiased)
        return neap[name](x, dims_of(dim), keepdim=keepdim, correction=correction)

    return call


def median(name):
    def call(x, dim=None, keepdim=False):
        return neap[name](x) if dim is None else from0(neap[name](x, from1(dim), keepdim=keepdim))

    return call


def any_equal(results, x, *arguments, dim_at):
    """Which of several equal elements is named is free, so the position stands for its element."""
    if x.is_floating_point() and x.numel() == x.unique().numel() or x.ndim == 0:
        return results
    dim = arguments[dim_at] if len(arguments) > dim_at else -1
    ids = results[1] if results[1].ndim == x.ndim else results[1].unsqueeze(dim)
    return results[0].detach(), x.detach().gather(dim, ids)


def quantile(name):
    return lambda x, q, dim=None, **options: neap[name](x, q, from1(dim), **options)


def unique(name):
    def call(x, sorted=True, return_inverse=False, return_counts=False, dim=None):
        results = neap[name](x, from1(dim), return_inverse=return_inverse, return_counts=return_counts)
        return (results[0], results[1] - 1, *results[2:]) if return_inverse else results

    return Op(call, compiles=False)


def histc(x, bins=100, min=0, max=0):
    return neap.histogram(x, bins, range=None if min == max == 0 else [min, max])[0]


def histc_by_edges(x, bins=100, min=0, max=0):
    """histc finds a bin by division, which for a value on an edge may round either way."""
    return torch.histogram(x, bins, range=None if min == max == 0 else (min, max))[0]


def histogramdd(x, bins, **options):
    needs(all(isinstance(edges, int) or edges.diff().ge(0).all() for edges in bins), "edges out of order")
    return neap.histogramdd(x, bins, **options)


def exact_cov(x, aweights=None, **options):
    """PyTorch sums the weights in their own dtype."""
    is_wide = aweights is not None and x.dtype == torch.float64
    return torch.cov(x, aweights=aweights.double() if is_wide else aweights, **options)


def gradient(x, spacing=None, dim=None, edge_order=1):
    return neap.gradient(x, from1(dim), spacing=spacing, edge_order=edge_order)


def trapezoid(name):
    return lambda y, x=None, dx=None, dim=-1: neap[name](y, from1(dim), x=x, dx=dx)


def exact_cdist(a, b, p, _):
    return torch.cdist(a, b, p, "donot_use_mm_for_euclid_dist")


ADAPTERS = {
    **{name: reduction(name) for name in "aminmax count_nonzero nanmean nansum".split()},
    **{name: with_mean(name) for name in ("std_mean", "var_mean")},
    **{name: median(name) for name in ("median", "nanmedian")},
    **{name: quantile(name) for name in ("quantile", "nanquantile")},
    **{name: unique(name) for name in ("unique", "unique_consecutive")},
    **same("corrcoef isin"),
    "cdist": Op(lambda a, b, p, mode: neap.cdist(a, b, p=p), reference=exact_cdist),
    "cov": Op(neap.cov, reference=exact_cov),
    "cummax": lambda x, dim: from0(neap.cummax(x, from1(dim))),
    "cummin": lambda x, dim: from0(neap.cummin(x, from1(dim))),
    "cumulative_trapezoid": trapezoid("cumulative_trapezoid"),
    "diff": lambda x, n=1, dim=-1, prepend=None, append=None: neap.diff(
        x, from1(dim), n=n, prepend=prepend, append=append
    ),
    "gradient": gradient,
    "histc": Op(histc, reference=histc_by_edges),
    "histogram": neap.histogram,
    "histogramdd": histogramdd,
    "kthvalue": Op(
        lambda x, k, dim=-1, keepdim=False: from0(neap.kthvalue(x, k, from1(dim), keepdim=keepdim)),
        view=lambda *arguments: any_equal(*arguments, dim_at=1),
    ),
    "logcumsumexp": lambda x, dim: neap.logcumsumexp(x, from1(dim)),
    "mode": Op(
        lambda x, dim=-1, keepdim=False: from0(neap.mode(x, from1(dim), keepdim=keepdim)),
        view=lambda *arguments: any_equal(*arguments, dim_at=0),
    ),
    "msort": lambda x: neap.sort(x, 1)[0],
    "renorm": lambda x, p, dim, limit: neap.renorm(x, p, from1(dim), limit),
    "trapezoid": trapezoid("trapezoid"),
    "trapz": trapezoid("trapezoid"),
    F + "cosine_similarity": lambda a, b, dim=1, eps=None: neap.cosine_similarity(a, b, from1(dim), eps=eps),
    F + "normalize": lambda x, p=None, dim=1, eps=None: neap.normalize(x, from1(dim), p=p, eps=eps),
    F + "pairwise_distance": neap.pairwise_distance,
    F + "pdist": neap.pdist,
}

LEFT_OUT = {"the norm of a difference": "dist"}
