"""Holds neap's tokenizer to the `tokenizers` library: ids, text, training and speed on one thread."""

import json
import os
import random
import tempfile
import time
from pathlib import Path
from typing import Any

os.environ["TOKENIZERS_PARALLELISM"] = "false"

from huggingface_hub import hf_hub_download
from support.lua import GPT2, SMOLLM2, TEXT, luajit
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers.pre_tokenizers import ByteLevel, Digits, Sequence, Split

ENCODE = """
local neap, json = require "neap", require "neap.io.json"
local tok, job, report = neap.tokenizer.load(arg[1]), json.read("interop", arg[2]), {}
collectgarbage() -- of the parsed file, which would otherwise fall to the first text
for i, text in ipairs(job.texts) do
  local started = os.clock()
  local ids = tok:encode(text, job.options)
  local seconds = os.clock() - started
  local cut = tok:decode(ids[{ { 1, math.floor(#ids / 2) } }])
  report[i] = { ids = json.list((ids - 1):totable()), seconds = seconds, cut = cut }
end
print(json.encode(report))
"""

TRAIN = """
local neap, text = require "neap", io.open(arg[1], "rb"):read "*a"
local started = os.clock()
neap.tokenizer.train(text, tonumber(arg[2]), { special_tokens = { "<|end|>" } }):save(arg[3])
print(os.clock() - started)
"""

LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN = LLAMA3.replace("{1,3}", "")

# What other engines read differently from Oniguruma, or not at all.
PATTERNS = r"""
    \p{Han}+ \p{han}+ \P{Han}+ \p{^Han}+ \p{Hani}+ [\p{Hiragana}\p{Katakana}]+ \p{Common}+ \p{Inherited}
    \p{Arabic}+ \p{Deva}+ \p{Greek}+ \p{InCJKUnifiedIdeographs}+ \p{Letter}+ \p{Upper}+ \p{Punct}+ \p{Word}+
    \h+ \H+ \s+ [\S]+ \w+ \W+ \d+ \v \R \X \N+ .+ (?m).+ (?W)\w+ \b \B. ^. .$ \A. .\Z .\z \u6771 \x{e9}
    \p{N}{1,3}+ \p{N}{2}? \p{L}{,2} \p{L}++ \p{L}?+. [[:digit:]]+ [[:punct:]]+ [[:space:]]+ [[:^upper:]]+
    [\p{L}&&[^\p{Han}]]+ [a[0-9]]+ []a]+ (?i)ss|st|k (?i:\p{Lu})+ t(?i)h|e (.)\1 (?<=\s|ab). \p{L}\K\p{L}
    (?=(\d{3})+(?!\d)) \P{^word}+ \P{Word}+ [^\p{Word}]+ [[:^punct:]]+ [^a[:punct:]]+ [:punct:]+ \p{L}* |e \s*?
""".split()

FLAGS = ("special", "normalized", "lstrip", "rstrip", "single_word")

PIECES = [
    *"the The WORLD 's 'S 'Ll 'ſ don't naïve cafe\u0301 Ångström ß İ ǅ ﬁ ① ½ ² 12345 ٣٤ १२ 3.14 ... $ _".split(),
    *"Привет Ελληνικά עִבְרִית العَرَبِيَّة हिन्दी ภาษาไทย 東京 こんにちは ｶﾞ 한국어 \u1112\u1161\u11ab 🙂 👩‍👩‍👧 🇳🇴".split(),
    *"<|endoftext|> <|im_start|> <|im_ <mask> <tag> <ta é! e\u0301! a\u0301\u0323\u0300".split(),
    *"    \t\n\n\r\x0b\x0c\x00\x04\x1c\x7f\x85\xa0\xad\u1680\u180e\u2003\u200b\u2028\u202f\u3000\ufeff\ufffd",
    "\r\n",
]


def mixed_texts() -> list[str]:
    chance = random.Random(1)
    texts = ["".join(chance.choices(PIECES, k=chance.randrange(30))) for _ in range(1500)]
    # The blocks of Unicode that have long been complete.
    blocks = [(0, 0x590), (0x1E00, 0x2065), (0x3041, 0x3100), (0x4E00, 0x5000), (0x1F600, 0x1F650)]
    return texts + [" ".join(map(chr, range(*block))) for block in blocks]


def encode(folder: Path, tokenizer: Tokenizer, texts: list[str], **options: bool) -> list[dict[str, Any]]:
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "job.json").write_text(json.dumps({"texts": texts, "options": options}))
    return json.loads(luajit(folder / "tokenizer.json", folder / "job.json", source=ENCODE))


def compare(folder: Path, name: str, tokenizer: Tokenizer, texts: list[str], **options: bool) -> tuple[float, float]:
    """Returns the seconds that neap and the library took over the first text."""
    tokenizer.encode_special_tokens = options.get("split_special_tokens", False)
    seconds = []
    for text, ours in zip(texts, encode(folder, tokenizer, texts, **options), strict=True):
        started = time.process_time()
        ids = tokenizer.encode_batch_fast([text], add_special_tokens=options.get("add_special_tokens", False))[0].ids
        seconds.append((ours["seconds"], time.process_time() - started))
        assert ours["ids"] == ids, f"{name} encodes {text[:200]!r} differently"
        cut = tokenizer.decode(ids[: len(ids) // 2], skip_special_tokens=False)
        assert ours["cut"] == cut, f"{name} decodes half of {text[:200]!r} differently"
    return seconds[0]


def published(name: str) -> Tokenizer:
    return Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))


def train(pre_tokenizer: Any, texts: list[str], size: int) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizer, decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=["<|end|>"], initial_alphabet=ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer


def variants(texts: list[str]) -> dict[str, Tokenizer]:
    """Small vocabularies with the parts of Llama 3, Qwen and the rest that neap reads."""
    only_bytes = ByteLevel(add_prefix_space=False, use_regex=False)
    llama = train(Sequence([Split(Regex(LLAMA3), "isolated"), only_bytes]), texts, 3000)
    llama.model.ignore_merges = True
    llama.post_processor = processors.TemplateProcessing("<|end|> $A", special_tokens=[("<|end|>", 0)])
    found = {"Llama 3's pattern": llama}
    for form, pre_tokenizer in {
        "NFC": Sequence([Split(Regex(QWEN), "isolated"), only_bytes]),
        "NFD": Sequence([Split(Regex(LLAMA3), "removed", invert=True), only_bytes]),
        "NFKC": Sequence([Digits(), Split(".", "isolated"), ByteLevel(add_prefix_space=True)]),
        "NFKD": ByteLevel(add_prefix_space=True),
    }.items():
        tokenizer = found["Qwen's pattern" if form == "NFC" else form] = train(pre_tokenizer, texts, 3000)
        tokenizer.normalizer = getattr(normalizers, form)()
        tokenizer.add_special_tokens([AddedToken("<mask>", lstrip=True), "<|im_start|>"])
        tokenizer.add_tokens([AddedToken("<tag>", rstrip=True, normalized=False), AddedToken("<ta")])
    return found


def check_ids(folder: Path, text: str) -> None:
    mixed = mixed_texts()
    tokenizers = {GPT2: published(GPT2), SMOLLM2: published(SMOLLM2), **variants([text[:100_000], *mixed])}
    for name, tokenizer in tokenizers.items():
        ours, theirs = compare(folder, name, tokenizer, [text, *mixed])
        compare(folder, name, tokenizer, mixed[:200], add_special_tokens=True, split_special_tokens=True)
        print(f"tokenizer: {name} agrees; {ours:.3f} s against {theirs:.3f} s")
        assert ours <= theirs, "neap is slower"


def check_patterns(folder: Path, text: str) -> None:
    """The vocabulary is learnt from whole texts, so a cut in another place gives other ids."""
    texts = mixed_texts()[:300] + ["東京、大阪。々ーｰ ひらがなカタカナ", "1234567 a_b‿c\n\nßSS ſt ﬆ\r\nKk K\n"]
    only_bytes = ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer = train(only_bytes, texts, 3000)
    for pattern in PATTERNS:
        for behavior, invert in (("isolated", False), ("removed", True)):
            tokenizer.pre_tokenizer = Sequence([Split(Regex(pattern), behavior, invert), only_bytes])
            compare(folder, pattern, tokenizer, texts)
    print(f"tokenizer: {len(PATTERNS)} patterns split alike")


def check_added_tokens(folder: Path, text: str) -> None:
    chance = random.Random(2)
    contents = ["<a>", "<a>b", "ab", "fi", "ﬁn", " ", "  ", "\n", " <", "東", "Ġt"]
    pieces = [*contents, *"a b _ 1 ² . \u0301 \u200d \u3000 \t t ﬁ n".split(" ")]
    texts = ["".join(chance.choices(pieces, k=chance.randrange(9))) for _ in range(300)]
    base = train(ByteLevel(add_prefix_space=False), [text[:20_000]], 300).to_str()
    for _ in range(40):
        tokenizer = Tokenizer.from_str(base)
        tokenizer.normalizer = normalizers.NFKC()
        for content in chance.sample(contents, 4):
            flags = {name: chance.random() < 0.4 for name in FLAGS}
            # The library crashes on white space that strips to its left, inside what another took.
            flags["lstrip"] &= not content.isspace()
            tokenizer.add_tokens([AddedToken(content, **flags)])
        for splits in (False, True):
            tokenizer.encode_special_tokens = splits
            for sample, ours in zip(texts, encode(folder, tokenizer, texts, split_special_tokens=splits)):
                assert ours["ids"] == tokenizer.encode(sample).ids, (sample, tokenizer.get_added_tokens_decoder())
    print("tokenizer: added tokens are found alike, with any flags")


def check_linear_time(folder: Path, text: str) -> None:
    letters = "".join(filter(str.isalpha, text))
    tokenizer = published(GPT2)
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = Sequence([Split(Regex(QWEN), "isolated"), ByteLevel(False, use_regex=False)])
    for name, unit in {"letters": letters, "a": "a", "CJK": "東京", "spaces": " ", "marks": "\u0301\u0323"}.items():
        long = (unit * (2**20 // len(unit) + 1)).encode()[: 2**20].decode(errors="ignore")
        whole, theirs = compare(folder, name, tokenizer, [long])
        eighth = encode(folder, tokenizer, [long[: len(long) // 8]])[0]["seconds"]
        print(f"tokenizer: 1 MiB of {name} in {whole:.3f} s against {theirs:.3f} s; an eighth in {eighth:.3f} s")
        assert whole < 24 * eighth + 0.05, "time grows too fast"


def check_training(folder: Path, text: str) -> None:
    started = time.process_time()
    wanted = train(ByteLevel(add_prefix_space=False), [text], 4096)
    theirs = time.process_time() - started
    ours = float(luajit(TEXT, 4096, folder / "trained.json", source=TRAIN))
    trained = Tokenizer.from_file(str(folder / "trained.json"))
    assert json.loads(trained.to_str())["model"] == json.loads(wanted.to_str())["model"]
    print(f"tokenizer: training learns the same 4096 tokens; {ours:.3f} s against {theirs:.3f} s")


def main() -> None:
    text = TEXT.read_bytes().decode()
    for check in (check_ids, check_patterns, check_added_tokens, check_linear_time, check_training):
        with tempfile.TemporaryDirectory() as folder:
            check(Path(folder), text)


if __name__ == "__main__":
    main()
