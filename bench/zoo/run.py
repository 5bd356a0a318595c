"""PyTorch's side of run.lua:  python bench/zoo/run.py MODEL eager|best [--small] [--models FILE]

`best` is torch.compile, and on a GPU the whole step replayed as one CUDA graph.
"""

import argparse
import json
import runpy
import statistics
import time
from pathlib import Path

STARTED = time.perf_counter()

import torch  # noqa: E402  (its import time counts toward first_step_s)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("mode", choices=["eager", "best"])
parser.add_argument("--small", action="store_true", help="a small size in float32 on the CPU")
parser.add_argument("--models", default=str(Path(__file__).with_name("models.py")), help="a file of models")
args = parser.parse_args()
gpu, best = not args.small, args.mode == "best"
device = "cuda" if gpu else "cpu"
sync = torch.cuda.synchronize if gpu else lambda: None
torch.backends.cudnn.benchmark = True

torch.manual_seed(1)
with torch.device(device):
    model, inputs, *make_update = runpy.run_path(args.models)[args.model](args.small)
parameters = list(model.parameters())
for parameter in parameters:
    if parameter.dim() > 1:
        torch.nn.init.normal_(parameter, std=0.02)
if make_update:
    update = make_update[0](parameters)
    update = torch.compile(update) if best else update
else:
    optimizer = torch.optim.AdamW(parameters, 3e-4, fused=True, capturable=gpu and best)

    def update() -> None:
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()


forward = torch.compile(model) if best else model


def step() -> torch.Tensor:
    model.zero_grad()
    with torch.autocast(device, torch.bfloat16, enabled=gpu):
        loss = forward(*inputs)
    loss.backward()
    update()
    return loss.detach()


if gpu:
    torch.cuda.set_stream(torch.cuda.Stream())  # capture needs a warm-up off the default stream
    sync()
first_loss = step().item()
first_step_s = time.perf_counter() - STARTED
for _ in range(3):
    step()
run = step
if gpu:
    torch.cuda.reset_peak_memory_stats()  # leaves out what tuning used
if gpu and best:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        kept = step()

    def run() -> torch.Tensor:
        graph.replay()
        return kept


rounds = []
for _ in range(5):
    sync()
    begin = time.perf_counter()
    for _ in range(4):
        loss = run()
    sync()
    rounds.append((time.perf_counter() - begin) / 4)
print(json.dumps({
    "model": args.model, "mode": args.mode, "torch": torch.__version__,
    "device": torch.cuda.get_device_name() if gpu else f"cpu x{torch.get_num_threads()}",
    "parameters": sum(p.numel() for p in parameters), "step_ms": round(statistics.median(rounds) * 1e3, 3),
    "first_step_s": round(first_step_s, 1), "first_loss": round(first_loss, 3), "last_loss": round(loss.item(), 3),
    "peak_gib": round(torch.cuda.max_memory_allocated() / 2**30, 2) if gpu else None,
}))
