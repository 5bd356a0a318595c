"""Arithmetic, functions, activations, masks and casts."""

from support.adapters import *

F = "nn.functional."
CASTS = dict(bfloat16="bfloat16", bool="bool", byte="uint8", char="int8", double="float64", float="float32")
CASTS.update(half="float16", int="int32", long="int64", short="int16")


def reflected(operator):
    return lambda a, b: lua(f"b {operator} a", a=a, b=b)


def divide(a, b, rounding_mode=None):
    needs(rounding_mode != "trunc", "division that truncates")
    return neap.floor_divide(a, b) if rounding_mode else neap.div(a, b)


def to(x, *arguments, **_):
    dtypes = [getattr(each, "dtype", each) for each in arguments if isinstance(each, (torch.Tensor, torch.dtype))]
    return neap.to(x, dtypes[0] if dtypes else x.dtype)


# Every sample of softplus has a beta, which neap lacks, so both sides run without it.
ADAPTERS = {
    **same("""
        abs acos acosh add asin asinh atan atan2 atanh ceil clamp cos cosh eq erf erfc exp exp2 expm1 floor floor_divide
        fmod frac ge gt hypot isfinite isinf isnan le lerp log log10 log1p log2 logaddexp logical_and logical_not
        logical_or logical_xor lt masked_fill maximum minimum mul ne neg pow reciprocal remainder rsqrt sigmoid
        sign sin sinh sqrt square sub tan tanh trunc xlogy
    """),
    **same("hardswish logsigmoid mish relu relu6 selu silu", F),
    **{name: lambda x, memory_format=None, *, _to=dtype: neap.to(x, _to) for name, dtype in CASTS.items()},
    "__radd__": reflected("+"),
    "__rdiv__": reflected("/"),
    "__rmod__": reflected("%"),
    "__rmul__": reflected("*"),
    "__rpow__": reflected("^"),
    "__rsub__": reflected("-"),
    "addcdiv": lambda x, a, b, value=None: neap.addcdiv(x, a, b, value=value),
    "addcmul": lambda x, a, b, value=None: neap.addcmul(x, a, b, value=value),
    "allclose": Op(neap.allclose, compiles=False),
    "clamp_max": lambda x, high: neap.clamp(x, None, high),
    "clamp_min": lambda x, low: neap.clamp(x, low),
    "div": divide,
    "isclose": neap.isclose,
    "logit": lambda x, eps=None: needs((eps or 0) <= 0.5, "bounds that cross") or neap.logit(x, eps=eps),
    "max/binary": neap.maximum,
    "min/binary": neap.minimum,
    "nan_to_num": neap.nan_to_num,
    "round": lambda x, decimals=0: lacks(decimals=decimals or None) or neap.round(x),
    "to": to,
    "true_divide": neap.div,
    "where": lambda a, mask, b: neap.where(mask, a, b),
    F + "elu": neap.elu,
    F + "gelu": neap.gelu,
    F + "hardsigmoid": Op(neap.hardsigmoid, tolerance=1e-7),  # PyTorch's gradient has 1 / 6 in float32
    F + "hardtanh": neap.hardtanh,
    F + "leaky_relu": lambda x, negative_slope=None: neap.leaky_relu(x, slope=negative_slope),
    F + "softplus": Op(lambda x, **_: neap.softplus(x), reference=lambda x, **_: torch.nn.functional.softplus(x)),
}
