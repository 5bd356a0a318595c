"""Holds the error of neap's rounding to llama.cpp's, for each type, on real and made-up weights."""

import ctypes
import tempfile

import gguf
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from support import llama
from support.lua import SMOLLM2, luajit

TYPES = "q8_0 q4_0 q4_1 q5_0 q5_1 q4_k q5_k q6_k".split()

ROUND = """
local neap, quantized = require "neap", require "neap.ops.quantized"
local blocks = {}
for name, x in pairs(neap.load(arg[1])) do
  blocks[name] = quantized.round(x, arg[3]).data
end
neap.save(arg[2], blocks)
"""


def matrices() -> dict[str, np.ndarray]:
    random, shape = np.random.default_rng(1), (256, 1024)
    weights = load_file(hf_hub_download(SMOLLM2, "model.safetensors"))
    found = {
        "normal": random.normal(size=shape),
        "uniform": random.uniform(-1, 1, shape),
        "long tails": random.standard_t(3, shape) * 0.02,
        "positive": random.uniform(1, 2, shape),
        "negative": random.uniform(-2, -1, shape),
        "sparse": random.normal(size=shape) * (random.uniform(size=shape) < 0.1),
        "tiny": random.normal(size=shape) * 1e-3,
        "down": weights["model.layers.3.mlp.down_proj.weight"].float().numpy(),
        "values": weights["model.layers.20.self_attn.v_proj.weight"].float().numpy().reshape(-1, 256),
        "tokens": weights["model.embed_tokens.weight"][:1024].float().numpy().reshape(-1, 256),
    }
    return {name: x.astype(np.float32) for name, x in found.items()}


def round_by_ggml(ggml: ctypes.CDLL, x: np.ndarray, kind: gguf.GGMLQuantizationType) -> np.ndarray:
    values, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.zeros((len(x), x.shape[1] // values * size), np.uint8)
    sizes = map(ctypes.c_int64, (0, *x.shape))
    ggml.ggml_quantize_chunk(int(kind), x.ctypes, blocks.ctypes, *sizes, None)
    return blocks


def main() -> None:
    llama.build()
    ggml, given = ctypes.CDLL(str(llama.HOME / "build/bin/libggml-base.so")), matrices()
    print("error as a share of llama.cpp's:", ", ".join(given))
    with tempfile.TemporaryDirectory() as folder:
        np.savez(f"{folder}/floats.npz", **given)
        for type_name in TYPES:
            kind, shares = gguf.GGMLQuantizationType[type_name.upper()], []
            luajit(f"{folder}/floats.npz", f"{folder}/blocks.npz", type_name, source=ROUND)
            ours = np.load(f"{folder}/blocks.npz")
            for name, x in given.items():
                both = ours[name], round_by_ggml(ggml, x, kind)
                errors = [np.linalg.norm(gguf.dequantize(blocks, kind) - x) for blocks in both]
                shares.append(errors[0] / errors[1])
            print(type_name, *(f"{share:.3f}" for share in shares), flush=True)
            assert max(shares) <= 1


main()
