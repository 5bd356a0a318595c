"""Holds a folder's tokenizer to Transformers: as neap reads it, and as neap and finetune.lua save it."""

import json
import random
import shutil
import tempfile
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from support.lua import GPT2, SMOLLM2, TEXT, luajit
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers.pre_tokenizers import ByteLevel, Digits, Sequence, Split
from transformers import AutoTokenizer, logging
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

# Describes the tokenizer in a folder, and saves it in another beside a model of some class.
DESCRIBE = """
local neap, json = require "neap", require "neap.io.json"
local tok, report = neap.tokenizer.load(arg[1]), {}
for i, text in ipairs(json.decode(arg[2])) do
  local ids = tok:encode(text, { add_special_tokens = true })
  report[i] = { json.list((ids - 1):totable()), tok:decode(ids, { skip_special_tokens = true }) }
end
local config = { vocab = tok.size, context = 256, layers = 1, width = 8, heads = 2 }
config.stop = arg[5] and tok:id(arg[5])
neap.models.save(arg[3], neap.models[arg[4]](config), { tokenizer = tok })
print(json.encode { tok.size, report })
"""

# Runs finetune.lua, and prints the sequences that it trains on, with the ids to learn negated.
FINETUNE = """
require "neap"
local Store, json = require "neap.train.tuning.store", require "neap.io.json"
local add, rows = Store.add, {}
function Store:add(example)
  rows[#rows + 1] = example[1]
  add(self, example)
end
arg[0] = "examples/finetune.lua"
dofile(arg[0])
print(json.encode(rows))
"""

TOKENS = ["<s>", "</s>", "<pad>", "<tool>", "<x>", "<y>", "the", "<|endoftext|>", "<|padding|>", "<mask>"]
TEXTS = ["", "the cat , it 's  12345 e\u0301 .\n\n", " a".join(TOKENS), "  ".join(TOKENS) + " "]
CLASSES = ["GPT2", "Llama", "Qwen2", "Qwen3"]
CLEANS = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"


def train(kind: str, special: list[str]) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    if kind == "Qwen2TokenizerFast":
        split = Split(Regex(PRETOKENIZE_REGEX), "isolated")
        tokenizer.pre_tokenizer = Sequence([split, ByteLevel(add_prefix_space=False, use_regex=False)])
    elif kind == "PreTrainedTokenizerFast":
        tokenizer.pre_tokenizer = Sequence([Digits(), tokenizer.pre_tokenizer])
    if kind in ("Qwen2TokenizerFast", "GPTNeoXTokenizer"):
        tokenizer.normalizer = normalizers.NFC()
    trainer = trainers.BpeTrainer(vocab_size=400, initial_alphabet=ByteLevel.alphabet(), show_progress=False)
    tokenizer.train_from_iterator([TEXT.read_text()[:5000], "12345  the\n\n" * 20], trainer)
    tokenizer.add_special_tokens(special)
    return tokenizer


def describe(folder: Path) -> list[Any]:
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = [tokenizer.encode(text) for text in TEXTS]
    size = max(tokenizer.get_vocab().values()) + 1
    return [size, [[row, tokenizer.decode(row, skip_special_tokens=True)] for row in ids]]


def save(source: Path, out: Path, model: str, *stop: str) -> list[Any]:
    return json.loads(luajit(source, json.dumps(TEXTS), out, model, *stop, source=DESCRIBE))


def write_random_folder(folder: Path, chance: random.Random) -> dict[str, Any]:
    def flags() -> dict[str, bool]:
        return {name: chance.random() < 0.3 for name in ("lstrip", "rstrip", "single_word", "normalized")}

    def token(**marks: str) -> str | dict[str, Any]:
        content = chance.choice(TOKENS)
        return content if chance.random() < 0.6 else {"content": content, **flags(), **marks}

    def sometimes(fields: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in fields.items() if chance.random() < 0.35}

    kind = chance.choice(["PreTrainedTokenizerFast", "GPT2Tokenizer", "Qwen2TokenizerFast", "GPTNeoXTokenizer"])
    tokenizer = train(kind, ["<s>"])
    tokenizer.add_tokens([AddedToken("</s>", normalized=False)])
    tokenizer.save(str(folder / "tokenizer.json"))
    held = {i: token.__getstate__() for i, token in tokenizer.get_added_tokens_decoder().items()}
    size = tokenizer.get_vocab_size()
    new = {"content": "<tool>", "special": chance.random() < 0.5, **sometimes(flags())}
    config = {
        "added_tokens_decoder": {i: token | sometimes(flags()) for i, token in held.items()} | {size: new},
        "additional_special_tokens": chance.sample(TOKENS, 2),
        "extra_special_tokens": chance.choice([{}, chance.sample(TOKENS, 2), {"video_token": "<y>"}]),
        "image_token": "<x>",
        "bos_token": token(__type="AddedToken"),
        "eos_token": token(__type="AddedToken"),
        "pad_token": None,
        "mask_token": token(__type="AddedToken"),
    }
    for key in "add_prefix_space add_bos_token add_eos_token split_special_tokens".split():
        config[key] = chance.random() < 0.7
    files = {"tokenizer_config.json": sometimes(config) | {"tokenizer_class": kind}}
    files["tokenizer_config.json"] |= {key: chance.random() < 0.5 for key in ("clean_up_tokenization_spaces", CLEANS)}
    mapped = {"eos_token": token(), "pad_token": token(), "additional_special_tokens": chance.sample(TOKENS, 2)}
    files |= sometimes({"special_tokens_map.json": sometimes(mapped), "added_tokens.json": {"<tool>": size}})
    for name, value in files.items():
        (folder / name).write_text(json.dumps(value))
    return files


def check_settings(folder: Path) -> None:
    """Every export goes to the same folder, so what an earlier one left must not count."""
    chance, source, out = random.Random(1), folder / "source", folder / "out"
    for _ in range(200):
        shutil.rmtree(source, ignore_errors=True)
        source.mkdir()
        files, model = write_random_folder(source, chance), chance.choice(CLASSES)
        ours = save(source, out, model)
        assert ours == describe(source), f"neap reads {files} differently"
        assert ours == describe(out), f"Transformers reads the export of {files} with a {model} differently"
        assert ours == save(out, folder / "again", model), f"neap reads its export of {files} differently"
    print("tokenizer folders: 200 random settings are read and exported alike")


def published(name: str) -> Path:
    return Path(snapshot_download(name, allow_patterns=["config.json", "*token*.json"]))


def check_exports(folder: Path) -> None:
    """SmolLM2 names a class that would not split digits as its tokenizer.json does."""
    spaced = json.loads(train("GPT2Tokenizer", ["<s>", "<pad>"]).to_str())
    spaced["added_tokens"][1]["id"] += 5
    (folder / "spaced.json").write_text(json.dumps(spaced))
    for source in (published(GPT2), published(SMOLLM2), folder / "spaced.json"):
        for model in CLASSES:
            assert save(source, folder / "out", model) == describe(folder / "out"), f"{source} with a {model}"
    print("tokenizer folders: published tokenizers are exported with every model")


def check_finetuning(folder: Path) -> None:
    llama = train("Qwen2TokenizerFast", ["<s>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"])
    llama.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", llama.token_to_id("<s>"))])
    llama.save(str(folder / "llama.json"))
    pairs = [("What is  12?", "A number."), ("\n\n東京", "1 city\n")]
    lines = (json.dumps({"prompt": prompt, "completion": reply}) for prompt, reply in pairs)
    (folder / "pairs.jsonl").write_text("\n".join(lines))
    for source, stop, layout in [
        (published(SMOLLM2), "<|im_end|>", "auto"),
        (published(SMOLLM2), "<|im_end|>", "plain"),
        (published(GPT2), "<|endoftext|>", "auto"),
        (folder / "llama.json", "<|eot_id|>", "auto"),
        (folder / "llama.json", "<|eot_id|>", "plain"),
    ]:
        base, out = folder / "base", folder / "tuned"
        shutil.rmtree(out, ignore_errors=True)
        save(source, base, "Llama", stop)
        flags = ["--data", folder / "pairs.jsonl", "--steps", 1, "--format", layout, "--device", "cpu"]
        printed = luajit("--model", base, "--out", out, *flags, source=FINETUNE)
        tokenizer = AutoTokenizer.from_pretrained(out)
        for (prompt, reply), row in zip(pairs, json.loads(printed.splitlines()[-1]), strict=True):
            asked, learnt = [each - 1 for each in row if each > 0], [-each - 1 for each in row if each < 0]
            turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]
            assert tokenizer.apply_chat_template(turns[:1], add_generation_prompt=True)["input_ids"] == asked, source
            assert tokenizer.apply_chat_template(turns)["input_ids"] == asked + learnt, (source, layout)
    print("tokenizer folders: a tuned model's chat template gives the ids that it was trained on")


def main() -> None:
    logging.set_verbosity_error()
    for check in (check_exports, check_finetuning, check_settings):
        with tempfile.TemporaryDirectory() as folder:
            check(Path(folder))


if __name__ == "__main__":
    main()
