"""Transformers' time for each generated token on the CPU: the peer of `bench/decode.lua gpt2 cpu`."""

import json
import time

import torch
from transformers import GPT2Config, GPT2LMHeadModel

PROMPT, NEW, ROUNDS = 128, 256, 4


def main() -> None:
    model = GPT2LMHeadModel(GPT2Config(pad_token_id=0)).eval()
    prompt = torch.randint(1, model.config.vocab_size, (1, PROMPT))
    best = float("inf")
    for _ in range(ROUNDS):
        started = time.perf_counter()
        model.generate(prompt, min_new_tokens=NEW, max_new_tokens=NEW, do_sample=False)
        best = min(best, time.perf_counter() - started)
    print(json.dumps({"model": "gpt2", "threads": torch.get_num_threads(), "ms_per_token": round(best / NEW * 1e3, 3)}))


if __name__ == "__main__":
    main()
