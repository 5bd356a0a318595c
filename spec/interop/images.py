"""Holds pictures to Pillow's pixels, transforms to torchvision's, and preprocessors to Transformers'.

With the argument `speed`, it measures a folder's batches beside ImageFolder and a DataLoader. With
`fixture`, it writes the few cases that the specs use.
"""

import io
import itertools
import json
import os
import struct
import sys
import tempfile
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import torchvision
import torchvision.transforms.v2.functional as F
from PIL import Image, ImageOps
from safetensors.torch import load_file, save_file
from support.lua import ROOT, luajit
from torchvision.transforms import InterpolationMode, v2

# A Lua expression, in which x is the tensor; that tensor; what it must give; and within what.
Case = tuple[str, torch.Tensor | None, torch.Tensor, float]

RUN = """
local neap = require "neap"
local given, found = neap.load(arg[1]), {}
local function traced(fn, x, ...)
  local rest = { ... }
  return neap.compile(function(y) return fn(y, unpack(rest)) end)(x)
end
for line in io.lines(arg[2]) do
  local key, source = line:match "(%d+) (.*)"
  found[key] = assert(load("local image, traced, x = ... return " .. source))(neap.image, traced, given[key])
end
neap.save(arg[3], found)
"""
ADAM7 = [(0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2), (1, 0, 2, 1)]
MODES = {"gray": "L", "gray_alpha": "LA", "rgb": "RGB", "rgba": "RGBA"}
FILTERS = {"nearest": InterpolationMode.NEAREST_EXACT} | {
    name: InterpolationMode(name) for name in ("bilinear", "bicubic", "lanczos")
}
random = np.random.default_rng(1)


def photo(height: int, width: int, grain: int = 40) -> Image.Image:
    coarse = Image.fromarray(random.integers(0, 256, (height // 9 + 1, width // 9 + 1, 3), dtype=np.uint8))
    smooth = np.array(coarse.resize((width, height), Image.Resampling.BICUBIC))
    return Image.fromarray((smooth + random.integers(-grain, grain + 1, smooth.shape)).clip(0, 255).astype(np.uint8))


def saved(picture: Image.Image, kind: str, **options: object) -> bytes:
    stream = io.BytesIO()
    picture.save(stream, kind, **options)
    return stream.getvalue()


def chunk(name: bytes, body: bytes) -> bytes:
    return struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))


def png(samples: np.ndarray, kind: int, bits: int, interlaced: bool, extra: bytes) -> bytes:
    """Pillow writes only some of the kinds that it reads."""
    data = b""
    for top, left, down, across in ADAM7 if interlaced else [(0, 0, 1, 1)]:
        for row in samples[top::down, left::across]:
            data += b"\0" + np.packbits(row.reshape(-1, 1) >> np.arange(bits)[::-1] & 1).tobytes()
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", samples.shape[1], len(samples), bits, kind, 0, 0, interlaced))
    return b"\x89PNG\r\n\x1a\n" + header + extra + chunk(b"IDAT", zlib.compress(data)) + chunk(b"IEND", b"")


def pngs() -> Iterator[tuple[str, bytes, Image.Image | None]]:
    kinds = {0: (1, [1, 2, 4, 8, 16]), 2: (3, [8, 16]), 3: (1, [1, 2, 4, 8]), 4: (2, [8, 16]), 6: (4, [8, 16])}
    for kind, (channels, depths) in kinds.items():
        for bits, interlaced, keyed in itertools.product(depths, [False, True], [False, True][: 1 + (kind < 4)]):
            samples = random.integers(0, 2**bits, (13, 19, channels))
            extra = chunk(b"gAMA", struct.pack(">I", 70000))
            extra += chunk(b"PLTE", random.bytes(3 * 2**bits)) if kind == 3 else b""
            if keyed:
                extra += chunk(b"tRNS", random.bytes(2**bits - 1) if kind == 3 else samples[0, 0].astype(">u2").tobytes())
            # Pillow clips grey of 16 bits at 255, and compares a key with samples that it has rescaled.
            wanted = None
            if kind in (0, 2) and (bits == 16 or keyed):
                planes = samples >> 8 if bits == 16 else samples * 255 // (2**bits - 1)
                planes = np.dstack([planes, 255 * (samples != samples[0, 0]).any(2)]) if keyed else planes
                wanted = Image.fromarray(planes.squeeze().astype(np.uint8))
            yield f"{kind}-{bits}-{interlaced}-{keyed}", png(samples, kind, bits, interlaced, extra), wanted


def others() -> Iterator[tuple[str, bytes, None]]:
    for size, progressive in itertools.product([(1, 1), (2, 3), (37, 53), (120, 64)], [False, True]):
        for mode, sampling in [("L", -1), ("CMYK", -1), ("RGB", 0), ("RGB", 1), ("RGB", 2)]:
            picture = photo(*size).convert(mode)
            if mode == "CMYK":
                picture = Image.merge(mode, [*picture.split()[:3], photo(*size).convert("L")])
            data = saved(picture, "JPEG", subsampling=sampling, progressive=progressive)
            yield f"{mode}-{size[0]}-{sampling}-{progressive}", data, None
    plain, lossless = saved(photo(40, 56), "JPEG"), saved(photo(9, 14), "PNG")
    yield "untransformed", saved(photo(40, 56), "JPEG", keep_rgb=True), None
    yield "restarts", saved(photo(40, 56), "JPEG", restart_marker_blocks=2), None
    yield "extraneous", plain.replace(b"\xff\xdb", b"\0\1\xff\xdb", 1) + b"more", None
    yield "two", saved(photo(40, 56), "MPO", save_all=True, append_images=[photo(8, 8)]), None
    yield "animated", saved(photo(9, 14), "PNG", save_all=True, append_images=[photo(9, 14)]), None
    for orientation, (mark, order) in itertools.product(range(10), [(b"II", "<"), (b"MM", ">")]):
        tiff = mark + struct.pack(order + "HIH" + "HHIHH" * 2 + "I", 42, 8, 2, 256, 3, 1, 9, 0, 274, 3, 1, orientation, 0, 0)
        name = f"{orientation}-{mark.decode()}"
        yield f"jpeg-{name}", saved(photo(21, 34), "JPEG", exif=b"Exif\0\0" + tiff), None
        for at in 33, len(lossless) - 12:
            yield f"png-{at}-{name}", lossless[:at] + chunk(b"eXIf", tiff) + lossless[at:], None


def decoding(folder: Path) -> Iterator[Case]:
    for name, data, wanted in [*pngs(), *others()]:
        (folder / name).write_bytes(data)
        picture = wanted or ImageOps.exif_transpose(Image.open(folder / name))
        own = ("L" if picture.mode in ("1", "L", "LA") or name.startswith("4-") else "RGB") + "A" * picture.has_transparency_data
        picture = picture.convert(own)
        yield f"image.load '{folder / name}'", None, F.pil_to_tensor(picture), 0
        for ours, theirs in MODES.items():
            yield f"image.load('{folder / name}', {{ mode = '{ours}' }})", None, F.pil_to_tensor(picture.convert(theirs)), 0


def encoding(folder: Path) -> Iterator[Case]:
    for mode, quality in itertools.product(["L", "RGB"], [5, 75, 100]):
        picture, path = photo(45, 61).convert(mode), folder / f"saved-{mode}-{quality}.jpg"
        wanted = F.pil_to_tensor(Image.open(io.BytesIO(saved(picture, "JPEG", quality=quality))))
        yield f"image.save('{path}', x, {{ quality = {quality} }}) or image.load '{path}'", F.pil_to_tensor(picture), wanted, 0


def resizing() -> Iterator[Case]:
    for i in range(60):
        high, wide, height, width = (int(2 ** random.uniform(0, 9.5)) for _ in range(4))
        height, width = high if i % 7 == 0 else height, wide if i % 11 == 0 else width
        x = torch.from_numpy(random.integers(0, 256, (i % 4 + 1, high, wide), dtype=np.uint8))
        for name, manner in FILTERS.items():
            rest = f"x, {{ {height}, {width} }}, {{ interpolation = '{name}' }})"
            yield f"image.resize({rest}", x, F.resize(x, [height, width], manner), 0
            if i % 6 == 0:
                yield f"traced(image.resize, {rest}", x, F.resize(x, [height, width], manner), 0
                yield f"image.resize({rest}", x.double(), F.resize(x.double(), [height, width], manner), 1e-9


def transforms() -> Iterator[Case]:
    for size in (31, 45), (48, 34):
        x = F.pil_to_tensor(photo(*size))
        y = x.double() / 255
        yield "image.resize(x, 20)", x, F.resize(x, [20]), 0
        for side in 1, 20, 21, 22, 23, 40, 41, 60:
            yield f"image.center_crop(x, {side})", x, F.center_crop(x, [side]), 0
        for ours, theirs in ("constant", "constant"), ("reflect", "reflect"), ("replicate", "edge"):
            yield f"image.pad(x, {{ 1, 2, 3, 4 }}, {{ mode = '{ours}' }})", x, F.pad(x, [1, 2, 3, 4], padding_mode=theirs), 0
        yield "image.normalize(x, { 0.4, 0.5, 0.6 }, 0.2)", x, F.normalize(x / 255, [0.4, 0.5, 0.6], [0.2]), 1e-6
        for degrees, name in itertools.product([-131, 17, 180], ["nearest", "bilinear"]):
            yield f"image.rotate(x, {degrees}, {{ interpolation = '{name}' }})", y, F.rotate(y, degrees, InterpolationMode(name)), 1e-9
        for name, amount in [*itertools.product(["brightness", "contrast", "saturation"], [0.3, 1.8]), ("hue", -0.4), ("hue", 0.1)]:
            adjust = getattr(F, f"adjust_{name}")
            yield f"image.adjust_color(x, {{ {name} = {amount} }})", y, adjust(y, amount), 1e-5
            yield f"image.adjust_color(x, {{ {name} = {amount} }})", x, adjust(x, amount), 2  # it rounds down, twice


def configs(folder: Path) -> Iterator[str]:
    yield from ("microsoft/resnet-50", "google/vit-base-patch16-224", "facebook/dinov2-small")
    kinds = ["ViT", "DeiT", "ConvNext", "Bit", "CLIP"]
    made = [{"image_processor_type": f"{kind}ImageProcessor"} for kind in kinds]
    made += [{"feature_extractor_type": f"{kind}FeatureExtractor", "size": 41, "crop_size": 32} for kind in kinds]
    changes = [
        {"size": {"shortest_edge": 30}, "do_center_crop": True, "crop_size": {"height": 37, "width": 24}, "resample": 0},
        {"do_resize": False, "do_center_crop": True, "crop_size": [50, 33], "do_normalize": False, "image_mean": None},
        {"size": {"shortest_edge": 45}, "crop_pct": 0.9, "do_rescale": False, "image_std": 2, "image_mean": 3, "resample": 1},
        {"size": 48, "default_to_square": False, "rescale_factor": 0.01, "do_center_crop": None},
        {"do_resize": None, "do_rescale": None, "do_convert_rgb": True},
    ]
    made += [{"image_processor_type": f"{kind}ImageProcessorFast"} | change for kind in kinds for change in changes]
    for i, config in enumerate(made):
        (folder / f"config-{i}").mkdir()
        (folder / f"config-{i}/preprocessor_config.json").write_text(json.dumps(config))
        yield str(folder / f"config-{i}")


def preprocessing(folder: Path) -> Iterator[Case]:
    from transformers import AutoImageProcessor

    paths = []
    for i, size in enumerate([(480, 640), (333, 500), (224, 224), (257, 256), (1201, 803), (17, 90), (2, 5), (385, 384)]):
        picture, exif = photo(*size).convert(["RGB", "RGB", "L", "P", "RGB", "RGBA", "RGB", "LA"][i]), Image.Exif()
        exif[274] = i + 1
        paths.append(str(folder / f"photo-{i}.{'png' if i % 2 else 'jpg'}"))
        picture.save(paths[-1], exif=exif)
    clear = torch.from_numpy(random.integers(0, 256, (4, 300, 270), dtype=np.uint8))
    for source in configs(folder):
        theirs, ours = AutoImageProcessor.from_pretrained(source), f"image.preprocessor '{source}'"
        for path in paths:
            yield f"{ours} '{path}'", None, theirs(path, return_tensors="pt").pixel_values, 0 if theirs.do_normalize else 1e-6
        if theirs.do_convert_rgb and theirs.do_normalize:
            yield f"{ours} {{ x, x:narrow(1, 1, 1) }}", clear, theirs([clear, clear[:1]], return_tensors="pt").pixel_values, 0


def fill(folder: Path, count: int, grain: int) -> None:
    """Pictures of about the size of ImageNet's."""
    for i in range(count):
        path = folder / f"class {i % 3}" / ("more" if i % 5 == 0 else "") / f"{i}.JPEG"
        path.parent.mkdir(parents=True, exist_ok=True)
        photo(*random.permutation([500, random.integers(330, 420)]), grain).save(path, quality=90)


def batching(folder: Path) -> Iterator[Case]:
    fill(folder / "set", 20, 40)
    steps = v2.Compose([v2.PILToTensor(), v2.Resize(64), v2.CenterCrop((56, 49))])
    pictures, labels = zip(*torchvision.datasets.ImageFolder(folder / "set", steps))
    batch = f"image.folder '{folder}/set':batches(20, {{ 56, 49 }}, {{ resize = 64, shuffle = false }})()"
    yield f"({batch})", None, torch.stack(pictures), 0
    yield f"select(2, {batch})", None, torch.tensor(labels) + 1, 0


def compare(name: str, cases: list[Case], folder: Path) -> list[str]:
    save_file({str(i): case[1].clone().contiguous() for i, case in enumerate(cases) if case[1] is not None}, folder / "given.safetensors")
    (folder / "cases").write_text("".join(f"{i} {case[0]}\n" for i, case in enumerate(cases)))
    luajit(folder / "given.safetensors", folder / "cases", folder / "found.safetensors", source=RUN)
    found, wrong = load_file(folder / "found.safetensors"), []
    for i, (source, _, wanted, limit) in enumerate(cases):
        got = found[str(i)]
        if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
            wrong.append(f"{source}: {got.dtype} {got.shape}, not {wanted.dtype} {wanted.shape}")
        elif not (distance := (got.double() - wanted.double()).abs().max()) <= limit:
            wrong.append(f"{source}: off by {distance}")
    print(f"{name}: {len(cases) - len(wrong)} of {len(cases)} cases match")
    return wrong


TIMED = """
local neap = require "neap"
local set, options = neap.image.folder(arg[1]), load("return " .. arg[2])()
options.threads = tonumber(arg[3])
local clock = require("neap.core").clock
local started, used = clock(), os.clock()
for _ in set:batches(64, 224, options) do end
print(clock() - started, os.clock() - used)
"""


def clocks() -> np.ndarray:
    return np.array([time.perf_counter(), sum(os.times()[:4])])


def speed(folder: Path) -> None:
    """Both sides give uint8 batches. torchvision decodes with Pillow, and then by itself."""
    fill(folder, 512, 12)
    torch.set_num_threads(1)
    recipes = {
        "{ resize = 256 }": [v2.Resize(256), v2.CenterCrop(224)],
        "{ crop = 'random', flip = true }": [v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()],
    }
    for (options, steps), workers in itertools.product(recipes.items(), [0, 2]):
        sets = {
            "Pillow": torchvision.datasets.ImageFolder(folder, v2.Compose([*steps, v2.PILToTensor()])),
            "decode_image": torchvision.datasets.ImageFolder(folder, v2.Compose(steps), loader=torchvision.io.decode_image),
        }
        seconds: dict[str, list] = {name: [] for name in ["neap", *sets]}
        for _ in range(3):
            seconds["neap"].append([*map(float, luajit(folder, options, workers, source=TIMED).split())])
            for name, pictures in sets.items():
                started = clocks()
                count = sum(len(y) for _, y in torch.utils.data.DataLoader(pictures, 64, True, num_workers=workers))
                seconds[name].append(clocks() - started)
        for name, runs in seconds.items():
            rate, of_core = count / np.min(runs, 0)
            print(f"{options}, {workers} workers, {name}: {rate:.0f} pictures a second, {of_core:.0f} a CPU second")


def fixture(folder: Path) -> None:
    names = "0-2-True-False 0-16-False-True 2-16-True-False 3-4-False-True 4-8-False-False 6-8-False-False L-2--1-False"
    names += " CMYK-37--1-False RGB-37-2-True extraneous png-33-6-II"
    tensors = {}
    for source, _, wanted, _ in decoding(folder):
        name = Path(source.split("'")[1]).name
        if name in names.split() and "mode" not in source:
            tensors[f"file {name}"] = torch.tensor(list((folder / name).read_bytes()), dtype=torch.uint8)
            tensors[f"pixels {name}"] = wanted.contiguous()
    x = tensors["pixels RGB-37-2-True"]
    tensors |= {f"resized {name}": F.resize(x, [7, 60], manner).contiguous() for name, manner in FILTERS.items()}
    save_file(tensors, ROOT / "spec/fixtures/pictures.safetensors")


with tempfile.TemporaryDirectory() as temporary:
    top = Path(temporary)
    if sys.argv[1:] == ["speed"]:
        speed(top)
    elif sys.argv[1:] == ["fixture"]:
        fixture(top)
    else:
        parts = [decoding(top), encoding(top), resizing(), transforms(), preprocessing(top), batching(top)]
        faults = [fault for part in parts for fault in compare(part.__name__, list(part), top)]
        assert not faults, "\n".join(faults)
