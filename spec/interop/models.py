"""Holds neap's models to Transformers: logits, greedy tokens, saved folders and fine-tuning."""

import re
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from support.lua import GPT2, SMOLLM2, TEXT, luajit
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

RUN = """
local neap = require "neap"
local source, folder = arg[1], arg[2]
local model, ids = neap.models.load(source), neap.load(folder .. "/prompt.safetensors").ids + 1
neap.save(folder .. "/report.safetensors", {
  logits = neap.no_grad(model, ids:unsqueeze(1)),
  greedy = model:generate(ids, { max_tokens = 64, stop = {} }) - 1,
})
neap.models.save(folder .. "/saved", model)
"""

CREATE = """
local neap = require "neap"
local class, folder = arg[1], arg[2]
local config = { vocab = 300, context = 64, layers = 2, width = 32, heads = 4 }
if class == "GPT2" then config.bias = false end
local model = neap.models[class](config)
neap.save(folder .. "/report.safetensors", { logits = model(neap.arange(1, 20):unsqueeze(1)) })
neap.models.save(folder, model, { tokenizer = neap.tokenizer.train("to be or not to be", 300) })
"""

PROMPT = "The history of the printing press begins in 1440, when"
SMALL: dict[str, Any] = dict(
    vocab_size=211, hidden_size=64, intermediate_size=96, num_hidden_layers=3, num_attention_heads=4,
    num_key_value_heads=2, initializer_range=0.2, max_position_embeddings=256,
)  # fmt: skip
LLAMA3_ROPE = dict(
    rope_type="llama3", rope_theta=5e3, factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0,
    original_max_position_embeddings=32,
)  # fmt: skip


def load(source: str | Path) -> PreTrainedModel:
    model, notes = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, output_loading_info=True)
    assert not notes["missing_keys"] and not notes["mismatched_keys"], notes
    return model.eval()


def error_of(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    return float((ours - theirs).abs().max() / theirs.abs().max())


def compare(folder: Path, name: str, source: str | Path, ids: torch.Tensor) -> None:
    save_file({"ids": ids}, folder / "prompt.safetensors")
    luajit(source, folder, source=RUN)
    report, model = load_file(folder / "report.safetensors"), load(source)
    logits = model(ids[None]).logits
    model.generation_config.eos_token_id = None
    greedy = model.generate(ids[None], attention_mask=torch.ones_like(ids[None]), max_new_tokens=64, do_sample=False)
    error = error_of(report["logits"], logits)
    assert error < 1e-4, f"{name}: the logits are off by {error}"
    assert torch.equal(report["greedy"], greedy[0, len(ids) :]), f"{name}: the greedy tokens differ"
    assert error_of(load(folder / "saved")(ids[None]).logits, logits) < 1e-6, f"{name}: the saved model differs"
    print(f"models: {name} has logits within {error:.1e}, the same 64 tokens, and saves back")


def check_random(folder: Path) -> None:
    for name, config, dtype in (
        ("Llama 3", transformers.LlamaConfig(**SMALL, rope_parameters=LLAMA3_ROPE), torch.float16),
        ("Qwen2", transformers.Qwen2Config(**SMALL), torch.float32),
        ("Qwen3", transformers.Qwen3Config(**SMALL, head_dim=32, tie_word_embeddings=True), torch.bfloat16),
    ):
        model = AutoModelForCausalLM.from_config(config)
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(torch.randn_like(parameter) / 4)
        model.to(dtype).save_pretrained(folder / name, max_shard_size="100KB")
        compare(folder, f"a random {name}", folder / name, torch.randint(211, (40,)))


def check_made_in_neap(folder: Path) -> None:
    for name in ("GPT2", "Llama", "Qwen2", "Qwen3"):
        luajit(name, folder, source=CREATE)
        logits = load(folder)(torch.arange(20)[None]).logits
        assert error_of(load_file(folder / "report.safetensors")["logits"], logits) < 1e-4, name
        tokenizer = AutoTokenizer.from_pretrained(folder)
        assert tokenizer.decode(tokenizer.encode("to be, 東京")) == "to be, 東京", name
    print("models: those made in neap load in Transformers")


def check_published(folder: Path) -> None:
    for name in (GPT2, SMOLLM2):
        compare(folder, name, name, torch.tensor(AutoTokenizer.from_pretrained(name).encode(PROMPT)))


def check_finetuning(folder: Path) -> None:
    batch, context = 2, 64
    for name, flags in {"full": [], "LoRA": ["--lora", 8]}.items():
        out = folder / name
        output = luajit(
            "examples/finetune.lua", "--model", GPT2, "--data", TEXT, "--out", out, "--device", "cpu",
            "--steps", 12, "--batch", batch, "--context", context, *flags,
        )  # fmt: skip
        before, after = map(float, re.findall(r"validation loss \w+: (\S+)", output))
        ids = torch.tensor(AutoTokenizer.from_pretrained(out).encode(TEXT.read_text(), verbose=False))
        rows = ids.unfold(0, context + 1, context)
        rows = rows[-max(1, min(len(rows) // 10, 8 * batch)) :]
        logits = load(out)(rows[:, :-1]).logits
        theirs = float(torch.nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten()))
        print(f"models: {name} fine-tuning takes the loss from {before} to {after}; Transformers finds {theirs:.5f}")
        assert after < before and abs(after - theirs) < 1e-4


def main() -> None:
    torch.manual_seed(1)
    torch.set_grad_enabled(False)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for check in (check_random, check_made_in_neap, check_published, check_finetuning):
        with tempfile.TemporaryDirectory() as folder:
            check(Path(folder))


if __name__ == "__main__":
    main()
