"""Holds experts, channel norms, resizing, padding, losses and hooks to PyTorch's values and gradients."""

import itertools
import tempfile
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from support.lua import luajit

# A Lua expression of x, y and z; the same in PyTorch; and the shapes of those.
Case = tuple[str, Callable[..., torch.Tensor], list[tuple[int, ...]]]

RUN = """
local neap = require "neap"
local given, found = neap.load(arg[1], { device = neap.best_device() }), {}
for i, fn in ipairs { %s } do
  local inputs = {}
  for k = 1, 3 do
    inputs[k] = given[i .. "." .. k]
    if inputs[k] then inputs[k].requires_grad = true end
  end
  found[i .. ".0"] = fn(unpack(inputs))
  for k, grad in ipairs(neap.gradients(found[i .. ".0"]:sin():sum(), inputs)) do
    found[i .. "." .. k] = grad
  end
end
neap.save(arg[2], found)
"""


def lua(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {lua(entry)}" for key, entry in value.items()) + "}"
    if isinstance(value, tuple):
        return "{" + ", ".join(map(lua, value)) + "}"
    return repr(value).lower()


def resizing() -> Iterator[Case]:
    modes = {1: ["linear"], 2: ["bilinear", "bicubic"], 3: ["trilinear"]}
    for dims, smooth in modes.items():
        shape = (2, 3, 7, 10, 5)[: dims + 2]
        targets = [{"size": size} for size in (1, 7, (13, 4, 15)[:dims], (21, 30, 2)[:dims])]
        targets += [{"scale_factor": factor} for factor in (2, 0.5, 1.7, (2.3, 1, 0.7)[:dims])]
        targets += [{"scale_factor": 1.7, "recompute_scale_factor": True}]
        manners = [{"mode": mode} for mode in ["nearest", "nearest-exact", "area", *smooth]]
        manners += [{"mode": mode, "align_corners": True} for mode in smooth]
        for target, manner in itertools.product(targets, manners):
            options = target | manner
            yield f"x:interpolate {lua(options)}", lambda x, o=options: F.interpolate(x, **o), [shape]
        for kind, size in itertools.product(["avg", "max"], [1, 5, (3, 12, 4)[:dims]]):
            name = f"adaptive_{kind}_pool{dims}d"
            yield f"x:{name}({lua(size)})", lambda x, n=name, s=size: getattr(F, n)(x, s), [shape]


def others() -> Iterator[Case]:
    for mode, ends in itertools.product(["reflect", "replicate", "circular"], [(2, 6), (-2, 3), (0, -1)]):
        source = f"x:pad(-1, {ends[0]}, {ends[1]}, {lua({'mode': mode})})"
        yield source, lambda x, e=ends, m=mode: F.pad(x, e, m), [(2, 3, 7)]
    for mode in "nearest", "nearest-exact", "bilinear":  # a factor that changes no size
        options = {"scale_factor": 1.05, "mode": mode}
        yield f"x:interpolate {lua(options)}", lambda x, o=options: F.interpolate(x, **o), [(1, 2, 9, 17)]
    affine = [(3, 6, 5, 7), (6,), (6,)]
    yield "x:group_norm(2, y, z)", lambda x, y, z: F.group_norm(x, 2, y, z), affine
    yield "x:instance_norm(y, z)", lambda x, y, z: F.instance_norm(x, weight=y, bias=z), affine
    counts = (5, 0, 131, 1)
    yield (
        f"x:grouped_matmul(y, {lua(counts)})",
        lambda x, y: torch.cat([rows @ matrix for rows, matrix in zip(x.split(counts), y)]),
        [(137, 9), (4, 9, 11)],
    )
    ids = (3, 1, 3, 3, 5)
    yield (
        f"neap.bincount({lua(ids)}, 6, {{ weights = x:detach() }}) + 0 * x:sum()",
        lambda x: torch.bincount(torch.tensor(ids) - 1, x.detach(), 6) + 0 * x.sum(),
        [(5,)],
    )


def losses() -> Iterator[Case]:
    weights, labels = (0.5, 2.0, 0.0, 1.5), (2, -100, 4, 3, 1, 2)
    classes = torch.tensor([label - (label > 0) for label in labels])
    for reduction, smoothing, weight in itertools.product(["mean", "sum", "none"], [0, 0.3], [{}, {"weight": weights}]):
        ours = {"reduction": reduction, "smoothing": smoothing} | weight
        theirs = {"reduction": reduction, "label_smoothing": smoothing} | {k: torch.tensor(v) for k, v in weight.items()}
        yield f"x:cross_entropy({lua(labels)}, {lua(ours)})", lambda x, o=theirs: F.cross_entropy(x, classes, **o), [(6, 4)]
        yield (
            f"x:cross_entropy({{ 2, 1, 4 }}, {lua(ours | {'ignore': 4})})",
            lambda x, o=theirs: F.cross_entropy(x, torch.tensor([1, 0, 3]), ignore_index=3, **o),
            [(3, 4)],
        )
        yield (
            f"x:cross_entropy(y:softmax(), {lua(ours)})",
            lambda x, y, o=theirs: F.cross_entropy(x.movedim(2, 1), y.softmax(2).movedim(2, 1), **o),
            [(2, 3, 4)] * 2,
        )
    chosen = torch.arange(600)[:, None]
    for ours, theirs in ("y, z", lambda y, z: (y, z)), ("y:detach(), z:detach()", lambda y, z: (y.detach(), z.detach())):
        yield (
            f"(function(w, b) return x:linear_log_probs(w, neap.arange(1, 600):to(x.device), {{ bias = b }}) end)({ours})",
            lambda x, y, z, o=theirs: F.linear(x, *o(y, z)).log_softmax(1).gather(1, chosen)[:, 0] + 0 * (y.sum() + z.sum()),
            [(600, 3), (9000, 3), (9000,)],
        )


HOOKED = """(function()
  local layer = neap.nn.Tanh()
  layer:register_forward_pre_hook(function(_, given) return given[1] * y end)
  layer:register_forward_hook(function(_, given, out) return out + given[1] end)
  layer:register_forward_hook(function(_, _, out) return out:square() end, { prepend = true })
  local hidden = layer(x)
  hidden:register_hook(function(g) return g:clamp(-0.5, 0.5) end)
  y:register_hook(function(g) return g:square() end)
  y:register_hook(function(g) return g + 1 end)
  return hidden * y + hidden
end)()"""


def hooked(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    layer = torch.nn.Tanh()
    layer.register_forward_pre_hook(lambda _, given: given[0] * y)
    layer.register_forward_hook(lambda _, given, out: out + given[0])
    layer.register_forward_hook(lambda _, given, out: out.square(), prepend=True)
    hidden = layer(x)
    hidden.register_hook(lambda g: g.clamp(-0.5, 0.5))
    y.register_hook(lambda g: g.square())
    y.register_hook(lambda g: g + 1)
    return hidden * y + hidden


def shrunk(case: Case) -> Case:
    """Near a zero of its cosine, a large sum's last bit would decide the gradients."""
    return f"{case[0]} / 32", lambda *inputs: case[1](*inputs) / 32, case[2]


torch.manual_seed(1)
cases = [*resizing(), *others(), *map(shrunk, losses()), (HOOKED, hooked, [(4, 5), (5,)])]
given = {
    f"{i}.{k}": torch.randn(shape) for i, case in enumerate(cases, 1) for k, shape in enumerate(case[2], 1)
}
with tempfile.TemporaryDirectory() as folder:
    paths = f"{folder}/given.safetensors", f"{folder}/found.safetensors"
    save_file(given, paths[0])
    luajit(*paths, source=RUN % ", ".join(f"function(x, y, z) return {case[0]} end" for case in cases))
    found = {name: tensor.clone() for name, tensor in load_file(paths[1]).items()}

wrong = []
for i, (source, fn, shapes) in enumerate(cases, 1):
    inputs = [given[f"{i}.{k}"].requires_grad_() for k in range(1, len(shapes) + 1)]
    result = fn(*inputs)
    for k, wanted in enumerate([result, *torch.autograd.grad(result.sin().sum(), inputs)]):
        got = found[f"{i}.{k}"]
        if got.shape != wanted.shape or not (got - wanted).abs().max() <= 2e-5 * wanted.abs().max():
            wrong.append(f"{source} of {shapes[0]}: {f'gradient {k}' if k else 'the value'}")
assert not wrong, "\n".join(wrong)
print(f"{len(cases)} cases match PyTorch's values and gradients")
