"""The rows of bench/linalg.lua, for PyTorch.

    python bench/torch_linalg.py [DEVICE] [PATTERN] [SECONDS]

PATTERN picks rows by name, and NEAP_THREADS sets the number of threads.
"""

import argparse
import math
import os
import re
import time
from collections.abc import Callable

import torch

SHAPES = [(4,), (10000, 4), (256, 32), (64,), (16, 128), (256,), (1024,)]

parser = argparse.ArgumentParser()
parser.add_argument("device", nargs="?", default="cpu")
parser.add_argument("pattern", nargs="?", default="")
parser.add_argument("seconds", nargs="?", type=float, default=0.3)
given = parser.parse_args()


def row(name: str, work: Callable[[], object], calls: int) -> None:
    if not re.search(given.pattern, name):
        return
    work()
    best, runs, stop = math.inf, 0, time.perf_counter() + given.seconds
    while runs < 2 or time.perf_counter() < stop:
        begin = time.perf_counter()
        for _ in range(calls):
            work()
        if given.device != "cpu":
            torch.cuda.synchronize()
        best, runs = min(best, time.perf_counter() - begin), runs + 1
    print(f"{name:36}{best * 1e6 / calls:14.2f} us", flush=True)


if "NEAP_THREADS" in os.environ:
    torch.set_num_threads(int(os.environ["NEAP_THREADS"]))
for dtype in ("float32", "float64"):
    for sizes in SHAPES:
        b = torch.randn(*sizes, 1, dtype=getattr(torch, dtype), device=given.device)
        a = torch.randn(*sizes, sizes[-1], dtype=b.dtype, device=given.device)
        symmetric = a + a.mT
        title = f" {' x '.join(map(str, a.shape))}, {dtype}"
        calls = 1000 if given.device == "cpu" and a.numel() <= 16 else 1
        row("svd" + title, lambda: torch.linalg.svd(a), calls)
        row("eigh" + title, lambda: torch.linalg.eigh(symmetric), calls)
        row("solve" + title, lambda: torch.linalg.solve(a, b), calls)
