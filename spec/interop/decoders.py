"""Holds Mistral, Gemma, Phi-3 and Qwen3-MoE to Transformers, on tiny random models.

Arguments name the cases to run; the default is all.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import peft
import torch
from safetensors.torch import load_file, save_file
from support.lua import luajit
from transformers import AutoConfig, AutoModelForCausalLM, Gemma3Config, Gemma3ForConditionalGeneration, PreTrainedModel

# It saves the model twice more: with its gradients for weights, and merged with an adapter.
RUN = """
local neap = require "neap"
local folder = arg[1]
local model, given = neap.models.load(folder), neap.load(folder .. "/given.safetensors")
local ids, greedy = given.ids + 1, { max_tokens = 30, stop = {} }
local function first(count) return ids:narrow(2, 1, count) end
neap.save(folder .. "/report.safetensors", {
  logits = model(ids),
  short = model(first(12)),
  compiled = neap.compile(function(x) return model(x) end)(ids),
  masked = model(ids, { mask = given.mask }),
  packed = model(ids, { documents = given.documents }),
  early = model:generate(first(5)[1], greedy) - 1,
  late = model:generate(ids[1], greedy) - 1,
})
neap.models.save(folder .. "/saved", model)
model:log_probs(first(39), ids:narrow(2, 2, 39)):mean():backward()
for _, parameter in ipairs(model:parameters()) do
  parameter:detach():copy_(-parameter.grad)
end
neap.models.save(folder .. "/gradients", model)
model = neap.lora.attach(neap.models.load(folder))
for _, parameter in ipairs(model:parameters()) do
  if parameter.requires_grad then parameter:detach():copy_(neap.randn(parameter.shape) / 10) end
end
neap.lora.save(folder .. "/adapter", model)
neap.save(folder .. "/adapted.safetensors", { logits = model(ids) })
"""

FORWARD = """
local neap = require "neap"
local model = neap.models.load(arg[1])
neap.save(arg[1] .. "/report.safetensors", { logits = model(neap.arange(1, 40):unsqueeze(1)) })
neap.models.save(arg[1] .. "/saved", model)
"""

CREATE = """
local neap = require "neap"
local config = { vocab = 300, layers = 6, width = 32, heads = 4 }
config.window = arg[1] ~= "Qwen3MoE" and 5 or nil
local model = neap.models[arg[1]](config)
for _, parameter in ipairs(model:parameters()) do
  parameter:detach():add_(neap.randn(parameter.shape) / 8)
end
neap.models.save(arg[2], model)
neap.save(arg[2] .. "/report.safetensors", { logits = model(neap.arange(1, 40):unsqueeze(1)) })
"""

SMALL: dict[str, Any] = dict(
    vocab_size=211, hidden_size=64, intermediate_size=96, num_hidden_layers=3, num_attention_heads=4,
    num_key_value_heads=2, initializer_range=0.2, max_position_embeddings=256, pad_token_id=None, eos_token_id=None,
)  # fmt: skip
GEMMA: dict[str, Any] = dict(head_dim=32, query_pre_attn_scalar=24, sliding_window=7)
FACTORS = dict(short_factor=[1, 1.1, 1.2, 1.5, 2, 2.5], long_factor=[1.2, 2, 4, 9, 20, 40])
LONG = dict(type="longrope", **FACTORS)
EXPERTS: dict[str, Any] = dict(num_experts=6, num_experts_per_tok=2, moe_intermediate_size=24)
LINEAR = dict(rope_type="linear", factor=8.0)
CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "mistral": ("mistral", dict(sliding_window=7, head_dim=8)),
    "mistral_whole": ("mistral", dict(sliding_window=None)),
    "gemma2": ("gemma2", GEMMA | dict(attn_logit_softcapping=3.0, final_logit_softcapping=4.0)),
    "gemma2_uncapped": ("gemma2", GEMMA | dict(attn_logit_softcapping=None, final_logit_softcapping=None)),
    "gemma3": ("gemma3_text", GEMMA | dict(sliding_window_pattern=2, rope_scaling=LINEAR, tie_word_embeddings=False)),
    "phi3": ("phi3", dict(sliding_window=7)),
    "phi3_long": ("phi3", dict(partial_rotary_factor=0.75, original_max_position_embeddings=16, rope_scaling=LONG)),
    "qwen3_moe": ("qwen3_moe", EXPERTS | dict(norm_topk_prob=True, head_dim=32)),
    "qwen3_moe_mixed": ("qwen3_moe", EXPERTS | dict(num_hidden_layers=4, decoder_sparse_step=2, mlp_only_layers=[3])),
}

# Spellings of Transformers 4, which most published folders have.
OLDER: list[tuple[str, dict[str, Any]]] = [
    ("gemma2", dict(layer_types=None, rope_theta=50.0)),
    ("gemma3", dict(layer_types=None, sliding_window_pattern=3, rope_local_base_freq=20.0, rope_scaling=LINEAR)),
    ("phi3_long", dict(rope_theta=90.0, partial_rotary_factor=0.75, rope_scaling=dict(type="su", **FACTORS))),
    ("phi3_long", dict(rope_scaling=dict(type="longrope", attention_factor=1.5, **FACTORS))),
]


def load(source: Path) -> PreTrainedModel:
    model, notes = AutoModelForCausalLM.from_pretrained(source, attn_implementation="eager", output_loading_info=True)
    assert not any(notes.values()), notes
    return model.eval()


def expect_near(name: str, ours: torch.Tensor, theirs: torch.Tensor, tolerance: float = 1e-4) -> float:
    error = float((ours - theirs.detach()).abs().max() / theirs.detach().abs().max())
    assert error < tolerance, f"{name} is off by {error}"
    return error


def save_random(folder: Path, case: str) -> None:
    family, fields = CASES[case]
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **json.loads(json.dumps(SMALL | fields))))
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += torch.randn_like(parameter) / 4
    model.save_pretrained(folder, max_shard_size="100KB")


def greedy(model: PreTrainedModel, ids: torch.Tensor) -> torch.Tensor:
    for _ in range(30):
        ids = torch.cat([ids, model(ids[None], use_cache=False).logits[0, -1:].argmax(-1)])
    return ids[-30:]


def check_case(folder: Path, case: str) -> None:
    save_random(folder, case)
    ids, mask = torch.randint(211, (2, 40)), torch.arange(40).expand(2, 40) >= torch.tensor([[0], [9]])
    documents = (torch.arange(40) >= 18).long().repeat(2, 1)
    save_file({"ids": ids, "mask": mask, "documents": documents}, folder / "given.safetensors")
    luajit(folder, source=RUN)
    report, model = load_file(folder / "report.safetensors"), load(folder)
    output = model(ids, labels=ids)
    output.loss.backward()
    error = expect_near("logits", report["logits"], output.logits)
    expect_near("compiled", report["compiled"], output.logits)
    gradients = dict(load(folder / "gradients").named_parameters())
    slope = max(expect_near(name, gradients[name].data, x.grad, 1e-3) for name, x in model.named_parameters())
    with torch.no_grad():
        expect_near("short", report["short"], model(ids[:, :12]).logits)
        expect_near("masked", report["masked"][1:, 9:], model(ids[1:, 9:]).logits)
        expect_near("packed", report["packed"], torch.cat([model(part).logits for part in ids.split([18, 22], 1)], 1))
        assert torch.equal(report["early"], greedy(model, ids[0, :5])), "the greedy tokens differ"
        assert torch.equal(report["late"], greedy(model, ids[0])), "the greedy tokens differ after a long prompt"
        expect_near("saved", load(folder / "saved")(ids).logits, output.logits, 1e-6)
        if not case.endswith("mixed"):  # PEFT takes a dense block's names for the experts'
            adapted = peft.PeftModel.from_pretrained(model, folder / "adapter")
            expect_near("adapted", load_file(folder / "adapted.safetensors")["logits"], adapted(ids).logits)
    index = folder / "model.safetensors.index.json"
    assert set(load_file(folder / "saved/model.safetensors")) == set(json.loads(index.read_text())["weight_map"])
    print(f"decoders: {case} has logits within {error:.1e}, gradients within {slope:.1e}, and the same tokens")


def older(folder: Path) -> None:
    for number, (case, fields) in enumerate(OLDER):
        place = folder / str(number)
        save_random(place, case)
        config = json.loads((place / "config.json").read_text()) | fields
        del config["rope_parameters"]
        (place / "config.json").write_text(json.dumps(config))
        luajit(place, source=FORWARD)
        for source in place, place / "saved":
            expect_near(case, load_file(place / "report.safetensors")["logits"], load(source)(IDS).logits)
    print("decoders: older spellings of config.json are read as Transformers reads them")


def with_vision(folder: Path) -> None:
    vision = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=32)
    text = SMALL | GEMMA | dict(sliding_window_pattern=2)
    model = Gemma3ForConditionalGeneration(Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4))
    model.save_pretrained(folder)
    luajit(folder, source=FORWARD)
    for theirs in model.eval(), load(folder / "saved"):
        expect_near("Gemma 3", load_file(folder / "report.safetensors")["logits"], theirs(IDS).logits)
    print("decoders: the text part of a Gemma 3 that sees images loads")


def made_in_neap(folder: Path) -> None:
    for name in "Mistral", "Gemma2", "Gemma3", "Phi3", "Qwen3MoE":
        luajit(name, folder, source=CREATE)
        expect_near(name, load_file(folder / "report.safetensors")["logits"], load(folder)(IDS).logits)
    print("decoders: those made in neap load in Transformers")


IDS = torch.arange(40)[None]
for chosen in sys.argv[1:] or [*CASES, "older", "with_vision", "made_in_neap"]:
    torch.manual_seed(1)
    with tempfile.TemporaryDirectory() as scratch:
        check_case(Path(scratch), chosen) if chosen in CASES else globals()[chosen](Path(scratch))
