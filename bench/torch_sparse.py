"""The rows of bench/sparse.lua for PyTorch, with the faster of its two index dtypes.

python bench/torch_sparse.py [DEVICE] [PATTERN]
"""

import itertools
import re
import sys
import warnings
from collections.abc import Callable

import torch
from torch_timing import best_seconds

DEVICE = sys.argv[1] if len(sys.argv) > 1 else "cpu"
PATTERN = sys.argv[2] if len(sys.argv) > 2 else ""
SIZES = (2000, 50000) if DEVICE == "cpu" else (20000, 500000)
SIDES = ("vector", "matrix 8", "matrix 128", "sampled 64", "sparse")


def matrices(n: int, power: int, dtype: torch.dtype) -> list[torch.Tensor]:
    places = torch.arange(16 * n, dtype=torch.float64, device=DEVICE) / (16 * n)
    indices = torch.stack([(places**power * n).long(), torch.randint(n, (16 * n,), device=DEVICE)])
    values = torch.randn(16 * n, dtype=dtype, device=DEVICE)
    a = torch.sparse_coo_tensor(indices, values, (n, n)).to_sparse_csr()
    starts, columns = a.crow_indices().int(), a.col_indices().int()
    return [a, torch.sparse_csr_tensor(starts, columns, a.values(), (n, n))]


def seconds(work: Callable[[], object], calls: int) -> float:
    return best_seconds(work, calls, DEVICE, 3, 1 / 60)  # for each of two index dtypes


def measure(a: torch.Tensor, other: torch.Tensor, side: str) -> float:
    if side == "sparse":
        return seconds(lambda: a @ other, 1)
    b = torch.randn(len(a), *map(int, side.split()[1:]), dtype=a.dtype, device=DEVICE)
    calls = 1 if DEVICE == "cpu" else 10
    if "sampled" in side:
        return seconds(lambda: torch.sparse.sampled_addmm(a, b, b.t()), calls)
    return seconds(lambda: a @ b, calls)


def main() -> None:
    warnings.simplefilter("ignore")
    for dtype, n, kind in itertools.product(("float32", "float64"), SIZES, ("even", "skewed")):
        lefts = matrices(n, 1 if kind == "even" else 3, getattr(torch, dtype))
        rights = matrices(n, 1, getattr(torch, dtype))
        for side in SIDES:
            row = f"{dtype} {n} {kind} {side}"
            if re.search(PATTERN, row):
                best = min(measure(a, b, side) for a, b in zip(lefts, rights))
                print(f"{row:<40}{1e6 * best:12.1f} us", flush=True)


if __name__ == "__main__":
    main()
