"""Holds neap's SentencePiece-style tokenizers to the tokenizers library and to Transformers."""

import json
import random
import tempfile
from pathlib import Path
from typing import Any

from support.lua import TEXT, luajit
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, GemmaTokenizer, LlamaTokenizer

RUN = """
local neap, json = require "neap", require "neap.io.json"
local tok, given = neap.tokenizer.load(arg[1]), json.read("load", arg[2])
local found = { ids = {}, texts = {}, bare = {}, streamed = {} }
for i, text in ipairs(given.texts) do
  found.ids[i] = json.list((tok:encode(text, { add_special_tokens = true }) - 1):totable())
end
for i, ids in ipairs(given.ids) do
  local write, parts = tok:stream(), {}
  for j, id in ipairs(ids) do
    ids[j], parts[j] = id + 1, write(id + 1)
  end
  found.texts[i], found.streamed[i] = tok:decode(ids), table.concat(parts) .. write()
  found.bare[i] = tok:decode(ids, { skip_special_tokens = true })
end
if arg[3] then
  found.chat = (tok:chat(given.talk) - 1):totable()
  local model = neap.models.Mistral { vocab = tok.size, layers = 1, width = 8, heads = 2 }
  neap.models.save(arg[3], model, { tokenizer = tok })
end
print(json.encode(found))
"""

MARK = "▁"
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
PARTS = [*" \n\t▁é東京🙂\0a1", "  ", "    ", *"<s> </s> <unk> <0x41> <|end|> <|user|>".split(), "[x y]", "the", " of"]
TALK = [{"role": "user", "content": "Hello there, 東京"}, {"role": "assistant", "content": " Hi\n"}]
TEMPLATE = "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}{{ eos_token }}{% endfor %}"
SPACES = normalizers.Replace(" ", MARK)
PLAIN = [decoders.Replace(MARK, " "), decoders.ByteFallback(), decoders.Fuse()]
STRIPPING = decoders.Sequence([*PLAIN, decoders.Strip(" ", 1)])


def metaspace(scheme: str, split: bool = False) -> pre_tokenizers.Metaspace:
    return pre_tokenizers.Metaspace(prepend_scheme=scheme, split=split)


# The normalizer, pre-tokenizer and decoder, the bytes that have tokens, and the model's options.
KINDS: dict[str, tuple[Any, Any, Any, list[str], dict[str, Any]]] = {
    "Llama 2": (normalizers.Sequence([normalizers.Prepend(MARK), SPACES]), None, STRIPPING, BYTES, {}),
    "Mistral": (None, metaspace("first"), STRIPPING, BYTES, {}),
    "Gemma": (SPACES, pre_tokenizers.Split(" ", "merged_with_previous"), decoders.Sequence(PLAIN), BYTES, {}),
    "split": (normalizers.NFKC(), metaspace("always", True), decoders.Metaspace(), [], dict(fuse_unk=False)),
    "some bytes": (None, metaspace("never"), STRIPPING, BYTES[:0xF0], {}),
    "no unknown": (None, metaspace("always"), decoders.Metaspace(), [], dict(unk_token=None)),
    "whole words": (
        normalizers.Replace("\t", "  "),
        pre_tokenizers.Sequence([pre_tokenizers.Digits(True), metaspace("first", True)]),
        STRIPPING, BYTES, dict(ignore_merges=True),
    ),
}  # fmt: skip


def train(text: str) -> tuple[list[str], list[tuple[str, str]]]:
    """Its tokens reach across spaces, as some of Gemma's do."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = SPACES
    trainer = trainers.BpeTrainer(vocab_size=1500, limit_alphabet=70, max_token_length=12, show_progress=False)
    tokenizer.train_from_iterator([*text.splitlines(), "東京 " * 999], trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return list(model["vocab"]), [(left, right) for left, right in model["merges"]]


def numbered(tokens: list[str]) -> dict[str, int]:
    return {token: number for number, token in enumerate(dict.fromkeys(tokens))}


def build(kind: str, tokens: list[str], merges: list[tuple[str, str]]) -> Tokenizer:
    normalizer, pre_tokenizer, decoder, fallback, options = KINDS[kind]
    options = dict(unk_token="<unk>", fuse_unk=True, byte_fallback=bool(fallback)) | options
    tokenizer = Tokenizer(models.BPE(numbered(["<unk>", "<s>", "</s>", *fallback, *tokens]), merges, **options))
    tokenizer.normalizer, tokenizer.pre_tokenizer, tokenizer.decoder = normalizer, pre_tokenizer, decoder
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>", AddedToken("<|end|>", rstrip=True)])
    tokenizer.add_tokens([AddedToken("<|user|>", lstrip=True, normalized=False), AddedToken("[x y]", normalized=True)])
    return tokenizer


def compare(name: str, theirs: Tokenizer, texts: list[str], source: Path, *more: Path) -> dict[str, Any]:
    wanted = [theirs.encode(text).ids for text in texts]
    size = theirs.get_vocab_size()
    noise = [[random.randrange(random.choice([300, size])) for _ in range(random.randrange(8))] for _ in range(2000)]
    lists, given = [ids[1:] for ids in wanted] + noise, source.parent / "given.json"
    given.write_text(json.dumps({"texts": texts, "ids": lists, "talk": TALK}))
    found: dict[str, Any] = json.loads(luajit(source, given, *more, source=RUN))
    for text, ours, ids in zip(texts, found["ids"], wanted, strict=True):
        assert ours == ids, (name, text[:99], ours[:40], ids[:40])
    for ids, text, bare, streamed in zip(lists, found["texts"], found["bare"], found["streamed"], strict=True):
        assert (text, bare) == (theirs.decode(ids, False), theirs.decode(ids, True)), (name, ids[:40], text[:99])
        assert streamed == text or "\ufffd" in streamed, (name, ids[:40])
    print(f"pieces: {name} agrees on {len(texts)} texts and {len(lists)} lists of ids")
    return found


def main(folder: Path) -> None:
    text = TEXT.read_text()[:200_000]
    tokens, merges = train(text)
    texts = [text, *("".join(random.choices(PARTS, k=random.randrange(9))) for _ in range(3000))]
    for kind in KINDS:
        build(kind, tokens, merges).save(str(folder / "tokenizer.json"))
        compare(kind, Tokenizer.from_file(str(folder / "tokenizer.json")), texts, folder / "tokenizer.json")
    for maker, special in (LlamaTokenizer, "<unk> <s> </s>"), (GemmaTokenizer, "<pad> <eos> <bos> <unk> <mask>"):
        source, saved = folder / maker.__name__, folder / "saved"
        vocab = numbered([*special.split(), *BYTES, *tokens])
        maker(vocab=vocab, merges=merges, add_bos_token=True, chat_template=TEMPLATE).save_pretrained(source)
        found = compare(maker.__name__, AutoTokenizer.from_pretrained(source).backend_tokenizer, texts, source, saved)
        for theirs in map(AutoTokenizer.from_pretrained, (source, saved)):
            assert theirs(texts).input_ids == found["ids"]
            assert theirs.decode(found["ids"][0][1:]) == found["texts"][0]
            assert theirs.apply_chat_template(TALK, return_dict=False) == found["chat"]


random.seed(1)
with tempfile.TemporaryDirectory() as scratch:
    main(Path(scratch))
