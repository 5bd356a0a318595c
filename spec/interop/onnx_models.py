"""Holds `neap.onnx` to ONNX's own tests, to ONNX Runtime on published and exported models, and to
PyTorch's gradients. Arguments pick parts by name."""

import os
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
import torch.nn.functional as F
import torchvision
from huggingface_hub import hf_hub_download
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases
from safetensors.numpy import load_file, save_file
from support.lua import luajit
from support.onnx_nodes import random_nodes
from torch import nn

Feed = dict[str, np.ndarray]

DEBIAN = Path("/usr/share/libonnx-testdata/data")
MINILM, PIPER = "Xenova/all-MiniLM-L6-v2", "rhasspy/piper-voices"
RANDOM = np.random.default_rng(0)

JUDGE = """
require "neap"
for verdict, lines in pairs(require("spec.onnx.cases").judge_all(arg[1])) do
  for _, line in ipairs(lines) do print(verdict, line) end
end
"""

RUN = """
local neap = require "neap"
local device = neap.best_device()
local model = neap.onnx.load(arg[1], { device = device })
local ways = { eager = model, compiled = arg[2] == "True" and neap.compile(model) or nil }
for i = 3, #arg do
  for name, way in pairs(ways) do
    local inputs = neap.load(arg[i], { device = device })
    neap.save(("%s.%s.safetensors"):format(arg[i], name), neap.no_grad(way, inputs))
  end
end
"""

GRADIENTS = """
local neap = require "neap"
local model, found = neap.onnx.load(arg[1]), {}
local x = neap.load(arg[2]).x
local function step() model({ x = x }).y:sin():sum():backward() end
for name, way in pairs { eager = step, compiled = neap.compile(step) } do
  model:zero_grad()
  way()
  for _, entry in ipairs(model:named_parameters()) do
    found[name .. entry[1]:sub(#"weights.")] = entry[2].grad
  end
end
neap.save(arg[3], found)
"""

TIME = """
local neap = require "neap"
local clock = require("neap.core").clock
local model, inputs, best = neap.compile(neap.onnx.load(arg[1])), neap.load(arg[2]), math.huge
for _ = 1, arg[3] do
  local start = clock()
  neap.no_grad(model, inputs)
  best = math.min(best, clock() - start)
end
print(best)
"""


def judge(folder: Path, title: str, least: float) -> None:
    lines = defaultdict(list)
    for line in luajit(folder, source=JUDGE).splitlines():
        lines[line.split()[0]].append(line)
    passed, near, random, refused = (len(lines[verdict]) for verdict in ("passed", "near", "random", "refused"))
    print(f"{title}: {passed} pass, {near} differ in the last bits, {random} draw, {refused} are refused", flush=True)
    assert not lines["wrong"], "\n".join(sorted(lines["wrong"]))
    assert passed >= least * (passed + refused)


def write_value(path: Path, value: object, declared: onnx.ValueInfoProto) -> None:
    if declared.type.HasField("optional_type"):
        value = numpy_helper.from_optional(value)
    elif declared.type.HasField("sequence_type"):
        value = numpy_helper.from_list(value)
    elif not isinstance(value, onnx.TensorProto):
        value = numpy_helper.from_array(np.asarray(value))
    path.write_bytes(value.SerializeToString())


def cases(folder: Path) -> None:
    """The package makes its node tests when asked. Debian's has the older sets."""
    for case in collect_testcases(None):
        for number, values in enumerate(case.data_sets):
            data = folder / case.name / f"test_data_set_{number}"
            data.mkdir(parents=True, exist_ok=True)
            for role, given in zip(("input", "output"), values):
                for i, (value, declared) in enumerate(zip(given, getattr(case.model.graph, role))):
                    write_value(data / f"{role}_{i}.pb", value, declared)
        onnx.save(case.model, folder / case.name / "model.onnx")
    judge(folder, f"node tests of onnx {onnx.__version__}", 0.75)
    for name in ("node", "pytorch-converted", "pytorch-operator", "simple"):
        judge(DEBIAN / name, f"Debian's {name} tests", 0.85 if name != "simple" else 0.6)


def settings(folder: Path) -> None:
    """ONNX's tests have few settings for each operator, so ONNX Runtime answers for random ones."""
    onnxruntime.set_default_logger_severity(4)
    for number, (model, feed) in enumerate(random_nodes(RANDOM, int(os.environ.get("ROUNDS", 200)))):
        try:
            outputs = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)
        except Exception:  # a setting that it refuses
            continue
        data = folder / f"{model.graph.node[0].op_type}_{number}" / "test_data_set_0"
        data.mkdir(parents=True)
        onnx.save(model, data.parent / "model.onnx")
        for role, values in (("input", feed.values()), ("output", outputs)):
            for i, value in enumerate(values):
                write_value(data / f"{role}_{i}.pb", value, onnx.ValueInfoProto())
    judge(folder, "random settings", 0.8)


def error_of(got: np.ndarray, wanted: np.ndarray) -> float:
    assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), (got.shape, got.dtype, wanted.shape, wanted.dtype)
    return float(np.abs(got.astype(float) - wanted).max() / max(np.abs(wanted).max(), 1e-30))


def compare(
    folder: Path, title: str, path: object, feeds: list[Feed], limit: float = 1e-4, compiles: bool = True
) -> None:
    session = onnxruntime.InferenceSession(str(path))
    files = [folder / f"{i}.safetensors" for i in range(len(feeds))]
    for feed, file in zip(feeds, files):
        save_file(feed, file)
    luajit(path, compiles, *files, source=RUN)
    worst = 0.0
    for feed, file in zip(feeds, files):
        for declared, wanted in zip(session.get_outputs(), session.run(None, feed)):
            for way in ("eager", "compiled")[: 1 + compiles]:
                error = error_of(load_file(f"{file}.{way}.safetensors")[declared.name], wanted)
                assert error <= limit, (title, way, declared.name, error)
                worst = max(worst, error)
    print(f"{title}: within {worst:.1e} of ONNX Runtime", flush=True)


def normal(*shape: int) -> np.ndarray:
    return RANDOM.standard_normal(shape, dtype=np.float32)


def sentences(batch: int, length: int) -> Feed:
    ids = RANDOM.integers(1000, 30000, (batch, length))
    mask = np.arange(length) < np.linspace(length, 2, batch)[:, None]
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": ids % 2}


def minilm(folder: Path) -> None:
    feeds = [sentences(1, 9), sentences(3, 40), sentences(16, 128), sentences(1, 9)]
    compare(folder, "MiniLM", hf_hub_download(MINILM, "onnx/model.onnx"), feeds)
    # A last bit can move an activation to the next of its 256 levels, and six layers carry that on.
    compare(folder, "MiniLM in int8", hf_hub_download(MINILM, "onnx/model_quantized.onnx"), feeds[:2], 0.05)


def piper(folder: Path) -> None:
    path = hf_hub_download(PIPER, "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    silent = np.array([0, 1, 0], np.float32)  # no noise, so both runtimes draw nothing that counts
    feed = {"input": RANDOM.integers(1, 100, (1, 21)), "input_lengths": np.array([21]), "scales": silent}
    compare(folder, "piper", path, [feed], 1e-3, compiles=False)


def export(folder: Path, model: nn.Module, x: np.ndarray, axes: list[int], dynamo: bool, **options: object) -> Path:
    path = folder / "model.onnx"
    if dynamo:
        options["dynamic_shapes"] = ({axis: torch.export.Dim.DYNAMIC for axis in axes},)
    else:
        options["dynamic_axes"] = {"x": {axis: f"x{axis}" for axis in axes}}
    names = {"input_names": ["x"], "output_names": ["y"]}
    torch.onnx.export(model.eval(), (torch.from_numpy(x),), path, dynamo=dynamo, verbose=False, **names, **options)
    return path


def with_statistics(model: nn.Module) -> nn.Module:
    """Gives batch norms the statistics of a batch, so that no layer's output fades to nothing."""
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        model.train()(torch.randn(4, 3, 64, 64))
    return model.eval()


def resnet(folder: Path) -> None:
    model = torchvision.models.resnet50()
    for name, weight in model.named_parameters():
        if name.endswith("bn3.weight"):  # as after training; at 1, each block magnifies rounding
            nn.init.constant_(weight, 0.2)
    model = with_statistics(model)
    feeds = [{"x": normal(*shape)} for shape in ((2, 3, 64, 64), (1, 3, 224, 224), (3, 3, 97, 70))]
    for dynamo in (False, True):
        path = export(folder, model, feeds[0]["x"], [0, 2, 3], dynamo)
        assert not dynamo or Path(f"{path}.data").stat().st_size > path.stat().st_size
        compare(folder, f"ResNet-50, dynamo={dynamo}", path, feeds)


def gradients(folder: Path) -> None:
    """Without folding, the file's weights are the model's, under their own names."""
    model, x = with_statistics(torchvision.models.resnet18()), normal(2, 3, 64, 64)
    path = export(folder, model, x, [0], dynamo=True, optimize=False)
    save_file({"x": x}, folder / "x.safetensors")
    luajit(path, folder / "x.safetensors", folder / "found.safetensors", source=GRADIENTS)
    found = load_file(folder / "found.safetensors")
    model(torch.from_numpy(x)).sin().sum().backward()
    wanted = {f"{way}.{name}": p.grad.numpy() for name, p in model.named_parameters() for way in ("eager", "compiled")}
    assert found.keys() == wanted.keys(), found.keys() ^ wanted.keys()
    worst = max(error_of(found[name], grad) for name, grad in wanted.items())
    print(f"ResNet-18: {len(wanted) // 2} gradients within {worst:.1e} of PyTorch", flush=True)
    assert worst < 1e-4


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(8, 16, num_layers=2, bidirectional=True, batch_first=True)
        self.gru = nn.GRU(32, 12, batch_first=True)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.gru(self.lstm(x)[0])[0]


class GPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(50, 32), nn.Embedding(64, 32)
        self.norm, self.qkv, self.out = nn.LayerNorm(32), nn.Linear(32, 96), nn.Linear(32, 32)
        self.mlp = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 64), nn.GELU("tanh"), nn.Linear(64, 32))

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        x = self.words(ids) + self.places(torch.arange(ids.shape[1]))
        q, k, v = (y.reshape(*ids.shape, 4, 8).transpose(1, 2) for y in self.qkv(self.norm(x)).split(32, 2))
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return (x + self.mlp(x)) @ self.words.weight.T


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1, padding_mode="reflect"), nn.GroupNorm(2, 8), nn.SiLU())
        self.down = nn.Sequential(nn.MaxPool2d(2, ceil_mode=True), nn.Conv2d(8, 8, 3, padding=2, dilation=2))
        self.up = nn.Sequential(nn.AvgPool2d(3, 2, 1, count_include_pad=False), nn.ConvTranspose2d(8, 8, 4, 2, 1))
        self.last = nn.Sequential(nn.Conv2d(32, 4, 1), nn.PReLU(4), nn.PixelShuffle(2), nn.Upsample(scale_factor=1.5))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        top = self.first(x)
        low = self.up(self.down(top))
        manners = [("bilinear", True), ("bicubic", False), ("nearest", None)]
        ups = [F.interpolate(low, size=x.shape[2:], mode=mode, align_corners=corners) for mode, corners in manners]
        return self.last(torch.cat([top, *ups], 1))


def exports(folder: Path) -> None:
    images = [normal(2, 3, 64, 64), normal(1, 3, 45, 70)]
    ids = [RANDOM.integers(0, 50, shape) for shape in ((2, 7), (3, 20))]
    old, new = {"dynamo": False}, {"dynamo": True}
    for model, inputs, axes, ways in [
        (Recurrent(), [normal(2, 5, 8), normal(3, 9, 8)], [0, 1], [{**old, "opset_version": 11}, new]),
        (GPT(), ids, [0, 1], [{**old, "opset_version": 14}, new, {**new, "opset_version": 23}]),
        (UNet(), images, [0, 2, 3], [{**old, "opset_version": 11}, old, new]),
        (with_statistics(torchvision.models.mobilenet_v3_small()), images, [0, 2, 3], [old, new]),
    ]:
        for options in ways:
            path = export(folder, model, inputs[0], axes, **options)
            compare(folder, f"{type(model).__name__} {options}", path, [{"x": x} for x in inputs])


def speed(folder: Path) -> None:
    """Only when asked for. NEAP_THREADS sets the threads of both."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(os.environ.get("NEAP_THREADS", 0))
    text, image = hf_hub_download(MINILM, "onnx/model.onnx"), normal(1, 3, 224, 224)
    for title, path, feed, runs in [
        ("MiniLM, 1 × 12", text, sentences(1, 12), 200),
        ("MiniLM, 16 × 128", text, sentences(16, 128), 8),
        ("ResNet-50", export(folder, torchvision.models.resnet50(), image, [], dynamo=False), {"x": image}, 30),
    ]:
        session, theirs = onnxruntime.InferenceSession(str(path), options), []
        for _ in range(runs):
            start = time.perf_counter()
            session.run(None, feed)
            theirs.append(time.perf_counter() - start)
        del session
        save_file(feed, folder / "feed.safetensors")
        ours = float(luajit(path, folder / "feed.safetensors", runs, source=TIME))
        print(f"{title}: {ours * 1000:.2f} ms, and ONNX Runtime {min(theirs) * 1000:.2f} ms", flush=True)


def main() -> None:
    warnings.simplefilter("ignore")
    checks: list[Callable[[Path], None]] = [cases, settings, minilm, resnet, gradients, exports, piper]
    named = {part.__name__: part for part in [*checks, speed]}
    for part in [named[name] for name in sys.argv[1:]] or checks:
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as folder:
            part(Path(folder))


if __name__ == "__main__":
    main()
