"""PEFT's time for a LoRA step on the CPU: the peer of bench/lora.lua."""

import argparse
import json
import time

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"batch": 4, "context": 128, "steps": 8}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--compile", action="store_true")
    args = parser.parse_args()
    base = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32)
    model = get_peft_model(base, LoraConfig(r=8, lora_alpha=8, target_modules="all-linear")).train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    opt = torch.optim.AdamW(trained, 5e-4, weight_decay=0, fused=True)
    forward = torch.compile(model) if args.compile else model
    ids, best = torch.randint(base.config.vocab_size, (args.batch, args.context)), float("inf")
    for _ in range(args.steps):
        started = time.perf_counter()
        opt.zero_grad()
        forward(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1)
        opt.step()
        best = min(best, time.perf_counter() - started)
    print(json.dumps({"batch": args.batch, "context": args.context, "ms_per_step": round(best * 1e3, 1)}))


if __name__ == "__main__":
    main()
