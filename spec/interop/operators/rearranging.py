"""Dimensions, grids, writes at ids, products and bits."""

from support.adapters import *


def on_device(name):
    def call(x, *arguments, dtype=None, device=None):
        needs(device in (None, "cpu"), "a device of the sample's own")
        return neap[name](*arguments, dtype=dtype or x.dtype, device=device)

    return call


def at_least(name):
    return lambda x: needs(torch.is_tensor(x), "a list in place of a tensor") or neap[name](x)


def broadcast_shapes(*shapes):
    return neap.broadcast_shapes(*([shape] if isinstance(shape, int) else shape for shape in shapes))


def tensor_split(x, cuts, dim=0):
    needs(not torch.is_tensor(cuts), "a tensor in place of a number")
    if not isinstance(cuts, int):
        places = [cut % x.shape[dim] if cut < 0 else cut for cut in cuts]
        needs(places == sorted(places), "parts that overlap")
        cuts = from1(cuts)
    return neap.tensor_split(x, cuts, from1(dim))


def logspace(start, end, steps, base=10, dtype=None, device=None):
    needs(not any(torch.is_tensor(x) or isinstance(x, complex) for x in (start, end)), "a tensor in place of a number")
    needs(dtype is None or dtype.is_floating_point, "powers cut to integers")
    return neap.logspace(start, end, steps, base=base, dtype=dtype, device=device)


def triangle(name):
    return lambda rows, columns, offset=0, **options: from0(neap[name](rows, columns, offset=offset, **options))


def wrapped(ids, size):
    """An index tensor has no negative ids in neap."""
    return from1(torch.where(ids < 0, ids + size, ids))


def index_put(x, ids, source, accumulate=False):
    needs(ids[0].dtype != torch.bool, "a mask, which brackets take")
    return neap.index_put(x, from1(ids), source, accumulate=accumulate)


def index_fill(x, dim, ids, value):
    return neap.index_fill(x, from1(dim), wrapped(ids, x.shape[dim] if x.ndim else 1), value)


def reducing(name):
    return lambda x, dim, ids, *rest, **options: neap[name](x, from1(dim), from1(ids), *rest, **options)


def span(x, dim, start, end, step):
    start, end, step = slice(start, end, step).indices(x.shape[dim])
    return [start + 1, max(start, end), step]


def slice_of(x, dim=0, start=None, end=None, step=1):
    return lua("x[key]", x=x, key=[[]] * (dim % x.ndim) + [span(x, dim, start, end, step)])


def unravel_index(ids, shape):
    needs(len(shape) > 0 and min(shape) > 0, "a shape with no positions")
    needs(max(shape) < 2**53, "a size that no Lua number holds")
    results = neap.unravel_index(from1(ids), shape)
    return [along - 1 for along in (results if len(shape) > 1 else [results])]


def nonzero_static(x, size):
    return from0(neap.nonzero_static(x, size, fill_value=0))


def take_along_dim(x, ids, dim=None):
    return neap.take_along_dim(x, wrapped(ids, x.numel() if dim is None else x.shape[dim]), from1(dim))


def tensordot(a, b, dims=2):
    if not isinstance(dims, int):
        needs(all(a.shape[i] == b.shape[j] for i, j in zip(*dims)), "summed dimensions that broadcast")
        dims = from1(dims)
    return neap.tensordot(a, b, dims)


def rsub(a, b, alpha=1):
    return lacks(alpha=alpha != 1) or neap.sub(b, a)


ADAPTERS = {
    **same("bitwise_and bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift bitwise_xor gcd lcm"),
    **same("copysign deg2rad fmax fmin frexp heaviside isneginf isposinf ldexp logaddexp2 nextafter rad2deg signbit"),
    **same("broadcast_tensors cartesian_prod column_stack dstack hstack inner masked_scatter vstack"),
    **{name: neap[name] for name in "addbmm addmm addmv addr baddbmm meshgrid".split()},
    **{name: at_least(name) for name in "atleast_1d atleast_2d atleast_3d".split()},
    **{f"__r{name}__": neap[f"bitwise_{name}"] for name in ("and", "or", "xor")},
    **{name: reducing(name) for name in ("index_reduce", "scatter_reduce")},
    **{name: triangle(name) for name in ("tril_indices", "triu_indices")},
    **{f"new_{name}": on_device(name) for name in ("full", "ones", "zeros")},
    "T": lambda x: neap.permute(x, list(range(x.ndim, 0, -1))),
    "argwhere": Op(lambda x: from0(neap.nonzero(x)), compiles=False),
    "broadcast_shapes": broadcast_shapes,
    "combinations": lambda x, r=2, **options: neap.combinations(x, r, **options),
    "dsplit": lambda x, cuts: tensor_split(x, cuts, 2),
    "equal": Op(neap.equal, compiles=False),
    "expand_as": lambda x, other: neap.expand(x, other.shape),
    "fliplr": lambda x: neap.flip(x, 2),
    "flipud": lambda x: neap.flip(x, 1),
    "hsplit": lambda x, cuts: tensor_split(x, cuts, min(1, x.ndim - 1)),
    "index_fill": index_fill,
    "index_put": index_put,
    "logspace": logspace,
    "mT": lambda x: needs(x.ndim > 1, "no matrix") or neap.transpose(x, -2, -1),
    "movedim": lambda x, source, target: neap.movedim(x, from1(source), from1(target)),
    "new_empty": Op(on_device("empty"), values=False),
    "nonzero_static": nonzero_static,
    "put": lambda x, ids, source, accumulate: neap.put(x, wrapped(ids, x.numel()), source, accumulate=accumulate),
    "ravel": neap.flatten,
    "reshape_as": lambda x, other: neap.reshape(x, other.shape),
    "rot90": lambda x, k=1, dims=(0, 1): neap.rot90(x, k, from1(dims)),
    "rsub": rsub,
    "scalar_tensor": lambda value, dtype=None, device=None, requires_grad=False: neap.full(
        [], value, dtype=dtype, device=device
    ),
    "select_scatter": lambda x, source, dim, at: neap.select_scatter(x, source, from1(dim), from1(at)),
    "slice": slice_of,
    "slice_scatter": lambda x, source, dim, *rest: neap.slice_scatter(x, source, from1(dim), span(x, dim, *rest)),
    "sum_to_size": lambda x, *shape: needs(x.ndim > 0, "nothing to sum") or neap.sum_to_size(x, *shape),
    "take": lambda x, ids: neap.take(x, wrapped(ids, x.numel())),
    "take_along_dim": take_along_dim,
    "tensor_split": tensor_split,
    "tensordot": tensordot,
    "unfold": lambda x, dim, size, step: neap.unfold(x, from1(dim), size, step),
    "unravel_index": unravel_index,
    "view_as": lambda x, other: neap.view(x, other.shape),
    "vsplit": tensor_split,
}

LEFT_OUT = {
    "strides set by hand, where neap has views": """
        as_strided as_strided_scatter empty_permuted empty_strided new_empty_strided
    """,
    "a tensor's shape is fixed in neap": "resize_ resize_as_",
    "pow after a cast to float64": "float_power",
    "gives its argument": "positive",
}
