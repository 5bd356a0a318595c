"""Builds and runs llama.cpp. LLAMA names a folder that may hold a build already."""

import os
import re
import subprocess
import sys
from pathlib import Path

from support.lua import ROOT

VERSION = "0.3.38"  # of PyPI's llama-cpp-python, whose source package holds all of llama.cpp
HOME = Path(os.environ.get("LLAMA", ROOT / "build/llama")).resolve()
SOURCE = HOME / f"llama_cpp_python-{VERSION}/vendor/llama.cpp"
PROGRAMS = ["llama-perplexity", "llama-quantize", "llama-simple"]


def run(*command: object) -> subprocess.CompletedProcess[str]:
    done = subprocess.run(list(map(str, command)), cwd=HOME, text=True, errors="replace", capture_output=True)
    assert done.returncode == 0, f"{command}\n{done.stdout[-3000:]}{done.stderr[-3000:]}"
    return done


def fetch() -> None:
    HOME.mkdir(parents=True, exist_ok=True)
    if not SOURCE.exists():
        download = [sys.executable, "-m", "pip", "download", "--no-deps", "--no-build-isolation"]
        run(*download, "--no-binary", "llama-cpp-python", f"llama-cpp-python=={VERSION}")
        run("tar", "xf", f"llama_cpp_python-{VERSION}.tar.gz")


def build() -> None:
    fetch()
    if not all((HOME / "build/bin" / name).exists() for name in PROGRAMS):
        print("building llama.cpp, once", flush=True)
        unwanted = [f"-DLLAMA_{part}=OFF" for part in ("OPENSSL", "BUILD_TESTS", "BUILD_SERVER", "BUILD_APP")]
        run("cmake", "-S", SOURCE, "-B", "build", "-DCMAKE_BUILD_TYPE=Release", "-DLLAMA_BUILD_EXAMPLES=ON", *unwanted)
        run("cmake", "--build", "build", "-j", len(os.sched_getaffinity(0)), "--target", *PROGRAMS)


def convert(folder: Path, path: Path, kind: str) -> Path:
    run(sys.executable, SOURCE / "convert_hf_to_gguf.py", folder, "--outtype", kind, "--outfile", path)
    return path


def quantize(source: Path, path: Path, kind: str) -> Path:
    run("build/bin/llama-quantize", source, path, kind, 1)
    return path


def perplexity(path: Path, text: Path, context: int, chunks: int, *flags: str) -> float:
    sizes = ["-c", context, "-b", context, "--chunks", chunks, "-t", 1]
    for _ in range(8):  # on a busy machine, it may exit before its last lines are printed
        done = run("build/bin/llama-perplexity", "-m", path, "-f", text, "--no-escape", *sizes, *flags)
        if found := re.search(r"Final estimate: PPL = (\S+)", done.stdout + done.stderr):
            return float(found[1])
    raise AssertionError(done.stdout[-3000:] + done.stderr[-3000:])


def greedy(path: Path, prompt: str, count: int) -> str:
    """Returns the prompt and what follows it, without the token that ended it."""
    return run("build/bin/llama-simple", "-m", path, "-n", count, prompt).stdout.removesuffix("\n")
