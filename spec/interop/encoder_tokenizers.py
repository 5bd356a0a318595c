"""Holds WordPiece, Unigram, pairs, batches and offsets to Transformers and the `tokenizers` library."""

import json
import os
import random
import tempfile
import time
import unicodedata
from itertools import accumulate
from pathlib import Path
from typing import Any

os.environ["TOKENIZERS_PARALLELISM"] = "false"

from huggingface_hub import snapshot_download
from support.lua import TEXT, luajit
from tokenizer import PIECES
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast, logging

MODELS = """
    sentence-transformers/all-MiniLM-L6-v2 google-bert/bert-base-uncased google-bert/bert-base-cased
    google-bert/bert-base-multilingual-cased distilbert/distilbert-base-uncased FacebookAI/roberta-base
    FacebookAI/xlm-roberta-base sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2
    sentence-transformers/all-mpnet-base-v2 google-t5/t5-small google/flan-t5-small openai/whisper-tiny
    dslim/bert-base-NER distilbert/distilbert-base-uncased-finetuned-sst-2-english
""".split()

# Runs each job as a batch, and may write the files that `models.save` would.
BATCH = """
local neap, json = require "neap", require "neap.io.json"
local tok, reports = neap.tokenizer.load(arg[1]), {}
for i, job in ipairs(json.read("interop", arg[2])) do
  local batch, rows = tok:batch(job.texts, job.options), {}
  for row = 1, #job.texts do
    local ids, write, streamed = batch.ids[row]:totable(), tok:stream(), {}
    for at, id in ipairs(ids) do
      streamed[at] = write(id)
    end
    rows[row] = {
      ids = (batch.ids[row] - 1):totable(),
      types = (batch.types[row] - 1):totable(),
      mask = batch.mask[row]:totable(),
      offsets = batch.offsets and batch.offsets[row]:totable(),
      text = tok:decode(ids),
      streamed = table.concat(streamed) .. write(),
      plain = tok:decode(ids, { skip_special_tokens = true }),
    }
  end
  reports[i] = rows
end
for name, text in pairs(arg[3] and require("neap.tokenizer.bpe").export(tok, "bert") or {}) do
  require("spec.support.files").write(arg[3] .. "/" .. name, text)
end
print(json.encode { max_length = tok.max_length, reports = reports })
"""

TIME = """
local neap, json = require "neap", require "neap.io.json"
local function timed(fn, ...)
  collectgarbage()
  local started = os.clock()
  local result = fn(...)
  return os.clock() - started, result
end
local job = json.read("interop", arg[2])
local loading, tok = timed(neap.tokenizer.load, arg[1])
local seconds = { loading }
for i, text in ipairs(job.texts) do
  seconds[i + 1] = timed(tok.encode, tok, text)
end
seconds[#seconds + 1] = timed(tok.batch, tok, job.lines, { offsets = true })
print(json.encode(seconds))
"""

WORDS = [
    *PIECES,
    *"[CLS] [SEP] [MASK] [UNK] <s> </s> <unk> <pad> <extra_id_0> <extra_id_12> ## ##ing ▁ ▁▁a unaffable".split(),
    *"ΟΔΟΣ Σ ẞ Ǆ ㍿ ﷺ ｆｕｌｌ ㈱ ™ … — « » ¿ 、 。 𠀀 丽 Tiếng Việt ก\u0e33 \u0301 \u0345\u0301 n't 've ....... 1000000".split(),
    *(" ", " ", " ", " ", " do not", " ' ", " .", "x" * 101, "é" * 100),
]


def is_settled(character: str) -> bool:
    """The library's tables are those of Unicode 8 and 9, and Python has only 3.2's beside its own."""
    category = unicodedata.ucd_3_2_0.category(character)
    return category not in ("Cn", "Cs") and category == unicodedata.category(character)


def hard_texts(chance: random.Random, count: int) -> list[str]:
    settled = [c for c in map(chr, range(0x1D800)) if is_settled(c) and not "\u3500" < c < "\uf800"]
    lines = TEXT.read_text()[:50000].split("\n")
    texts = ["".join(chance.choices(WORDS, k=chance.randrange(25))) for _ in range(count)]
    texts += ["".join(chance.choices([*chance.sample(settled, 20), *" a"], k=30)) for _ in range(count // 2)]
    return ["", " ", *texts, *chance.choices(lines, k=count // 4)]


def expected(tokenizer: Any, texts: list[str], options: dict[str, Any]) -> list[dict[str, Any]]:
    pairs, backend = options.get("pairs"), tokenizer.backend_tokenizer
    batch = tokenizer(
        texts,
        pairs,
        add_special_tokens=options.get("add_special_tokens", True),
        max_length=options.get("max_length"),
        truncation="max_length" in options and options.get("truncation", True),
        padding="max_length" if "pad_to" in options else True,
        padding_side=options.get("padding_side"),
        split_special_tokens=options.get("split_special_tokens", False),
    )
    rows = []
    for i, found in enumerate(batch.encodings):
        row = {"ids": found.ids, "types": found.type_ids, "mask": [bool(each) for each in found.attention_mask]}
        if options.get("offsets"):
            both = [texts[i], pairs[i] if pairs else ""]
            places = [[0, *accumulate(len(c.encode()) for c in text)] for text in both]
            row["offsets"] = [
                [1, 0] if text is None else [places[text][begin] + 1, places[text][end]]
                for text, (begin, end) in zip(found.sequence_ids, found.offsets, strict=True)
            ]
        # Whisper's own decode also drops timestamps and prompts, which is for the model to do.
        decode = backend.decode if "Whisper" in type(tokenizer).__name__ else tokenizer.decode
        row["text"] = row["streamed"] = decode(found.ids, skip_special_tokens=False)
        rows.append(row | {"plain": decode(found.ids, skip_special_tokens=True)})
    return rows


def make_jobs(tokenizer: Any, texts: list[str], charsmap: Any) -> list[dict[str, Any]]:
    """Where a charsmap drops a character, the library may give the offsets of a neighbour."""
    whole = texts
    if charsmap and "Precompiled" in str(tokenizer.backend_tokenizer.normalizer):
        whole = ["".join(c for c in text if charsmap.normalize_str(c)) for text in texts]
    some, short, long = whole[::4], ["a b"] * 40, [f"one two {text} " * 4 + "a b " * 20 for text in whole[:40]]
    jobs = [
        (texts, {}),
        (whole, {"offsets": True}),
        (some, {"offsets": True, "pairs": some[::-1], "add_special_tokens": False, "split_special_tokens": True}),
        (some, {"offsets": True, "pairs": some[1:] + some[:1], "max_length": 24, "padding_side": "left"}),
        (some, {"pairs": some[::-1], "max_length": 17}),
        (some, {"offsets": True, "max_length": 12, "pad_to": 12}),
        (long, {"pairs": short, "max_length": 20, "truncation": "only_first"}),
        (short, {"offsets": True, "pairs": long, "max_length": 20, "truncation": "only_second"}),
    ]
    return [{"texts": each, "options": options} for each, options in jobs]


def compare(name: str, tokenizer: Any, jobs: list[dict[str, Any]], reports: list[Any]) -> None:
    for job, rows in zip(jobs, reports, strict=True):
        options = {key: value for key, value in job["options"].items() if key != "pairs"}
        for i, (ours, theirs) in enumerate(zip(rows, expected(tokenizer, job["texts"], job["options"]), strict=True)):
            for key, value in theirs.items():
                pair = job["options"].get("pairs", {i: None})[i]
                assert ours[key] == value, f"{name} {options} {job['texts'][i]!a} {pair!a}: {key}\n{ours[key]}\n{value}"


def run(folder: Path, source: Path, jobs: list[dict[str, Any]], *out: Path) -> dict[str, Any]:
    (folder / "jobs.json").write_text(json.dumps(jobs))
    return json.loads(luajit(source, folder / "jobs.json", *out, source=BATCH))


def published(name: str) -> Path:
    return Path(snapshot_download(name, allow_patterns=["config.json", "*token*.json", "vocab.txt"]))


def check_published(folder: Path, charsmap: Any) -> None:
    texts = hard_texts(random.Random(1), 200)
    for name in MODELS:
        source, out = published(name), Path(tempfile.mkdtemp(dir=folder))
        tokenizer = AutoTokenizer.from_pretrained(source)
        jobs = make_jobs(tokenizer, texts, charsmap)
        ours = run(folder, source, jobs, out)
        assert ours["max_length"] == tokenizer.model_max_length, name
        compare(name, tokenizer, jobs, ours["reports"])
        (out / "config.json").write_text((source / "config.json").read_text())
        saved = AutoTokenizer.from_pretrained(out)
        compare(f"the export of {name}", saved, jobs, ours["reports"])
        assert saved("a").keys() == tokenizer("a").keys(), f"the export of {name} gives a model other inputs"
        assert run(folder, out, jobs) == ours, f"neap reads its export of {name} differently"
        print(f"encoder tokenizers: {name} and its export agree on {len(texts)} texts")


def random_tokenizer(chance: random.Random, texts: list[str], charsmap: Any) -> Tokenizer:
    def flip() -> bool:
        return chance.random() < 0.5

    n, p, special = normalizers, pre_tokenizers, ["<unk>", "<pad>", "<s>", "</s>"]
    behavior = chance.choice(["isolated", "removed", "merged_with_previous", "merged_with_next", "contiguous"])
    scheme, kind = chance.choice(["always", "first", "never"]), chance.choice(["WordPiece", "Unigram", "BPE"])
    edits = [n.NFC(), n.NFD(), n.NFKC(), n.NFKD(), n.Lowercase(), n.StripAccents(), n.Nmt(), n.Strip(flip(), flip())]
    edits += [n.BertNormalizer(flip(), flip(), chance.choice([None, True, False]), flip()), n.Prepend("▁")]
    edits += [n.Replace(Regex(" {2,}"), " "), n.Replace(Regex(r"\d+"), "0"), n.Replace("a", ""), n.Replace("e", "ée")]
    splits = [p.BertPreTokenizer(), p.Whitespace(), p.WhitespaceSplit(), p.Punctuation(behavior), p.Digits(flip())]
    splits += [p.Split(Regex(chance.choice([r"\s", r"\p{L}+", "e*"])), behavior, flip())]
    tokenizer = Tokenizer(getattr(models, kind)(**({} if kind == "Unigram" else {"unk_token": "<unk>"})))
    tokenizer.normalizer = n.Sequence([charsmap] * (chance.random() < 0.2) + chance.sample(edits, chance.randrange(4)))
    marks = [p.Metaspace(prepend_scheme=scheme, split=flip())] * (kind != "WordPiece")
    tokenizer.pre_tokenizer = p.Sequence(chance.sample(splits, chance.randrange(3)) + marks)
    tokenizer.decoder = decoders.Metaspace(prepend_scheme=scheme) if marks else decoders.WordPiece(cleanup=flip())
    settings = {"unk_token": "<unk>"} if kind == "Unigram" else {"limit_alphabet": 150}
    trainer = getattr(trainers, kind.replace("BPE", "Bpe") + "Trainer")
    sample = [TEXT.read_text()[:3000], *(text.replace("\0", "") for text in texts[:30])]  # JSON keys hold no NUL
    tokenizer.train_from_iterator(sample, trainer(vocab_size=600, special_tokens=special, show_progress=False, **settings))
    tokenizer.add_tokens([AddedToken("WORLD", normalized=flip()), AddedToken("<mask>", lstrip=True, normalized=False)])
    template = {"single": "$A:1 </s>", "pair": "<s>:2 $B:0 </s> $A:1", "special_tokens": [("<s>", 2), ("</s>", 3)]}
    tokenizer.post_processor = chance.choice([
        processors.BertProcessing(("</s>", 3), ("<s>", 2)),
        processors.RobertaProcessing(("</s>", 3), ("<s>", 2), trim_offsets=False),
        processors.TemplateProcessing(**template),
    ])
    description = json.loads(tokenizer.to_str())
    if kind == "Unigram":  # as in SentencePiece; the library may read a longer number a bit off, which decides ties
        description["model"]["vocab"] = [[token, round(score * 64) / 64] for token, score in description["model"]["vocab"]]
    return Tokenizer.from_str(json.dumps(description))


def check_parts(folder: Path, charsmap: Any) -> None:
    chance, source, count = random.Random(2), folder / "random", 150
    for _ in range(count):
        texts = hard_texts(chance, 40)
        backend = random_tokenizer(chance, texts, charsmap)
        sides = {"truncation_side": chance.choice(["left", "right"]), "padding_side": chance.choice(["left", "right"])}
        PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", **sides).save_pretrained(source)
        tokenizer = AutoTokenizer.from_pretrained(source)
        jobs = make_jobs(tokenizer, texts, charsmap)[:6]
        name = f"{backend.normalizer} {backend.pre_tokenizer} {type(backend.model).__name__} {sides}"
        compare(name, tokenizer, jobs, run(folder, source, jobs)["reports"])
    print(f"encoder tokenizers: {count} random lists of parts agree")


def check_speed(folder: Path) -> None:
    text, chance = TEXT.read_text(), random.Random(3)
    letters = "".join(chance.choices("abcdefghijklmnopqrstuvwxyzé東", k=1 << 20))
    texts, lines = [text, letters[: 1 << 17], letters], text.split("\n")[:20000]
    (folder / "job.json").write_text(json.dumps({"texts": texts, "lines": lines}))
    for name in (MODELS[1], MODELS[5], MODELS[6], MODELS[9]):
        source = published(name)
        ours, clock = json.loads(luajit(source, folder / "job.json", source=TIME)), [time.process_time()]
        backend = Tokenizer.from_file(str(source / "tokenizer.json"))
        clock.append(time.process_time())
        for each in texts:
            backend.encode_batch_fast([each])
            clock.append(time.process_time())
        backend.enable_padding()
        backend.encode_batch(lines)
        clock.append(time.process_time())
        theirs = [after - before for before, after in zip(clock, clock[1:], strict=False)]
        jobs = zip(["loading", "the text", "128 Ki letters", "1 Mi letters", "a batch"], ours, theirs, strict=True)
        print(f"encoder tokenizers: {name}:", ", ".join(f"{job} {a:.2f} s ({b:.2f} s)" for job, a, b in jobs))
        assert all(a < b for a, b in zip(ours[1:], theirs[1:], strict=True)), f"{name} is slower than the library"
        assert ours[3] < 20 * ours[2], f"{name} takes more than linear time"


def main() -> None:
    logging.set_verbosity_error()
    charsmap = Tokenizer.from_file(str(published("google-t5/t5-small") / "tokenizer.json")).normalizer
    with tempfile.TemporaryDirectory() as folder:
        check_published(Path(folder), charsmap)
        check_parts(Path(folder), charsmap)
        check_speed(Path(folder))


if __name__ == "__main__":
    main()
