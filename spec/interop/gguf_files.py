"""Holds neap's GGUF files, models and tokenizers to PyPI's gguf and to llama.cpp.

Arguments name the checks to run; the default is all.
"""

import json
import math
import shutil
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import hf_hub_download
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer
from support import llama
from support.lua import GPT2, ROOT, SMOLLM2, TEXT, luajit
from transformers import LlamaTokenizer
from transformers.convert_slow_tokenizer import generate_merges

TYPES = "F32 F16 BF16 Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q4_K Q5_K Q6_K".split()

EXPAND = """
local neap = require "neap"
neap.save(arg[2], (neap.load(arg[1], { dtype = "float32" })))
local tensors, metadata = neap.load(arg[1])
neap.save(arg[3], tensors, { metadata = metadata })
"""

# As llama-perplexity: whole chunks, each begun anew, of which the second half is scored.
PERPLEXITY = """
local neap = require "neap"
local model, tok = neap.models.load(arg[1]), neap.tokenizer.load(arg[1])
local context, chunks, total = tonumber(arg[3]), tonumber(arg[4]), 0
local ids = tok:encode(io.open(arg[2]):read "*a", { add_special_tokens = true })
local lead = tok:encode("", { add_special_tokens = true })
for chunk = 0, chunks - 1 do
  local row = ids:narrow(1, chunk * context + 1, context):clone():unsqueeze(1)
  if #lead > 0 then row[{ 1, 1 }] = lead[1] end
  local scores = neap.no_grad(model.log_probs, model, row[{ {}, { 1, -2 } }], row[{ {}, { 2, -1 } }])
  total = total - scores[{ 1, { context / 2 + 1, -1 } }]:mean():item()
end
print(math.exp(total / chunks))
"""

GREEDY = """
local neap = require "neap"
local model, tok = neap.models.load(arg[1]), neap.tokenizer.load(arg[1])
local ids = tok:encode(arg[2], { add_special_tokens = true })
local new = model:generate(ids, { max_tokens = tonumber(arg[3]), temperature = 0 })
io.write(tok:decode(ids), tok:decode(new, { skip_special_tokens = true }))
"""

# How far the logits of a text's later tokens fall below the best, at the worst.
SHORTFALL = """
local neap = require "neap"
local model, tok = neap.models.load(arg[1]), neap.tokenizer.load(arg[1])
local ids, given = tok:encode(arg[3]), #tok:encode(arg[2])
local logits = model(ids:unsqueeze(1))[{ 1, { given, -2 } }]
print((logits:max(2) - logits:gather(2, ids[{ { given + 1, -1 } }]:unsqueeze(2)):squeeze(2)):max():item())
"""

ENCODE = """
local neap, json = require "neap", require "neap.io.json"
local tok, results = neap.tokenizer.load(arg[1]), {}
for i, text in ipairs(json.read("load", arg[2])) do
  results[i] = json.list((tok:encode(text) - 1):totable())
end
if tok.chat_template then
  local talk = { { role = "user", content = "Hello" }, { role = "assistant", content = "Hi" } }
  results[#results + 1] = (tok:chat(talk) - 1):totable()
end
print(json.encode(results))
"""

# The weights are large, so that a mistake in any part of a model shows in its perplexity.
CREATE = """
local neap, json = require "neap", require "neap.io.json"
neap.seed(1)
local tok, config = neap.tokenizer.load(arg[4]), json.decode(arg[3])
config.vocab, config.context, config.layers, config.width, config.heads = tok.size, 256, config.layers or 2, 64, 4
local model = neap.models[arg[2]](config)
for _, parameter in ipairs(model:parameters()) do
  parameter:detach():add_(neap.randn(parameter.shape) * 0.2)
end
neap.models.save(arg[1], model, { tokenizer = tok })
neap.models.save(arg[1] .. ".gguf", model, { tokenizer = tok })
"""

LLAMA3 = {"factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 32}
FAMILIES = [
    ("GPT2", {}, GPT2),
    ("Llama", {"kv_heads": 2, "tied": False}, SMOLLM2),
    ("Llama", {"kv_heads": 2, "head_dim": 32, "rope_scaling": LLAMA3}, SMOLLM2),
    ("Qwen2", {"kv_heads": 2}, SMOLLM2),
    ("Qwen3", {"kv_heads": 1, "head_dim": 32}, SMOLLM2),
    ("Qwen3MoE", {"kv_heads": 2, "experts": 6, "expert_hidden": 32}, SMOLLM2),
]
LONGROPE = {
    "factors": [1, 1.1, 1.2, 1.5, 2, 2.5],
    "long_factors": [1.2, 2, 4, 9, 20, 40],
    "original_max_position_embeddings": 64,
    "attention_factor": math.sqrt(1 + math.log(4) / math.log(64)),
}
PIECES = [
    ("Mistral", {"kv_heads": 2, "window": 256}),
    ("Phi3", {"kv_heads": 2, "tied": False}),
    ("Phi3", {"rope_dim": 12, "rope_scaling": LONGROPE}),
    ("Gemma2", {"kv_heads": 2, "head_dim": 32, "window": 20, "softcap": 3, "logit_softcap": 5}),
    ("Gemma3", {"layers": 6, "kv_heads": 1, "window": 20, "rope_scaling": {"linear": 8}}),
    ("Gemma3", {"layers": 3, "window": 20, "full_layers": [1, 3], "local_rope_base": 50}),
]


def fields_of(reader: gguf.GGUFReader) -> dict[str, object]:
    return {key: (field.types, field.contents()) for key, field in reader.fields.items()}


def check_expansion(path: Path) -> None:
    """neap expands the file as gguf does, and writes back what it read."""
    floats, again = path.with_suffix(".npz"), path.with_suffix(".again.gguf")
    luajit(path, floats, again, source=EXPAND)
    ours, first, second = np.load(floats), gguf.GGUFReader(path), gguf.GGUFReader(again)
    written = {tensor.name: tensor for tensor in second.tensors}
    assert sorted(ours) == sorted(written) == sorted(tensor.name for tensor in first.tensors)
    for tensor in first.tensors:
        wanted = gguf.dequantize(tensor.data, tensor.tensor_type)
        assert np.array_equal(ours[tensor.name], wanted), tensor.name
        assert written[tensor.name].tensor_type == tensor.tensor_type, tensor.name
        assert np.array_equal(written[tensor.name].data, tensor.data), tensor.name
    assert fields_of(first) == fields_of(second)
    floats.unlink()
    again.unlink()


def types(folder: Path) -> None:
    random, writer = np.random.default_rng(1), gguf.GGUFWriter(folder / "types.gguf", "test")
    for name in TYPES:
        kind = gguf.GGMLQuantizationType[name]
        values, size = gguf.GGML_QUANT_SIZES[kind]
        blocks = random.integers(0, 256, (200_000 // size, size), dtype=np.uint8)
        with np.errstate(all="ignore"):
            blocks = blocks[np.isfinite(gguf.dequantize(blocks, kind)).all(1)]
        count = 512 // values
        writer.add_tensor(name, blocks[: 64 * count].reshape(64, -1), raw_dtype=kind)
    for kind in "uint8 int8 uint16 int16 uint32 int32 uint64 int64 float32 float64 bool".split():
        getattr(writer, "add_" + kind)(kind, 1)
    writer.add_array("words", ["a", "é"])
    writer.add_array("whole floats", [1.0, 2.0])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    check_expansion(folder / "types.gguf")
    print(f"random blocks of {len(TYPES)} types expand exactly")


def encode(source: object, texts: list[str], folder: Path) -> list[list[int]]:
    (folder / "texts.json").write_text(json.dumps(texts))
    return json.loads(luajit(source, folder / "texts.json", source=ENCODE))


def vocabularies(folder: Path) -> None:
    """llama.cpp keeps vocabularies with the ids that their own tokenizers give."""
    for name in "gpt-2 llama-bpe qwen2 starcoder refact command-r mpt llama-spm phi-3".split():
        path = llama.SOURCE / f"models/ggml-vocab-{name}.gguf"
        texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
        wanted = [list(map(int, line.split())) for line in Path(f"{path}.out").read_text().splitlines()]
        assert encode(path, texts, folder)[: len(texts)] == wanted, name
        print(f"{name}: the ids of {len(texts)} texts agree")


def compare(title: str, path: Path, context: int, chunks: int, tolerance: float, *flags: str) -> float:
    ours = float(luajit(path, TEXT, context, chunks, source=PERPLEXITY))
    theirs = llama.perplexity(path, TEXT, context, chunks, *flags)
    print(f"{title}: perplexity {ours:.4f}, and in llama.cpp {theirs:.4f} ({ours / theirs - 1:+.2%})", flush=True)
    assert abs(ours / theirs - 1) < tolerance
    return ours


def check_greedy(path: Path, prompt: str, count: int, tie: float = 0) -> None:
    """Engines round activations apart for quantised weights, so there logits within `tie` count as equal."""
    ours, theirs = luajit(path, prompt, count, source=GREEDY), llama.greedy(path, prompt, count)
    shortfall = 0 if ours == theirs else float(luajit(path, prompt, theirs, source=SHORTFALL))
    print("  greedy text:", "the same" if ours == theirs else f"parts at logits {shortfall:.3f} apart", flush=True)
    assert len(theirs) > len(prompt) and (ours == theirs or shortfall < tie), (ours, theirs)


def families(folder: Path) -> None:
    check_greedy(ROOT / "spec/fixtures/llama.gguf", "the quick", 30)
    exact = ["-ctk", "f32", "-ctv", "f32", "-fa", "off"]
    for number, (name, config, tokenizer) in enumerate(FAMILIES):
        saved = folder / f"model{number}"
        luajit(saved, name, json.dumps(config), tokenizer, source=CREATE)
        published = json.loads((saved / "config.json").read_text())
        (saved / "config.json").write_text(json.dumps({"n_ctx": 256} | published))  # for GPT-2's converter
        converted = llama.convert(saved, folder / "converted.gguf", "f32")
        ours = compare(f"{name} by neap", saved.with_suffix(".gguf"), 256, 2, 1e-4, *exact)
        assert abs(compare(f"{name} by the converter", converted, 256, 2, 1e-4, *exact) / ours - 1) < 1e-4


def pieces(folder: Path) -> None:
    """The converter reads the tokenizer.model that SentencePiece trains, and neap what Transformers makes of it."""
    options = dict(model_type="bpe", vocab_size=1200, byte_fallback=True, normalization_rule_name="identity")
    options |= dict(remove_extra_whitespaces=False, minloglevel=2, num_threads=1)
    SentencePieceTrainer.train(input=TEXT, model_prefix=folder / "tokenizer", **options)
    theirs = SentencePieceProcessor(str(folder / "tokenizer.model"))
    vocab = {theirs.id_to_piece(number): number for number in range(len(theirs))}
    merges = generate_merges(vocab, {token: theirs.get_score(number) for token, number in vocab.items()})
    exact = ["-ctk", "f32", "-ctv", "f32", "-fa", "off"]
    texts = ["A " + TEXT.read_text()[:50_000].replace("<", ""), "é 12345 東京 🙂\n\t  I"]
    for number, (name, config) in enumerate(PIECES):
        saved, has_prefix = folder / f"model{number}", not name.startswith("Gemma")
        tokenizer = LlamaTokenizer(vocab=vocab, merges=merges, add_prefix_space=has_prefix, add_bos_token=True)
        tokenizer.save_pretrained(folder / "source")
        luajit(saved, name, json.dumps(config), folder / "source", source=CREATE)
        written = saved.with_suffix(".gguf")
        ours = compare(f"{name} by neap", written, 256, 2, 1e-3, *exact)
        assert encode(written, texts, folder) == encode(saved, texts, folder)
        if "full_layers" in config:  # the converter knows only the usual ones
            continue
        shutil.copy(folder / "tokenizer.model", saved)
        published = json.loads((saved / "config.json").read_text())
        (saved / "config.json").write_text(json.dumps({"original_max_position_embeddings": 256} | published))
        converted = llama.convert(saved, folder / "converted.gguf", "f32")
        assert abs(compare(f"{name} by the converter", converted, 256, 2, 1e-3, *exact) / ours - 1) < 1e-4
        assert abs(float(luajit(saved, TEXT, 256, 2, source=PERPLEXITY)) / ours - 1) < 1e-4
        assert not has_prefix or encode(converted, texts, folder) == theirs.encode(texts)


def published(folder: Path) -> None:
    for name in "config.json generation_config.json tokenizer.json tokenizer_config.json model.safetensors".split():
        hf_hub_download(SMOLLM2, name, local_dir=folder / "model")
    whole = llama.convert(folder / "model", folder / "bf16.gguf", "bf16")
    texts = [TEXT.read_text()[:200_000], "<|im_start|>é 12345 東京 🙂\r\n\t  I'LL"]
    assert encode(whole, texts, folder) == encode(SMOLLM2, texts, folder)
    compare("SmolLM2 in bf16 by llama.cpp", whole, 512, 4, 0.01)
    for kind in "q8_0", "q4_k_m":
        path = llama.quantize(whole, folder / "theirs.gguf", kind)
        compare(f"SmolLM2 in {kind} by llama.cpp", path, 512, 4, 0.01)
    check_expansion(path)
    for kind in "bf16", "q8_0", "q4_k_m":
        path = folder / "ours.gguf"
        luajit("bin/neap", "quantize", "--model", SMOLLM2, "--out", path, "--type", kind)
        compare(f"SmolLM2 in {kind} by neap", path, 512, 4, 0.01)
        for prompt in "The days of the week are Monday, Tuesday,", "Once upon a time,", "def fibonacci(n):":
            check_greedy(path, prompt, 24, 0 if kind == "bf16" else 0.5)
    assert encode(path, texts, folder) == encode(SMOLLM2, texts, folder)


llama.build()
for check in [globals()[name] for name in sys.argv[1:]] or [types, vocabularies, families, pieces, published]:
    with tempfile.TemporaryDirectory() as scratch:
        check(Path(scratch))
