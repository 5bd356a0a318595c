"""Softmax, norms, convolutions, pools, attention and the first losses."""

from support.adapters import *

F = "nn.functional."


def softmax(name):
    return lambda x, dim, dtype=None: lacks(dtype=dtype not in (None, x.dtype)) or neap[name](x, from1(dim))


def row_norm(name):
    """neap's norms are over one dimension, into which the others are merged."""

    def call(x, shape, *parameters, eps=None):
        needs((eps or 0) >= 0, "a negative eps")
        eps = torch.finfo(x.dtype).eps if eps is None and name == "rms_norm" else eps
        parameters = [None if each is None else each.flatten() for each in parameters]
        return neap[name](x.flatten(-len(shape)), *parameters, eps=eps).view(x.shape)

    return call


def batch_norm(x, mean, variance, weight=None, bias=None, training=False, momentum=0.1, eps=1e-5):
    needs(x.ndim > 1, "an input with no channels")
    needs((weight is None) == (bias is None), "a weight or a bias alone")
    source = """(function()
      local layer = neap.nn[kind](x:size(2), options)
      layer.weight, layer.bias = weight, bias
      if mean then layer.running_mean, layer.running_var = mean:clone(), variance:clone() end
      layer.training = training
      return layer(x)
    end)()"""
    options = dict(eps=eps, affine=weight is not None, track_running_stats=mean is not None, dtype=x.dtype, device=None)
    tensors = dict(x=x, mean=mean, variance=variance, weight=weight, bias=bias)
    return lua(source, kind=f"BatchNorm{max(x.ndim - 2, 1)}d", options=options, training=training, **tensors)


def group_norm(x, groups, weight=None, bias=None, eps=1e-5):
    return needs(eps >= 0, "a negative eps") or neap.group_norm(x, groups, weight, bias, eps=eps)


def linear(x, weight, bias=None):
    return needs(weight.ndim == 2, "a weight that is a vector") or neap.linear(x, weight, bias)


def instance_norm(x, running_mean=None, running_var=None, weight=None, bias=None, use_input_stats=True, **options):
    needs(use_input_stats, "running statistics, which are the layer's")
    return neap.instance_norm(x, weight, bias, eps=options.get("eps"))


def convolution(name):
    return lambda x, weight, bias=None, **options: neap[name](x, weight, bias, **options)


def max_pool(name):
    def call(x, kernel_size, stride=None, padding=0, dilation=1, ceil_mode=False, return_indices=False):
        lacks(ceil_mode=ceil_mode, dilation=torch.tensor(dilation).ne(1).any().item())
        results = neap[name](x, kernel_size, stride=stride, padding=padding, return_indices=return_indices)
        return from0(results) if return_indices else results

    return call


def avg_pool(name):
    def call(x, kernel_size, stride=None, padding=0, ceil_mode=False, count_include_pad=True, divisor_override=None):
        lacks(ceil_mode=ceil_mode, divisor_override=divisor_override)
        lacks(count_include_pad=not count_include_pad and torch.tensor(padding).any().item())
        return neap[name](x, kernel_size, stride=stride or None, padding=padding)

    return call


def adaptive_pool(name):
    def call(x, size, return_indices=False):
        if isinstance(size, (list, tuple)):
            size = [old if new is None else new for old, new in zip(x.shape[-len(size) :], size)]
        return neap[name](x, size)

    return Op(call, view=first)


def interpolate(x, size=None, scale_factor=None, antialias=False, **options):
    lacks(antialias=antialias)
    needs(options.get("mode") != "inter-area", "mode inter-area")
    return neap.interpolate(x, size=size, scale_factor=scale_factor, **options)


def attention(q, k, v, attn_mask=None, is_causal=False, dropout_p=0, enable_gqa=False):
    needs(q.ndim == k.ndim, "queries that broadcast over the batch")
    needs(dropout_p == 0, "random results")
    needs(not is_causal or q.shape[-2] == k.shape[-2], "a causal mask that lines up the first query and key")
    return neap.attention(q, k, v, mask=attn_mask, causal=is_causal)


def cross_entropy(x, target, weight=None, ignore_index=None, reduction="mean"):
    if target.is_floating_point():
        x, target = x.movedim(min(1, x.ndim - 1), -1), target.movedim(min(1, x.ndim - 1), -1)
    else:
        x, target = x.movedim(min(1, x.ndim - 1), -1), from1(target)
    return neap.cross_entropy(x, target, weight=weight, ignore=from1(ignore_index), reduction=reduction)


def loss(name):
    def call(x, target, reduction=None):
        return needs(x.shape == target.shape, "a loss that broadcasts") or neap[name](x, target, reduction=reduction)

    return call


def dropout(x, p=0.5, training=True):
    return needs(training, "argument training") or neap.dropout(x, p)


def by_rank(adapter, *names):
    return {f"{F}{name}{rank}d": adapter(f"{name}{rank}d") for name in names for rank in (1, 2, 3)}


ADAPTERS = {
    **by_rank(convolution, "conv", "conv_transpose"),
    **by_rank(max_pool, "max_pool"),
    **by_rank(avg_pool, "avg_pool"),
    **by_rank(adaptive_pool, "adaptive_avg_pool", "adaptive_max_pool"),
    **{F + name: loss(name) for name in "binary_cross_entropy_with_logits l1_loss mse_loss".split()},
    "log_softmax": softmax("log_softmax"),
    "softmax": softmax("softmax"),
    F + "batch_norm": Op(batch_norm, compiles=False),
    F + "cross_entropy": cross_entropy,
    F + "dropout": Op(dropout, values=False),
    F + "embedding": lambda weight, ids: neap.embedding(from1(ids), weight),
    F + "group_norm": group_norm,
    F + "instance_norm": instance_norm,
    F + "interpolate": interpolate,
    F + "layer_norm": row_norm("layer_norm"),
    F + "linear": linear,
    F + "rms_norm": row_norm("rms_norm"),
    F + "scaled_dot_product_attention": attention,
    F + "upsample_bilinear": lambda x, **options: neap.interpolate(x, mode="bilinear", align_corners=True, **options),
    F + "upsample_nearest": neap.interpolate,
}
