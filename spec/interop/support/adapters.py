"""What the files in `operators/` are written with.

An adapter takes the arguments of PyTorch's operator and gives its results, by one call of neap. Round that call it
may renumber and rearrange, and computes nothing. A sample with an argument that its signature lacks is skipped.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from .bridge import Skip, lua, neap

__all__ = ["Op", "Skip", "first", "from0", "from1", "lacks", "lua", "neap", "needs", "same", "torch"]


@dataclass
class Op:
    """An adapter, with how to judge it."""

    call: Callable
    # Takes either side's results, then the arguments, and gives what is compared and differentiated.
    view: Callable | None = None
    # In place of PyTorch's operator, where that is known to be wrong or rough.
    reference: Callable | None = None
    # For float64, relative to each element plus a thousandth of the largest.
    tolerance: float = 1e-9
    # False for a random or unset result, of which only the shape and dtype are compared.
    values: bool = True
    gradients: bool = True
    # False if it reads values on the host.
    compiles: bool = True


def from1(value: object) -> object:
    """A dimension, a position, a list of them or a tensor of ids, counted from 1. Negative numbers stay."""
    if isinstance(value, (list, tuple)):
        return [from1(each) for each in value]
    if isinstance(value, torch.Tensor):
        return value + 1
    return value if value is None or value < 0 else value + 1


def from0(results: object) -> object:
    """neap's ids as PyTorch's. Of several results, the last is the ids."""
    return (*results[:-1], results[-1] - 1) if isinstance(results, tuple) else results - 1


def needs(condition: object, reason: str) -> None:
    """Skips the sample unless the condition holds. As it gives None, write `needs(...) or neap.f(...)`."""
    if not condition:
        raise Skip(reason)


def lacks(**arguments: object) -> None:
    """Skips the sample if it uses any of these arguments, which neap does not have."""
    for name, value in arguments.items():
        needs(value is None or value is False, f"argument {name}")


def first(results: object, *_: object, **__: object) -> object:
    """A `view` of only the first result."""
    return results[0] if isinstance(results, tuple) else results


def same(names: str, theirs: str = "", ours: str = "") -> dict[str, Callable]:
    """Adapters for operators whose positional arguments need no change. The two others are prefixes of the names."""

    def adapter(name: str) -> Callable:
        return lambda *arguments: neap[ours + name](*arguments)

    return {theirs + name: adapter(name) for name in names.split()}
