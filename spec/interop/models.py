"""Holds neap's models to Transformers: logits, greedy tokens, saved folders and fine-tuning."""

import json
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

PADDED = """
local neap = require "neap"
local folder = arg[1]
local model, given = neap.models.load(folder), neap.load(folder .. "/given.safetensors")
local ids, positions = given.ids + 1, given.positions + 1
neap.save(folder .. "/report.safetensors", {
  masked = model(ids, { mask = given.mask }),
  placed = model(ids, { positions = positions }),
  packed = model(ids, { documents = given.documents }),
  chosen = model:log_probs(ids, ids:roll(-1, 2), { documents = given.documents, mask = given.mask }),
})
"""

CONTINUE = """
local neap = require "neap"
local folder = arg[1]
local model = neap.models.load(folder)
print(table.concat((model:generate { 6, 10, 6, 4 } - 1):totable(), " "))
neap.models.save(folder .. "/saved", model)
"""

EDIT = """
local neap = require "neap"
local folder = arg[1]
local model = neap.models.load(folder)
local function grown(x) return neap.nn.parameter(neap.cat { x:detach(), neap.randn(5, x:size(2)) }) end
model.tokens.weight = grown(model.tokens.weight)
model.head = neap.nn.Linear(model.config.width, #model.tokens.weight, { bias = false })
if model.positions then model.positions.weight = grown(model.positions.weight) end
table.remove(model.blocks, 2)
model.config.eps, model.config.stop = 1, 214
model.config.rope_base = model.config.rope_base and 40
neap.models.save(folder, model)
neap.save(folder .. "/report.safetensors", { logits = model(neap.arange(200, 216):unsqueeze(1)) })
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


def save_tiny(folder: Path, family: str) -> None:
    config = (
        transformers.GPT2Config(vocab_size=211, n_embd=64, n_layer=3, n_head=4, initializer_range=0.2)
        if family == "gpt2"
        else transformers.AutoConfig.for_model(family, **SMALL)
    )
    config.bos_token_id = config.eos_token_id = None
    AutoModelForCausalLM.from_config(config).save_pretrained(folder, max_shard_size="100KB")


def update(path: Path, fields: dict[str, Any]) -> None:
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def check_config_fields(folder: Path) -> None:
    stretch = {key: LLAMA3_ROPE[key] for key in ("rope_type", "factor", "low_freq_factor", "high_freq_factor")}
    ids = torch.arange(20)[None]
    for family, fields in (
        ("gpt2", dict(num_attention_heads=8, is_causal=False)),
        ("llama", dict(is_causal=False)),
        ("llama", dict(rope_scaling={}, rope_theta=7, rope_parameters=dict(rope_theta=30))),
        ("llama", dict(rope_scaling=stretch, rope_parameters=dict(rope_theta=30))),
        ("qwen2", dict(rope_parameters=LLAMA3_ROPE, original_max_position_embeddings=8, sliding_window=4)),
    ):
        save_tiny(folder, family)
        update(folder / "config.json", fields)
        save_file({"ids": ids[0]}, folder / "prompt.safetensors")
        luajit(folder, folder, source=RUN)
        logits = load_file(folder / "report.safetensors")["logits"]
        for source in (folder, folder / "saved"):
            assert error_of(logits, load(source)(ids).logits) < 1e-4, (source, fields)
    print("models: aliases and older fields of config.json are read as Transformers reads them")


def check_masks(folder: Path) -> None:
    ids, positions = torch.randint(211, (3, 12)), torch.randint(1, 9, (3, 12)).cumsum(1)
    mask = torch.ones(3, 12, dtype=torch.bool)
    mask[0, :4] = mask[1, 9:] = mask[2, 5] = False
    documents = (torch.rand(3, 12) < 0.3).cumsum(1)

    def apart(model: PreTrainedModel, used: torch.Tensor) -> torch.Tensor:
        """The logits of the used tokens, with each document given alone."""
        owners = (documents + 100 * torch.arange(3)[:, None])[used]
        return torch.cat([model(ids[used][owners == owner][None]).logits[0] for owner in owners.unique()])

    for family in ("gpt2", "llama", "qwen2", "qwen3"):
        save_tiny(folder, family)
        given = {"ids": ids, "mask": mask, "positions": positions, "documents": documents}
        save_file(given, folder / "given.safetensors")
        luajit(folder, source=PADDED)
        report, model = load_file(folder / "report.safetensors"), load(folder)
        masked = model(ids, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(0)).logits
        placed = model(ids, attention_mask=torch.ones_like(mask), position_ids=positions).logits
        assert error_of(report["masked"][mask], masked[mask]) < 1e-4, family
        assert error_of(report["placed"], placed) < 1e-4, family
        assert error_of(report["packed"].flatten(0, 1), apart(model, torch.ones_like(mask))) < 1e-4, family
        chosen = apart(model, mask).log_softmax(1).gather(1, ids.roll(-1, 1)[mask][:, None])[:, 0]
        assert error_of(report["chosen"][mask], chosen) < 1e-4, family
    print("models: masks, positions, documents and log-probabilities are as in Transformers")


def check_generation_fields(folder: Path) -> None:
    save_tiny(folder, "llama")
    prompt = torch.tensor([[5, 9, 5, 3]])

    def theirs(source: Path) -> list[int]:
        model = load(source)
        ids = model.generate(prompt, attention_mask=torch.ones_like(prompt))[0, 4:].tolist()
        return ids[:-1] if ids[-1] == model.generation_config.eos_token_id else ids

    (folder / "generation_config.json").write_text(json.dumps(dict(max_new_tokens=3)))
    first = theirs(folder)
    for fields in (
        dict(max_new_tokens=70, repetition_penalty=2.0),
        dict(max_new_tokens=70, repetition_penalty=0.3, no_repeat_ngram_size=2),
        dict(max_length=30, suppress_tokens=first[:2], temperature=5.0),
        dict(max_new_tokens=40, eos_token_id=first[2], min_new_tokens=3),
        dict(max_new_tokens=40, eos_token_id=first[2], min_new_tokens=2),
        dict(max_new_tokens=40, eos_token_id=first[2], min_length=7),
        dict(max_new_tokens=40, do_sample=True, temperature=3.0, min_p=1.0),
    ):
        (folder / "generation_config.json").write_text(json.dumps(fields))
        ours = list(map(int, luajit(folder, source=CONTINUE).split()))
        assert ours == theirs(folder) == theirs(folder / "saved"), fields
    print("models: generation_config.json gives the tokens of Transformers")


def check_edited(folder: Path) -> None:
    for family in ("gpt2", "llama", "qwen2", "qwen3"):
        save_tiny(folder / family, family)
        luajit(folder / family, source=EDIT)
        model = load(folder / family)
        logits = model(torch.arange(199, 216)[None]).logits
        assert error_of(load_file(folder / family / "report.safetensors")["logits"], logits) < 1e-4, family
        assert model.config.eos_token_id == model.generation_config.eos_token_id == 213, family
        assert not list((folder / family).glob("model-*")), family
    print("models: an edited model is saved as it is")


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
        model = load(out)
        ids = torch.cat([ids, torch.tensor([model.config.eos_token_id])])
        rows = [ids[first : first + context + 1] for first in range(0, len(ids) - 1, context)]
        rows = rows[-min(len(rows) // 10, 8 * batch) :]
        logits = torch.cat([model(row[None, :-1]).logits[0] for row in rows])
        theirs = float(torch.nn.functional.cross_entropy(logits, torch.cat([row[1:] for row in rows])))
        print(f"models: {name} fine-tuning takes the loss from {before} to {after}; Transformers finds {theirs:.5f}")
        assert after < before and abs(after - theirs) < 1e-4


def main() -> None:
    torch.manual_seed(1)
    torch.set_grad_enabled(False)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for check in (
        check_random, check_made_in_neap, check_config_fields, check_masks, check_generation_fields, check_edited,
        check_published, check_finetuning,
    ):  # fmt: skip
        with tempfile.TemporaryDirectory() as folder:
            check(Path(folder))


if __name__ == "__main__":
    main()
