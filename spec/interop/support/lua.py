"""Runs neap for the scripts that compare it with Python's libraries."""

import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
TEXT = Path(os.environ["TEXT"]).resolve()
GPT2, SMOLLM2 = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"


def luajit(*arguments: object, source: str | None = None) -> str:
    """Returns what it printed. With `source`, the arguments go to that script."""
    command = ["luajit", *(["-"] if source else []), *map(str, arguments)]
    return subprocess.run(command, input=source, cwd=ROOT, text=True, check=True, stdout=subprocess.PIPE).stdout
