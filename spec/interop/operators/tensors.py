"""Making tensors, views, joining, and selecting by ids."""

import math

from support.adapters import *


def dim_of(x, dim):
    needs(x.ndim > 0, "a dimension of a tensor that has none")
    return from1(dim)


def maker(name, **judging):
    def call(*arguments, dtype=None, device=None, requires_grad=None):
        needs(device in (None, "cpu"), "a device of the sample's own")
        return neap[name](*arguments, dtype=dtype, device=device)

    return Op(call, **judging)


def arange(*bounds, end=None, device=None, **options):
    bounds = (*bounds, end) if end is not None else bounds
    start, end, step = map(float, {1: (0, *bounds, 1), 2: (*bounds, 1), 3: bounds}[len(bounds)])
    return neap.arange(start, start + (math.ceil((end - start) / step) - 1) * step, step=step, device=device, **options)


def eye(n, m=None, *, requires_grad=None, **options):
    return needs(m in (None, n), "an identity that is not square") or neap.eye(n, **options)


def linspace(*arguments, device=None, **options):
    needs(not any(map(torch.is_tensor, arguments)), "a tensor in place of a number")
    return neap.linspace(*arguments, device=device, **options)


def randint(*arguments, requires_grad=None, **options):
    low, high, shape = (0, *arguments)[-3:]
    return neap.randint(low, high - 1, shape, **options)


def index(x, key):
    if torch.is_tensor(key):
        return lua("x[key]", x=x, key=key if key.dtype == torch.bool else from1(key))
    entries = []
    for size, entry in zip(x.shape, key if isinstance(key, tuple) else (key,)):
        needs(isinstance(entry, (int, slice)), "a list or an ellipsis among the indices")
        start, stop, step = entry.indices(size) if isinstance(entry, slice) else (None,) * 3
        entries.append([start + 1, stop, step] if step else from1(entry))
    return lua("x[key]", x=x, key=entries)


def cat(tensors, dim=0):
    needs(len({x.ndim for x in tensors}) == 1, "an empty vector among tensors of more dimensions")
    return neap.cat(tensors, from1(dim))


def narrow(x, dim, start, count):
    return neap.narrow(x, from1(dim), from1(int(start)), count)


def pad(x, counts, mode="constant", value=None):
    pairs = {-1 - i: counts[2 * i : 2 * i + 2] for i in range(len(counts) // 2)}
    pairs = {dim: pair for dim, pair in pairs.items() if any(pair)} or {-1: (0, 0)}
    needs(len(pairs) == 1 and x.ndim > 0, "several dimensions at once")
    ((dim, pair),) = pairs.items()
    return neap.pad(x, dim, *pair, mode=mode, value=value)


def repeat_interleave(x, repeats, dim=None, output_size=None):
    needs(not torch.is_tensor(repeats), "a tensor in place of a number")
    return neap.repeat_interleave(x, repeats, from1(dim))


def squeeze(x, dim=None):
    needs(not isinstance(dim, tuple) or len(dim) == 1, "several dimensions at once")
    return neap.squeeze(x, from1(dim[0] if isinstance(dim, tuple) else dim))


def at_ids(name):
    def call(x, dim, ids, *source, alpha=1):
        lacks(alpha=alpha != 1)
        needs(ids.ndim > 0, "ids with no dimension")
        needs(ids.ndim == x.ndim or name.startswith("index"), "empty ids of other dimensions")
        return neap[name](x, dim_of(x, dim), from1(ids), *source)

    return call


def one_hot(ids, num_classes):
    return needs(num_classes > 0, "a count that the ids decide") or neap.one_hot(from1(ids), num_classes)


ADAPTERS = {
    **same("clone contiguous expand reshape t tile view"),
    **{name: maker(name) for name in "full full_like ones ones_like zeros zeros_like".split()},
    **{name: maker(name, values=False) for name in "empty empty_like rand_like randn randn_like".split()},
    **{name: at_ids(name) for name in "gather index_add index_copy index_select scatter scatter_add".split()},
    "__getitem__": Op(index, compiles=False),
    "arange": arange,
    "broadcast_to": neap.expand,
    "cat": cat,
    "chunk": lambda x, count, dim=0: neap.chunk(x, count, from1(dim)),
    "constant_pad_nd": lambda x, counts, value=0: pad(x, counts, value=value),
    "eye": eye,
    "fill": lambda x, value: lua("x:clone():fill_(value)", x=x, value=value),
    "flatten": lambda x, start_dim=0, end_dim=-1: neap.flatten(x, from1(start_dim), from1(end_dim)),
    "flip": lambda x, dims: neap.flip(x, from1(dims)),
    "item": Op(neap.item, compiles=False),
    "linspace": linspace,
    "masked_select": Op(neap.masked_select, compiles=False),
    "multinomial": Op(lambda x, count, **options: neap.multinomial(x, count, **options), values=False),
    "narrow": narrow,
    "nn.functional.one_hot": one_hot,
    "nn.functional.pad": pad,
    "nonzero": Op(lambda x, as_tuple=False: lacks(as_tuple=as_tuple) or from0(neap.nonzero(x)), compiles=False),
    "permute": lambda x, dims: neap.permute(x, from1(dims)),
    "randint": Op(randint, values=False),
    "repeat": neap.tile,
    "repeat_interleave": repeat_interleave,
    "roll": lambda x, shifts, dims=None: neap.roll(x, shifts, from1(dims)),
    "select": lambda x, dim, position: neap.select(x, from1(dim), from1(position)),
    "split": lambda x, sizes, dim=0: neap.split(x, sizes, from1(dim)),
    "split_with_sizes": lambda x, sizes, dim=0: neap.split(x, sizes, from1(dim)),
    "squeeze": squeeze,
    "stack": lambda tensors, dim=0: neap.stack(tensors, from1(dim)),
    "transpose": lambda x, a, b: neap.transpose(x, dim_of(x, a), from1(b)),
    "tril": lambda x, diagonal=0: neap.tril(x, diagonal=diagonal),
    "triu": lambda x, diagonal=0: neap.triu(x, diagonal=diagonal),
    "unbind": lambda x, dim=0: neap.unbind(x, from1(dim)),
    "unflatten": lambda x, dim, sizes: neap.unflatten(x, from1(dim), sizes),
    "unsqueeze": lambda x, dim: neap.unsqueeze(x, from1(dim)),
    "zero_": lambda x: lua("x:clone():zero_()", x=x),
}
