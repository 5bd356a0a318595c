"""The rows of bench/fft.lua, for PyTorch.

    python bench/torch_fft.py [DEVICE] [PATTERN]

PATTERN picks rows by name, and NEAP_THREADS sets the number of threads.
"""

import os
import re
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from torch_timing import best_seconds

DEVICE = sys.argv[1] if len(sys.argv) > 1 else "cpu"
PATTERN = sys.argv[2] if len(sys.argv) > 2 else ""
CALLS = 1 if DEVICE == "cpu" else 10


def seconds(work: Callable[[], object]) -> float:
    return best_seconds(work, CALLS, DEVICE, 4, 0.05)


def measure(row: str) -> None:
    name, dtype, sizes, *dim = row.split()
    x = torch.randn([int(size) for size in sizes.split("x")], dtype=getattr(torch, dtype), device=DEVICE)
    if name == "stft":
        window = torch.hann_window(400, device=DEVICE)
        taken = seconds(lambda: torch.stft(x, 400, 160, window=window, return_complex=True))
    else:
        transform, options = getattr(torch.fft, name), {"dim": int(dim[0]) - 1} if dim else {}
        taken = seconds(lambda: transform(x, **options))
    print(f"{row:40s}{taken * 1e6:12.1f} us", flush=True)


if "NEAP_THREADS" in os.environ:
    torch.set_num_threads(int(os.environ["NEAP_THREADS"]))
cpu, gpu = Path(__file__).with_name("fft_rows.txt").read_text().split("[gpu]")
for line in (cpu if DEVICE == "cpu" else gpu).splitlines()[1:]:
    if re.search(PATTERN, line):
        measure(line)
