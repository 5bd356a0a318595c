"""Transformers' time for `generate` with T5 or Whisper on one thread: the peer of `bench/seq2seq.lua NAME`."""

import json
import sys
import time
from typing import Any

import torch
from transformers import AutoConfig, T5ForConditionalGeneration, WhisperForConditionalGeneration

SOURCE, NEW, ROUNDS = 64, 64, 4


def main(name: str) -> None:
    torch.set_num_threads(1)
    is_sound = AutoConfig.from_pretrained(name).model_type == "whisper"
    model: Any = (WhisperForConditionalGeneration if is_sound else T5ForConditionalGeneration).from_pretrained(name)
    source = torch.randn(1, model.config.num_mel_bins, 3000) if is_sound else torch.randint(3, 1000, (1, SOURCE))
    options = dict(language="en", force_unique_generate_call=True) if is_sound else {}

    def measure(count: int) -> float:
        best = float("inf")
        for _ in range(ROUNDS):
            started = time.process_time()
            model.generate(source, min_new_tokens=count, max_new_tokens=count, **options)
            best = min(best, time.process_time() - started)
        return best * 1e3

    first, whole = measure(1), measure(NEW)
    each = round((whole - first) / (NEW - 1), 2)
    print(json.dumps({"model": name, "first_ms": round(first), "all_ms": round(whole), "ms_per_token": each}))


if __name__ == "__main__":
    main(sys.argv[1])
