"""The other losses and activations, and rearranging and sampling images."""

from support.adapters import *

F = "nn.functional."


def broadcasting(name, count=2):
    """neap's losses do not broadcast."""
    return lambda *tensors, **options: neap[name](
        *torch.broadcast_tensors(*tensors[:count]), *tensors[count:], **options
    )


def nll_loss(x, targets, weight=None, ignore_index=-100, reduction="mean"):
    needs(reduction != "mean" or targets.ne(ignore_index).any(), "a mean of nothing, which is 0 in neap")
    classes_last = x.movedim(1, -1) if x.ndim > 1 else x
    return neap.nll_loss(classes_last, from1(targets), weight=weight, ignore=ignore_index + 1, reduction=reduction)


def multi_margin_loss(x, targets, **options):
    return neap.multi_margin_loss(x.reshape(*targets.shape, -1), from1(targets), **options)


def multilabel_margin_loss(x, targets, **options):
    x, targets = torch.atleast_1d(x, targets)
    return neap.multilabel_margin_loss(x, torch.where(targets < 0, targets, targets + 1), **options)


def triplet_with_distance(*tensors, distance_function=None, **options):
    needs(distance_function is None or isinstance(distance_function, torch.nn.PairwiseDistance), "a Python function")
    own = "{ distance_function = neap.pairwise_distance, margin = o.margin, swap = o.swap, reduction = o.reduction }"
    return lua(f"neap.triplet_margin_loss(t[1], t[2], t[3], {own})", t=tensors, o=options)


def ctc_loss(x, targets, *lengths, **options):
    return neap.ctc_loss(x.log_softmax(-1), from1(targets), *lengths, **options)


def ctc_of_scores(x, *arguments, **options):
    """PyTorch's gradient is right only after it has passed through a log_softmax."""
    return torch.nn.functional.ctc_loss(x.log_softmax(-1), *arguments, **options)


def embedding_bag(weight, ids, offsets=None, padding_idx=None, mode="mean", per_sample_weights=None, **options):
    has_end = options.pop("include_last_offset", False)
    lacks(**{name: value for name, value in options.items() if name != "norm_type"})
    padding = None if padding_idx is None else padding_idx % len(weight) + 1
    options = dict(mode=mode, padding_idx=padding, per_sample_weights=per_sample_weights, include_last_offset=has_end)
    return neap.embedding_bag(from1(ids), weight, from1(offsets), **options)


def dropout(name, ranks=range(9)):
    def call(x, p=0.5, training=True):
        needs(x.ndim in ranks, "a rank that PyTorch has deprecated")
        return neap[name](x, p if training else 0)

    return Op(call, values=False)


def unpool(name, sides):
    def call(x, ids, kernel_size, stride=None, padding=0, output_size=None):
        size = output_size and output_size[-sides:]
        return neap[name](x, from1(ids), kernel_size, stride=stride, padding=padding, output_size=size)

    return call


def grid_sampler(x, grid, mode, padding, align_corners):
    mode, padding = ("bilinear", "nearest", "bicubic")[mode], ("zeros", "border", "reflection")[padding]
    return neap.grid_sample(x, grid, mode=mode, padding_mode=padding, align_corners=align_corners)


def im2col(x, size, dilation=1, padding=0, stride=1):
    return neap.im2col(x, size, dilation=dilation, padding=padding, stride=stride)


def softmin(x, dim, dtype=None):
    return neap.softmin(x.to(dtype or x.dtype), from1(dim))


PLAIN = """
    bilinear binary_cross_entropy celu channel_shuffle cosine_embedding_loss grid_sample hardshrink local_response_norm
    multilabel_soft_margin_loss softshrink softsign tanhshrink threshold triplet_margin_loss
"""
BROADCASTING = """
    gaussian_nll_loss hinge_embedding_loss huber_loss kl_div poisson_nll_loss smooth_l1_loss soft_margin_loss
"""

ADAPTERS = {
    **{F + name: neap[name] for name in PLAIN.split()},
    **{F + name: broadcasting(name) for name in BROADCASTING.split()},
    **{F + name: dropout(name) for name in ("alpha_dropout", "feature_alpha_dropout")},
    # Of several writes to a place only the last has a gradient in neap, so those are checked where ids differ.
    **{f"{F}max_unpool{n}d": Op(unpool(f"max_unpool{n}d", n), gradients=False) for n in (1, 2, 3)},
    **{f"{F}max_unpool{n}d/grad": unpool(f"max_unpool{n}d", n) for n in (1, 2, 3)},
    "grid_sampler_2d": grid_sampler,
    "grid_sampler_3d": grid_sampler,
    F + "ctc_loss": Op(ctc_loss, reference=ctc_of_scores),
    F + "dropout2d": dropout("dropout2d", (3, 4)),
    F + "dropout3d": dropout("dropout3d", (4, 5)),
    F + "embedding_bag": embedding_bag,
    F + "glu": lambda x, dim=-1: neap.glu(x, from1(dim)),
    F + "margin_ranking_loss": broadcasting("margin_ranking_loss", 3),
    F + "multi_margin_loss": multi_margin_loss,
    F + "multilabel_margin_loss": multilabel_margin_loss,
    F + "nll_loss": nll_loss,
    F + "pixel_shuffle": lambda x, upscale_factor: neap.pixel_shuffle(x, upscale_factor),
    F + "pixel_unshuffle": lambda x, downscale_factor: neap.pixel_unshuffle(x, downscale_factor),
    F + "prelu": lambda x, weight: neap.prelu(x, weight),
    F + "rrelu": Op(lambda x, training=False, **bounds: neap.rrelu(x, **bounds), values=False),
    F + "softmin": softmin,
    F + "triplet_margin_with_distance_loss": triplet_with_distance,
    F + "unfold": im2col,
}

LEFT_OUT = {
    "rarely used": "nn.functional.fractional_max_pool2d nn.functional.fractional_max_pool3d",
    "linear_log_probs serves": "nn.functional.linear_cross_entropy",
    "the body of the layer nn.MultiheadAttention": "nn.functional.multi_head_attention_forward",
}
