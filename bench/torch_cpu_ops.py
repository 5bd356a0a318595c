"""The rows of bench/cpu_ops.lua, for PyTorch.

    python bench/torch_cpu_ops.py [PATTERN]

PATTERN picks rows by name, and NEAP_THREADS sets the number of threads.
"""

import math
import os
import re
import sys
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F

ROWS, WIDTH, RUNS, CALLS = 1024, 4096, 20, 20000
PATTERN = sys.argv[1] if len(sys.argv) > 1 else ""


def row(name: str, work: Callable[[], object], calls: int = 1) -> None:
    """Prints the best of RUNS runs, or of as many as fit in a quarter of a second."""
    if not re.search(PATTERN, name):
        return
    best, stop = math.inf, time.perf_counter() + 0.25
    for run in range(RUNS):
        begin = time.perf_counter()
        if run >= 3 and begin > stop:
            break
        work()
        best = min(best, time.perf_counter() - begin)
    print(f"{name:36s}{best * 1e6 / calls:12.3f} us")


def rows(dtype: str, other: str) -> None:
    def rand(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=getattr(torch, dtype))

    def each(name: str, work: Callable[[], object]) -> None:
        row(f"{name}, {dtype}", work)

    x, y, gain = rand(ROWS, WIDTH), rand(ROWS, WIDTH), rand(WIDTH)
    each("add", lambda: x + y)
    each("add_bias", lambda: x + gain)
    each("exp", x.exp)
    each("silu", lambda: F.silu(x))
    each("gelu", lambda: F.gelu(x))
    each(f"cast to {other}", lambda: x.to(getattr(torch, other)))
    each("transposed copy", lambda: x.t().contiguous())
    each("sum of all", x.sum)
    each("sum, first dimension", lambda: x.sum(0))
    each("sum, last dimension", lambda: x.sum(1))
    each("max of all", x.max)
    each("max, last dimension", lambda: x.amax(1))
    each("argmax, first dimension", lambda: x.argmax(0))
    each("argmax, last dimension", lambda: x.argmax(1))
    for width in (16, 128, 4096, 131072):
        each(f"softmax, rows of {width}", lambda: x.view(-1, width).softmax(1))
    each("rms_norm", lambda: F.rms_norm(x, (WIDTH,), gain))
    each("layer_norm", lambda: F.layer_norm(x, (WIDTH,), gain, gain))


def products(m: int, n: int, k: int) -> None:
    def rand(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=torch.bfloat16)

    for form, a, b in (("a b", rand(m, k), rand(k, n)), ("a bT", rand(m, k), rand(n, k).t()),
                       ("aT b", rand(k, m).t(), rand(k, n))):
        row(f"{form} {m}x{n}x{k}, bfloat16", lambda: a @ b)


def dispatch() -> None:
    a = torch.randn(16)

    def repeated() -> None:
        for _ in range(CALLS):
            a + a

    row("a + a, 16 floats", repeated, CALLS)


if __name__ == "__main__":
    torch.set_num_threads(int(os.environ.get("NEAP_THREADS", len(os.sched_getaffinity(0)))))
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    rows("float32", "bfloat16")
    rows("bfloat16", "float32")
    products(768, 384, 128)
    products(1024, 1024, 1024)
    products(1024, 768, 4096)
    products(2048, 3072, 768)
    dispatch()
