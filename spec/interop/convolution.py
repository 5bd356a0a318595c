"""Convolutions, their transposes, pools and batch norm against PyTorch: values and gradients, in float64."""

import random
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from support.lua import luajit

Case = tuple[str, list[torch.Tensor], torch.Tensor]  # a call in Lua, its inputs, and PyTorch's result

RUN = """
local neap = require "neap"
local given, found, device = neap.load(arg[1]), {}, neap.best_device()
local function batch_norm(name, x, weight, bias)
  local norm = neap.nn[name](#weight, { dtype = "float64", device = device })
  norm.weight, norm.bias = weight, bias
  return norm(x)
end
for case, call in ipairs { %s } do
  local inputs = {}
  while given[case .. " " .. #inputs + 1] do
    inputs[#inputs + 1] = given[case .. " " .. #inputs + 1]:to(device)
    inputs[#inputs].requires_grad = true
  end
  local y = call(unpack(inputs))
  for i, result in ipairs { y, unpack(neap.gradients(y:sin():sum(), inputs)) } do
    found[case .. " " .. i] = result:detach():to "cpu"
  end
end
neap.save(arg[2], found)
"""


def leaf(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def draw(count: int, low: int, high: int) -> list[int]:
    return [random.randint(low, high) for _ in range(count)]


def in_lua(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {in_lua(each)}" for key, each in value.items()) + "}"
    return str(value).replace("[", "{").replace("]", "}")


def convolution(sides: int, is_transposed: bool) -> Case:
    groups, inputs, outputs = random.choice([1, 1, 2, 8]), random.choice([1, 1, 3, 8]), random.choice([1, 1, 5])
    options = {"stride": draw(sides, 1, 3), "padding": draw(sides, 0, 2), "dilation": draw(sides, 1, 2), "groups": groups}
    shape = [groups * inputs, outputs] if is_transposed else [groups * outputs, inputs]
    if is_transposed:
        options["output_padding"] = [random.randrange(max(pair)) for pair in zip(options["stride"], options["dilation"])]
    x = leaf(random.randint(1, 3), groups * inputs, *draw(sides, 7, 9))
    tensors = [x, leaf(*shape, *draw(sides, 1, 4)), leaf(groups * outputs)]
    name = f"conv{'_transpose' if is_transposed else ''}{sides}d"
    return f"neap.{name}(x, weight, bias, {in_lua(options)})", tensors, getattr(F, name)(*tensors, **options)


def pool(sides: int, kind: str) -> Case:
    size, name, x = draw(sides, 1, 4), f"{kind}_pool{sides}d", leaf(2, random.randint(1, 9), *draw(sides, 4, 9))
    options = {"stride": draw(sides, 1, 3), "padding": [random.randint(0, side // 2) for side in size]}
    return f"x:{name}({in_lua(size)}, {in_lua(options)})", [x], getattr(F, name)(x, size, **options)


def batch_norm(sides: int) -> Case:
    x, weight, bias = leaf(3, 5, *draw(sides, 2, 7)), leaf(5), leaf(5)
    y = F.batch_norm(x + 100, None, None, weight, bias, training=True)
    return f'batch_norm("BatchNorm{sides}d", x + 100, weight, bias)', [x, weight, bias], y


random.seed(1)
torch.manual_seed(1)
cases = []
for sides in (1, 2, 3):
    cases += [convolution(sides, i % 2 == 1) for i in range(60)]
    cases += [pool(sides, kind) for kind in ("max", "avg") * 8] + [batch_norm(sides)]
with tempfile.TemporaryDirectory() as folder:
    given, found = Path(folder, "given.safetensors"), Path(folder, "found.safetensors")
    save_file({f"{n} {i}": x.detach() for n, case in enumerate(cases, 1) for i, x in enumerate(case[1], 1)}, given)
    luajit(given, found, source=RUN % ",\n".join(f"function(x, weight, bias) return {case[0]} end" for case in cases))
    results = load_file(found)
for n, (call, inputs, y) in enumerate(cases, 1):
    for i, wanted in enumerate([y, *torch.autograd.grad(y.sin().sum(), inputs)], 1):
        torch.testing.assert_close(results[f"{n} {i}"], wanted, rtol=1e-9, atol=1e-9, msg=lambda text: f"{call}: {text}")
print(f"{len(cases)} convolutions, pools and batch norms match PyTorch's")
