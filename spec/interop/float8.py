"""Holds autocast("float8") to the same rounding written in PyTorch."""

import tempfile

import torch
from safetensors.torch import load_file, save_file
from support.lua import luajit

STEPS, RATE = 30, 0.5

RUN = f"""
local neap = require "neap"
local given, found = neap.load(arg[1], {{ device = neap.best_device() }}), {{}}
local leaves = {{ given.x, given.up, given.bias, given.down }}
for _, leaf in ipairs(leaves) do
  leaf.requires_grad = true
end
found.y = neap.autocast("float8", neap.linear, given.x, given.up, given.bias)
found.x, found.up, found.bias = unpack(neap.gradients(found.y, leaves, {{ upstream = given.g }}))

local function network() return given.x:linear(given.up, given.bias):relu():linear(given.down) end
local opt, losses = neap.optim.SGD({{ unpack(leaves, 2) }}, {{ lr = {RATE} }}), {{}}
local step = neap.compile(function()
  opt:zero_grad()
  local loss = neap.autocast("float8", network):to("float32"):cross_entropy(given.targets + 1)
  loss:backward()
  opt:step()
  return loss:detach()
end)
for i = 1, tonumber(arg[3]) do
  losses[i] = step():item()
end
found.losses = neap.tensor(losses)
neap.save(arg[2], found)
"""


def rounded(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """By rows, and then as the transposed copy has it."""

    def to_units(values: torch.Tensor, units: torch.Tensor) -> torch.Tensor:
        return (values / units).float().to(torch.float8_e4m3fn).double() * units

    units = (x.abs().amax(1, keepdim=True).double() / 448).log2().ceil().clamp(min=-100).exp2()
    rows = to_units(x.double(), units)
    return rows, to_units(rows, units.max())


class Product(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight, bias):
        (x, x_kept), (weight, weight_kept) = rounded(x), rounded(weight)
        context.operands = x_kept, weight_kept
        return (x @ weight.T + bias.bfloat16()).bfloat16()

    @staticmethod
    def backward(context, g):
        (x, weight), (rows, columns) = context.operands, rounded(g)
        return (rows @ weight).bfloat16(), (columns.T @ x).float(), g.float().sum(0)


def expected(given: dict[str, torch.Tensor], steps: int) -> dict[str, torch.Tensor]:
    x, up, bias, down = (given[name].clone().requires_grad_() for name in ("x", "up", "bias", "down"))
    y = Product.apply(x, up, bias)
    wanted = dict(zip(("y", "x", "up", "bias"), (y, *torch.autograd.grad(y, (x, up, bias), given["g"]))))
    opt, losses = torch.optim.SGD([up, bias, down], lr=RATE), []
    for _ in range(steps):
        opt.zero_grad()
        logits = Product.apply(Product.apply(x, up, bias).relu(), down, torch.zeros(len(down)))
        losses.append(torch.nn.functional.cross_entropy(logits.float(), given["targets"]))
        losses[-1].backward()
        opt.step()
    return wanted | ({"losses": torch.stack(losses)} if steps else {})


def compare(x_size: float, weight_size: float, g_size: float, steps: int = 0) -> None:
    given = {
        "x": torch.randn(277, 256) * x_size,
        "up": torch.randn(400, 256) * weight_size,
        "bias": torch.randn(400) * x_size * weight_size,
        "down": torch.randn(288, 400) * 0.05,
        "g": (torch.randn(277, 400) * torch.randn(277, 1).mul(3).exp() * g_size).bfloat16(),
        "targets": torch.randint(288, (277,)),
    }
    with tempfile.TemporaryDirectory() as folder:
        paths = f"{folder}/given.safetensors", f"{folder}/found.safetensors"
        save_file(given, paths[0])
        luajit(*paths, steps, source=RUN)
        found = load_file(paths[1])
    # float8's own error is 4e-2, and tensor cores add up its products in about 14 bits.
    limits = {"y": 3e-3, "x": 3e-3, "up": 6e-4, "bias": 4e-3, "losses": 5e-3}
    errors = {}
    for name, wanted in expected(given, steps).items():
        errors[name] = ((found[name].double() - wanted.double()).norm() / wanted.double().norm()).item()
        assert errors[name] < limits[name], (name, errors[name])
    print(f"sizes {x_size:g}, {weight_size:g}, {g_size:g}:", ", ".join(f"{k} {e:.1e}" for k, e in errors.items()))


torch.manual_seed(1)
compare(1, 0.1, 1, STEPS)
compare(1e30, 1e-26, 1e-3)
compare(1e-15, 1e-13, 1e-14)
compare(1e16, 1e16, 1e10)
