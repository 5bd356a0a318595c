"""The speed of the tokenizers library on every core: the peer of `bench/prepare.lua SOURCE TOKENIZER`.

SOURCE is one file, of text or of JSON Lines. Text is given to `encode_batch_fast` in runs of whole
lines, so its count of tokens may differ a little. Only that call is timed, with no reading or writing.
"""

import json
import os
import sys
import time
from collections.abc import Iterator

from tokenizers import Tokenizer

DOCUMENT, BATCH = 2**12, 2**22  # characters


def documents(path: str) -> Iterator[str]:
    with open(path, encoding="utf-8") as lines:
        if path.endswith(".jsonl"):
            yield from (json.loads(line)["text"] for line in lines)
        else:
            yield from iter(lambda: "".join(lines.readlines(DOCUMENT)), "")


def batches(path: str) -> Iterator[list[str]]:
    batch, size = [], 0
    for text in documents(path):
        batch.append(text)
        size += len(text)
        if size >= BATCH:
            yield batch
            batch, size = [], 0
    yield batch


def main() -> None:
    source, name = sys.argv[1:]
    tokenizer = Tokenizer.from_file(name) if os.path.isfile(name) else Tokenizer.from_pretrained(name)
    tokenizer.encode_special_tokens = True
    size = tokens = seconds = 0
    for batch in batches(source):
        started = time.perf_counter()
        encodings = tokenizer.encode_batch_fast(batch, add_special_tokens=False)
        seconds += time.perf_counter() - started
        size += sum(len(text.encode()) for text in batch)
        tokens += sum(map(len, encodings))
    print(json.dumps({"bytes": size, "tokens": tokens, "mb_per_second": round(size / seconds / 1e6, 2)}))


if __name__ == "__main__":
    main()
