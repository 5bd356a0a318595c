"""Times neap beside llama.cpp on the same GGUF files: 512 prompt tokens, 128 new ones, and peak memory.

usage: python3 bench/llama.py LLAMA_BENCH FILE.gguf... [--threads 2] [--rounds 3]

The engines take turns. Each figure is the median of all the runs of all the rounds.
"""

import argparse
import json
import os
import statistics
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
RUNS = 3

# As llama-bench: random ids, one run to warm up, and new tokens from an empty context.
NEAP = """
local neap, json = require "neap", require "neap.io.json"
local model = neap.models.load(arg[1])
local function rates(prompt, new)
  local ids, found = neap.randint(1, model.config.vocab, { prompt }), {}
  for run = 0, tonumber(arg[2]) do
    local start = neap.clock()
    assert(#model:generate(ids, { max_tokens = new, stop = {}, temperature = 0 }) == new)
    found[math.max(run, 1)] = math.max(prompt, new) / (neap.clock() - start)
  end
  return { samples_ts = found }
end
print(json.encode { rates(512, 1), rates(1, 128) })
"""

Samples = tuple[list[float], list[float], list[float]]


def measure(command: list[object], source: str, threads: int, samples: Samples) -> None:
    """Adds a process's prompt rates, generation rates and peak MiB to the samples."""
    settings = os.environ | {"NEAP_THREADS": str(threads)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    child = subprocess.Popen(list(map(str, command)), cwd=ROOT, env=settings, **pipes)
    child.stdin.write(source)
    child.stdin.close()
    output = child.stdout.read()
    _, status, usage = os.wait4(child.pid, 0)
    assert status == 0, command
    for found, test in zip(samples, json.loads(output)):
        found += test["samples_ts"]
    samples[2].append(usage.ru_maxrss / 1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_bench", type=Path)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print(f"{'':24}{'prompt t/s':>12}{'new t/s':>12}{'peak MiB':>12}")
    for path in map(Path.resolve, args.files):
        theirs, ours = ([], [], []), ([], [], [])
        sizes = ["-p", 512, "-n", 128, "-r", RUNS, "-t", args.threads]
        for _ in range(args.rounds):
            measure([args.llama_bench.resolve(), "-m", path, "-o", "json", *sizes], "", args.threads, theirs)
            measure(["luajit", "-", path, RUNS], NEAP, args.threads, ours)
        rows = [list(map(statistics.median, samples)) for samples in (theirs, ours)]
        for engine, row in zip(("llama.cpp", "neap"), rows):
            print(f"{engine + ' ' + path.stem:24}", *(f"{figure:12.0f}" for figure in row), sep="")
        print(f"{'  ratio':24}", *(f"{b / a:12.2f}" for a, b in zip(*rows)), sep="", flush=True)


main()
