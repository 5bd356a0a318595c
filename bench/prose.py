"""Writes made-up prose for bench/prepare.lua: python bench/prose.py SAMPLE.txt MEGABYTES OUT.txt

Words follow Zipf's law over four million of them, so new ones keep coming, as in text from the web.
The commonest are the sample's, and each of the rest is spliced from two of those.
"""

import random
import sys
from collections import Counter
from pathlib import Path

import numpy as np

WORDS, LINES, WORDS_A_LINE = 4_000_000, 10_000, 40


def vocabulary(sample: str) -> np.ndarray:
    known = [word for word, _ in Counter(sample.split()).most_common()]
    pairs = (random.choices(known, k=2) for _ in range(WORDS - len(known)))
    return np.array(known + [a[: len(a) // 2 + 1] + b[len(b) // 2 :] for a, b in pairs], dtype=object)


def main() -> None:
    random.seed(1)
    words, generator = vocabulary(Path(sys.argv[1]).read_text()), np.random.default_rng(1)
    shares = np.cumsum(np.arange(3, WORDS + 3) ** -1.1)
    with open(sys.argv[3], "wb") as out:
        while out.tell() < float(sys.argv[2]) * 1e6:
            chosen = words[np.searchsorted(shares, generator.random((LINES, WORDS_A_LINE)) * shares[-1])]
            out.write("".join(" ".join(line) + "\n" for line in chosen).encode())


if __name__ == "__main__":
    main()
