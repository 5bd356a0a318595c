"""Checks that NumPy and safetensors read what neap writes, and that neap reads what they write.

neap loads each file, and reports its values as text, so that a mistake made both ways would show.
It then saves the tensors again for Python to compare.
"""

import json
import subprocess
import tempfile
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

ROOT = Path(__file__).resolve().parents[2]

COPY = """
local neap, json = require "neap", require "neap.io.json"
local source, target = arg[1], arg[2]
local value, metadata = neap.load(source)
local options = { metadata = metadata, compress = target:find "packed" and true }
options.shard_bytes = target:find "json$" and 200
neap.save(target, value, options)
local report = {}
for name, x in pairs(neap.is_tensor(value) and { x = value } or value) do
  report[name] = json.list(x:to("float64"):reshape(x:numel()):totable())
end
print(json.encode(report))
"""

NUMPY_CODES = "f8 f4 f2 i8 i4 i2 i1 u8 u4 u2 u1 b1".split()
WIDENED = {"uint16": "int32", "uint32": "int64", "uint64": "int64"}
TORCH_DTYPES = (
    "float64 float32 float16 bfloat16 float8_e4m3fn float8_e5m2 "
    "int64 int32 int16 int8 uint64 uint32 uint16 uint8 bool"
).split()
SHAPES = [(), (0,), (5,), (2, 0, 3), (2, 3, 4)]

random = np.random.default_rng(1)


def copy(source: Path, target: Path, values: dict[str, list[float]]) -> None:
    """Has neap load one file and save the other. It must see these values."""
    command = ["luajit", "-", str(source), str(target)]
    output = subprocess.run(command, input=COPY, cwd=ROOT, text=True, check=True, stdout=subprocess.PIPE)
    assert json.loads(output.stdout) == values, f"neap misread {source.name}"


def draw(dtype: str, shape: tuple[int, ...]) -> np.ndarray:
    kind = np.dtype(dtype)
    if kind.kind in "iu":
        limits = np.iinfo(kind)
        return random.integers(limits.min, min(limits.max, 2**63 - 1), shape).astype(kind)
    values = random.normal(size=shape)
    return np.asarray(values > 0 if kind.kind == "b" else values, kind)


def values_of(arrays: dict[str, np.ndarray]) -> dict[str, list[float]]:
    return {name: array.astype("f8").ravel().tolist() for name, array in arrays.items()}


def expect_array(got: np.ndarray, wanted: np.ndarray) -> None:
    dtype = WIDENED.get(wanted.dtype.name, wanted.dtype.name)
    np.testing.assert_array_equal(got, wanted.astype(dtype), strict=True)


def check_npy(folder: Path) -> None:
    source, target = folder / "numpy.npy", folder / "neap.npy"
    for version in (1, 2, 3):
        for array in [draw("<f4", shape) for shape in SHAPES] + [draw(">i2", (2, 3, 4)).T]:
            with source.open("wb") as file:
                np.lib.format.write_array(file, array, version=(version, 0))
            copy(source, target, values_of({"x": array}))
            expect_array(np.load(target), array)


def check_npz(folder: Path) -> None:
    arrays = {
        f"é/{order}{code} {shape} {layout}": np.array(draw(order + code, shape), order=layout)
        for code in NUMPY_CODES
        for order in "<>"
        for shape in SHAPES
        for layout in "CF"
    }
    many = {str(i): np.array(i) for i in range(70000)}  # more than plain ZIP can count
    for name, contents, save in (
        ("plain", arrays, np.savez),
        ("packed", arrays, np.savez_compressed),
        ("empty", {}, np.savez),
        ("many", many, np.savez),
    ):
        source, target = folder / "numpy.npz", folder / f"{name}.npz"
        save(source, **contents)
        copy(source, target, values_of(contents))
        with zipfile.ZipFile(target) as archive:
            assert archive.testzip() is None
        with np.load(target) as loaded:
            assert sorted(loaded.files) == sorted(contents)
            for key in list(contents)[: len(arrays)]:
                expect_array(loaded[key], contents[key])


def expect_tensors(got: dict[str, torch.Tensor], wanted: dict[str, torch.Tensor]) -> None:
    assert got.keys() == wanted.keys()
    for name, x in wanted.items():
        dtype = str(x.dtype).removeprefix("torch.")
        assert got[name].dtype == getattr(torch, WIDENED.get(dtype, dtype)), name
        assert torch.equal(got[name].double(), x.double()), name


def check_safetensors(folder: Path) -> None:
    tensors = {
        f"é.{dtype} {shape}": (torch.rand(shape) * 100).to(getattr(torch, dtype))
        for dtype in TORCH_DTYPES
        for shape in SHAPES
    }
    values = {name: x.double().flatten().tolist() for name, x in tensors.items()}
    metadata = {"format": "pt", "note": 'é "\n'}
    source, target = folder / "torch.safetensors", folder / "neap.safetensors"
    save_file(tensors, source, metadata)
    copy(source, target, values)
    expect_tensors(load_file(target), tensors)
    with safe_open(target, "pt") as file:
        assert file.metadata() == metadata

    index = folder / "neap.safetensors.index.json"
    copy(source, index, values)
    shard_of: dict[str, str] = json.loads(index.read_text())["weight_map"]
    expect_tensors({name: load_file(folder / shard)[name] for name, shard in shard_of.items()}, tensors)
    assert len(set(shard_of.values())) > 1


def check_checkpoint(_folder: Path) -> None:
    with safe_open(ROOT / "spec/fixtures/checkpoint_1.safetensors", "pt") as file:
        contents: dict[str, Any] = json.loads(file.metadata()["neap.contents"])
        name = contents["model"]["state"]["table"]["head.weight"]["tensor"]
        assert contents["step"] == 4 and file.get_tensor(name).shape == (5, 3)


def main() -> None:
    torch.manual_seed(1)
    for check in (check_npy, check_npz, check_safetensors, check_checkpoint):
        with tempfile.TemporaryDirectory() as folder:
            check(Path(folder))
        print(f"files: {check.__name__.removeprefix('check_')} agrees with Python")


if __name__ == "__main__":
    main()
