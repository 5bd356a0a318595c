"""Holds `data.prepare` to the `tokenizers` library's ids, for one long text and for Parquet from Arrow."""

import random
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from support.lua import GPT2, SMOLLM2, TEXT, luajit
from tokenizers import Tokenizer

PREPARE = """
local neap = require "neap"
local options = arg[3] and { tokenizer = neap.tokenizer.load(arg[3]) } or { vocab = 2000 }
neap.data.prepare(arg[1], arg[2], options)
"""

ODDITIES = ["<|endoftext|>", "<|im_start|>", "東京，", "e\u0301", "1234567", "\n\n", "  ", "\u00a0", "'ll", "🙂"]


def check(source: Path, documents: list[str], name: str | None) -> None:
    with tempfile.TemporaryDirectory() as folder:
        luajit(source, folder, *([name] if name else []), source=PREPARE)
        tokenizer = Tokenizer.from_pretrained(name) if name else Tokenizer.from_file(f"{folder}/tokenizer.json")
        found = np.fromfile(f"{folder}/tokens.bin", "<u2").tolist()
    tokenizer.encode_special_tokens = True
    separator = tokenizer.token_to_id("<|endoftext|>")
    encodings = tokenizer.encode_batch_fast(documents, add_special_tokens=False)
    assert found == [id for encoding in encodings for id in [separator, *encoding.ids]], (source, name)
    print(f"{source.name}, {name or 'a learnt tokenizer'}: the same {len(found)} ids")


def main() -> None:
    random.seed(1)
    lines = [line + random.choice(ODDITIES) for line in TEXT.read_text()[: 2**21].split("\n")]
    with tempfile.TemporaryDirectory() as folder:
        long, table = Path(folder, "long.txt"), Path(folder, "rows.parquet")
        long.write_text("".join(lines))
        pq.write_table(pa.table({"n": range(len(lines)), "text": lines}), table, row_group_size=5000)
        for name in GPT2, SMOLLM2, None:
            check(long, ["".join(lines)], name)
        check(table, lines, GPT2)


if __name__ == "__main__":
    main()
