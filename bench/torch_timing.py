"""The timer of the scripts that take a device."""

import math
import time
from collections.abc import Callable

import torch


def best_seconds(work: Callable[[], object], calls: int, device: str, least_runs: int, span: float) -> float:
    """The time of one call, at best, over runs of `calls` that go on for `span` seconds."""
    best, runs, stop = math.inf, 0, time.perf_counter() + span
    while runs < least_runs or time.perf_counter() < stop:
        begin = time.perf_counter()
        for _ in range(calls):
            work()
        if device != "cpu":
            torch.cuda.synchronize()
        best, runs = min(best, time.perf_counter() - begin), runs + 1
    return best / calls
