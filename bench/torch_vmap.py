"""torch.func's time for per-example gradients of an MLP, eager and compiled: the peer of bench/vmap.lua."""

import argparse
import json
import time
from collections.abc import Callable

import torch
from torch import nn
from torch.func import functional_call, grad, vmap

# The widths of the layers, the examples, and the rows of each example.
CASES = [([32, 64, 64, 10], 64, 1), ([784, 256, 256, 10], 128, 1), ([256, 256, 256, 10], 64, 32)]
GPU_CASES = [([1024, 1024, 1024, 10], 256, 1)]


def best_ms(fn: Callable[[], object], device: str) -> float:
    best, calls = float("inf"), 2 if device == "cpu" else 10
    synchronize = torch.cpu.synchronize if device == "cpu" else torch.cuda.synchronize
    for _ in range(12):
        synchronize()
        begin = time.perf_counter()
        for _ in range(calls):
            fn()
        synchronize()
        best = min(best, (time.perf_counter() - begin) / calls)
    return round(best * 1e3, 4)


def measure(widths: list[int], examples: int, rows: int, device: str) -> dict[str, object]:
    a, b, c, d = widths
    model = nn.Sequential(nn.Linear(a, b), nn.ReLU(), nn.Linear(b, c), nn.ReLU(), nn.Linear(c, d)).to(device)
    parameters = {name: parameter.detach() for name, parameter in model.named_parameters()}
    x, labels = torch.randn(examples, rows, a, device=device), torch.randint(d, (examples, rows), device=device)

    def loss(weights: dict[str, torch.Tensor], inputs: torch.Tensor, label: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(functional_call(model, weights, (inputs,)), label)

    each = vmap(grad(loss), in_dims=(None, 0, 0))
    forms = {"eager_ms": each, "compiled_ms": torch.compile(each, dynamic=False)}
    if device != "cpu":
        forms["graphed_ms"] = torch.compile(each, dynamic=False, mode="reduce-overhead")
    times = {name: best_ms(lambda fn=fn: fn(parameters, x, labels), device) for name, fn in forms.items()}
    return {"widths": widths, "examples": examples, "rows": rows, **times}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", nargs="?", default="cpu")
    parser.add_argument("--case", type=int, help="only this one, from 1")
    args = parser.parse_args()
    cases = CASES + (GPU_CASES if args.device != "cpu" else [])
    for case in [cases[args.case - 1]] if args.case else cases:
        print(json.dumps(measure(*case, args.device)), flush=True)


if __name__ == "__main__":
    main()
