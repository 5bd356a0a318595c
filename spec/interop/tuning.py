"""Holds tuning to PEFT and TRL: adapters in both directions, the first losses, and a reward that rises."""

import gc
import json
import math
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from datasets import Dataset
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from support.lua import ROOT, SMOLLM2, luajit
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

STEPS, BATCH = 4, 2
IDS = AutoTokenizer.from_pretrained(SMOLLM2)("The capital of Peru is Lima, on the coast.", return_tensors="pt").input_ids

LOGITS = """
local neap = require "neap"
local base, adapter, out, given = unpack(arg)
local ids = neap.tensor(require("neap.io.json").decode(given), { dtype = "int64" }) + 1
local attached = neap.lora.load(adapter, neap.models.load(base))
neap.lora.save(out, attached)
neap.save(out .. "/logits.safetensors", {
  attached = neap.no_grad(attached, ids),
  merged = neap.no_grad(neap.models.load(adapter), ids),
})
"""

TUNE = """
local neap, json = require "neap", require "neap.io.json"
local options, events = json.decode(arg[1]), { step = {}, validation = {} }
options.device, options.reward = "cpu", options.reward and assert(load(options.reward))()
function options.on_event(event)
  table.insert(events[event.kind] or {}, event.metrics)
end
neap.train.finetune(options)
print(json.encode(events))
"""

FACTS = [
    ("What is the capital of Peru?", "Lima.", "I think that it is Quito, up in the Andes."),
    ("Name a prime above 10.", "Eleven is one, and so is thirteen.", "Twelve."),
    ("Translate 'cat' into French.", "Un chat.", "Un chien."),
    ("Why is the sky blue?", "Air scatters short waves more than long ones.", "It mirrors the sea."),
    ("What is 7 × 8?", "56", "54, or thereabouts"),
    ("Who wrote Emma?", "Jane Austen did, in 1815.", "Dickens."),
    ("Give me a colour.", "Teal.", "No."),
    ("How many legs has a spider?", "It has eight.", "It has six, like any insect."),
]


def load(source: object) -> Any:
    return AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)


def said(role: str, text: str) -> list[dict[str, str]]:
    return [{"role": role, "content": text}]


def tune(folder: Path, records: list[dict], **options: object) -> dict[str, list[dict[str, float]]]:
    (folder / "data.jsonl").write_text("\n".join(map(json.dumps, records)))
    options = {"model": SMOLLM2, "data": str(folder / "data.jsonl"), **options}
    return json.loads(luajit(json.dumps(options), source=TUNE))


def check_adapters(folder: Path) -> None:
    tiny = ROOT / "spec/fixtures"
    for base, options in [
        (tiny / "gpt2", {"target_modules": "all-linear", "fan_in_fan_out": True}),
        (tiny / "gpt2", {"target_modules": ["attn.c_proj"], "fan_in_fan_out": True}),
        (tiny / "qwen2", {"target_modules": ["k_proj", "up_proj"], "use_rslora": True}),
        (tiny / "qwen3", {"target_modules": ["q_proj", "down_proj"], "layers_to_transform": [1]}),
        (SMOLLM2, {"target_modules": ["q_proj", "v_proj", "gate_proj"]}),
    ]:
        theirs = get_peft_model(load(base), LoraConfig(r=4, lora_alpha=6, **options))
        for name, parameter in theirs.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(parameter, std=0.05)
        theirs.save_pretrained(folder / "theirs")
        ids = IDS % theirs.config.vocab_size
        luajit(base, folder / "theirs", folder / "ours", ids.tolist(), source=LOGITS)
        with torch.no_grad():
            wanted = theirs.eval()(ids).logits
            with theirs.disable_adapter():
                assert (theirs(ids).logits - wanted).abs().max() > 0.01
            found = load_file(folder / "ours/logits.safetensors")
            found["in PEFT"] = AutoPeftModelForCausalLM.from_pretrained(folder / "ours", dtype=torch.float32)(ids).logits
        for logits in found.values():
            torch.testing.assert_close(logits, wanted, atol=5e-4, rtol=0)
    print("tuning: adapters go to and from PEFT with the same logits")


def their_losses(folder: Path, model: Any, records: list[dict], lr: float) -> list[float]:
    is_dpo = "chosen" in records[0]
    config = (DPOConfig if is_dpo else SFTConfig)(
        output_dir=folder / "trl", max_steps=STEPS, per_device_train_batch_size=BATCH, logging_steps=1,
        train_sampling_strategy="sequential", use_cpu=True, bf16=False, gradient_checkpointing=False,
        save_strategy="no", report_to=[], disable_tqdm=True,
    )  # fmt: skip
    opt = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr, weight_decay=0)
    rate = torch.optim.lr_scheduler.LambdaLR(opt, lambda done: 0.55 + 0.45 * math.cos(math.pi * done / (STEPS - 1)))
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)  # neap learns nothing after a reply's last token
    gap = "('' if loop.last and not add_generation_prompt else '\\n')"
    tokenizer.chat_template = tokenizer.chat_template.replace("'<|im_end|>' + '\n'", f"'<|im_end|>' + {gap}")
    trainer = (DPOTrainer if is_dpo else SFTTrainer)(
        model, args=config, train_dataset=Dataset.from_list(records), optimizers=(opt, rate),
        processing_class=tokenizer,
    )  # fmt: skip
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def check_losses(folder: Path) -> None:
    replies = [{"prompt": said("user", ask), "completion": said("assistant", good)} for ask, good, _ in FACTS]
    pairs = [
        {"prompt": said("user", ask), "chosen": said("assistant", good), "rejected": said("assistant", bad)}
        for ask, good, bad in FACTS
    ]
    same = {"batch": BATCH, "held_out": 0, "shuffle": False}
    tune(folder, replies, **same, lora=8, lora_alpha=16, steps=1, lr=0, out=str(folder / "start"))
    for name, records, lr, options in [
        ("full", replies, 5e-5, {}),
        ("LoRA", replies, 1e-3, {"lora": 8, "lora_alpha": 16}),
        ("DPO", pairs[:4] * 2, 1e-3, {"lora": 8, "lora_alpha": 16}),
    ]:
        events = tune(folder, records, **same, **options, steps=STEPS, lr=lr, out=str(folder / name))
        ours, model = [metrics["loss"] for metrics in events["step"]], load(SMOLLM2)
        model.get_input_embeddings().padding_idx = None  # or it would freeze the token that ends a reply
        model = PeftModel.from_pretrained(model, folder / "start", is_trainable=True) if options else model
        theirs = their_losses(folder, model, records, lr)
        gap = max(abs(a - b) for a, b in zip(ours, theirs, strict=True))
        print(f"tuning: {name} has the losses {[round(loss, 4) for loss in ours]}, within {gap:.1e} of TRL's")
        assert gap < 1e-4, theirs
        with torch.no_grad():
            wanted = model.eval()(IDS).logits
            del model
            gc.collect()
            torch.testing.assert_close(load(folder / name)(IDS).logits, wanted, atol=0.05, rtol=0)


def check_reward(folder: Path) -> None:
    animals = "cat dog fox owl bee ant cow hen pig rat eel elk bat yak emu ram ape cod jay koi".split()
    records = [{"prompt": f"Describe the {animal}."} for animal in animals]
    reward = 'return function(reply) return reply:find "^An? " and 1 or 0 end'
    events = tune(folder, records, reward=reward, lora=8, steps=10, lr=2e-3, max_tokens=3, held_out=4)
    before, after = (metrics["reward"] for metrics in events["validation"])
    print(f"tuning: GRPO takes the reward on held-out prompts from {before:.2f} to {after:.2f}")
    assert after > before + 0.2


def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(1)
    for check in (check_adapters, check_losses, check_reward):
        with tempfile.TemporaryDirectory() as folder:
            check(Path(folder))


if __name__ == "__main__":
    main()
