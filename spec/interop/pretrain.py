"""Trains from a folder of text, kills the run, resumes it, and opens the result in Transformers."""

import json
import math
import subprocess
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import load_file
from support.lua import ROOT, TEXT, luajit
from transformers import AutoModelForCausalLM, AutoTokenizer

SAMPLE = "Never put off until tomorrow what you can do in 2 days, said the café's owner."
CHECKPOINT = "training/checkpoint.safetensors"

LOGITS = """
local neap = require "neap"
local ids = neap.tokenizer.load(arg[1]):encode(arg[2])
neap.save(arg[3], { ids = ids - 1, logits = neap.models.load(arg[1])(ids):detach() })
"""

with tempfile.TemporaryDirectory() as name:
    top = Path(name)
    (top / "data").mkdir()
    text = TEXT.read_text()
    for part in range(4):
        (top / "data" / f"{part}.txt").write_text(text[part * len(text) // 4 : (part + 1) * len(text) // 4])
    train = ["bin/neap", "train", "--data", top / "data", "--steps", "200", "--device", "cpu", "--out"]
    luajit(*train, top / "whole")

    out = top / "killed"
    with subprocess.Popen([*train, out, "--save-seconds", "1"], cwd=ROOT, stdout=subprocess.DEVNULL) as run:
        while run.poll() is None and not (out / CHECKPOINT).exists():
            time.sleep(0.05)
        time.sleep(0.5)
        run.kill()
    assert run.returncode == -9, "the run ended before it was killed"
    assert "resuming" in luajit(*train, out)
    assert (out / "model.safetensors").read_bytes() == (top / "whole/model.safetensors").read_bytes()

    luajit(out, SAMPLE, top / "ours.safetensors", source=LOGITS)
    ours = load_file(top / "ours.safetensors")
    tokenizer, model = AutoTokenizer.from_pretrained(out), AutoModelForCausalLM.from_pretrained(out)
    ids = tokenizer(SAMPLE, return_tensors="pt").input_ids
    assert ids[0].tolist() == ours["ids"].tolist()
    with torch.no_grad():
        gap = (model(ids).logits[0] - ours["logits"]).abs().max().item()
        framed = torch.cat([torch.tensor([[tokenizer.eos_token_id]]), ids], dim=1)
        loss = model(framed, labels=framed).loss.item()
    assert gap < 1e-4, gap
    print(f"a killed run resumes to the same bits, and its logits are within {gap:.1e} of Transformers'")

    (top / "sample.txt").write_text(SAMPLE)
    measures = json.loads(luajit("bin/neap", "eval", "--model", out, "--data", top / "sample.txt", "--json"))
    assert math.isclose(measures["perplexity"], math.exp(loss), rel_tol=1e-4), (measures, loss)
    print("neap eval gives Transformers' perplexity")
