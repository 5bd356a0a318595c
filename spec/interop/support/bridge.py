"""neap's functions as differentiable functions of PyTorch's tensors, through a Lua state in this process.

`neap.linalg.solve(a, b, left=False)` runs `neap.linalg.solve(a, b, { left = false })`. Nothing is renumbered.
"""

import ctypes
import json
import math
import re
from pathlib import Path

import torch
from torch.utils.dlpack import from_dlpack, to_dlpack

ROOT = Path(__file__).resolve().parents[3]
POINTER, NAME, USED = ctypes.c_void_p, b"dltensor", b"used_dltensor"
DTYPES = "complex128 complex64 float64 float32 float16 bfloat16 int64 int32 int16 int8 uint8 bool".split()

python, library = ctypes.pythonapi, ctypes.CDLL("libluajit-5.1.so.2", ctypes.RTLD_GLOBAL)
python.PyCapsule_New.restype = ctypes.py_object
python.PyCapsule_GetPointer.restype = library.luaL_newstate.restype = POINTER
library.lua_tolstring.restype = ctypes.c_char_p
state = POINTER(library.luaL_newstate())
library.luaL_openlibs(state)


class Skip(Exception):
    """The sample has a form of argument that neap does not. The message names it."""


class LuaError(Exception):
    pass


def run(source: str) -> str:
    """Returns what the chunk does, which must be a string or nothing."""
    failed = library.luaL_loadstring(state, source.encode()) or library.lua_pcall(state, 0, 1, 0)
    result = (library.lua_tolstring(state, -1, None) or b"").decode()
    library.lua_settop(state, 0)
    if failed:
        raise LuaError(re.sub(r"^.*?:\d+: ", "", result))
    return result


def start(device: str, compiled: bool) -> None:
    run(f"""
        package.path = "{ROOT}/?.lua;{ROOT}/lua/?.lua;{ROOT}/lua/?/init.lua;" .. package.path
        package.cpath = "{ROOT}/build/?.so;" .. package.cpath
        neap, bridge = require "neap", require "spec.interop.support.bridge"
        bridge.device, bridge.compile = "{device}", {json.dumps(compiled)}
    """)


def give(x: torch.Tensor, requires_grad: bool = False) -> str:
    """A Lua expression for the tensor, to be run once."""
    plain = x.detach().resolve_conj().resolve_neg()
    capsule = ctypes.py_object(to_dlpack(torch.view_as_real(plain) if x.is_complex() else plain))
    address = python.PyCapsule_GetPointer(capsule, NAME)
    python.PyCapsule_SetName(capsule, USED)
    return f"bridge.tensor({address}ULL, {json.dumps(x.is_complex())}, {json.dumps(requires_grad)})"


def take(value: list | str | bool) -> torch.Tensor | complex | bool:
    if not isinstance(value, list):
        return (complex if value.endswith("j") else float)(value) if isinstance(value, str) else value
    x = from_dlpack(python.PyCapsule_New(POINTER(value[0]), NAME, None))
    x = x.clone(memory_format=torch.contiguous_format)
    return torch.complex(x[..., 0], x[..., 1]) if value[1] else x


def call(function: str, inputs: list[str]) -> list:
    return [take(value) for value in json.loads(run(f"return bridge.call({function}, {{ {', '.join(inputs)} }})"))]


class Call(torch.autograd.Function):
    """A Lua function of tensors, whose gradients are neap's."""

    count = 0

    @staticmethod
    def forward(context, function: str, *inputs: torch.Tensor) -> tuple:
        Call.count += 1
        context.function, context.inputs = function, inputs
        context.set_materialize_grads(False)
        return tuple(call(function, [give(x) for x in inputs]))

    @staticmethod
    def backward(context, *upstream: torch.Tensor | None) -> tuple:
        wanted = context.needs_input_grad[1:]
        used = [place for place, g in enumerate(upstream, 1) if g is not None]
        function = f"bridge.gradients({context.function}, {len(wanted)}, {literal(used, [])})"
        inputs = [*map(give, context.inputs, wanted), *(give(upstream[place - 1]) for place in used)]
        gradients = iter(call(function, inputs))
        return None, *(next(gradients) if is_wanted else None for is_wanted in wanted)


def literal(value: object, tensors: list[torch.Tensor]) -> str:
    """The value in Lua. A tensor joins `tensors`, and is named for its place there."""
    match value:
        case None:
            return "nil"
        case float() if not math.isfinite(value):
            return "0/0" if math.isnan(value) else "1/0" if value > 0 else "-1/0"
        case bool() | int() | float() | str():
            return json.dumps(value)
        case complex():
            return f"({literal(value.real, [])} + {literal(value.imag, [])} * 1i)"
        case torch.dtype() if (name := str(value).removeprefix("torch.")) in DTYPES:
            return json.dumps(name)
        case torch.Tensor():
            tensors.append(value)
            return f"t{len(tensors)}"
        case list() | tuple() | range():
            return "{" + ", ".join(literal(each, tensors) for each in value) + "}"
        case dict():
            fields = {key: "bridge.device" if key == "device" else literal(v, tensors) for key, v in value.items()}
            return "{" + ", ".join(f"{key} = {text}" for key, text in fields.items()) + "}"
    raise Skip(str(value) if isinstance(value, torch.dtype) else f"an argument of type {type(value).__name__}")


def evaluate(body: str, tensors: list[torch.Tensor]) -> object:
    names = ", ".join(f"t{place + 1}" for place in range(len(tensors)))
    results = Call.apply(f"function({names}) {body} end", *tensors)
    return results[0] if len(results) == 1 else results


def lua(expression: str, **values: object) -> object:
    """For what is not a plain call: `lua("a + b", a=x, b=2)`."""
    tensors = []
    names = "".join(f"local {name} = {literal(value, tensors)} " for name, value in values.items())
    return evaluate(f"{names}return {expression}", tensors)


class Name:
    """A function of neap's, or a table of them. Keywords are its options, and `device=` is the one under test."""

    def __init__(self, path: str) -> None:
        self._path = path

    def __getattr__(self, name: str) -> "Name":
        if name.startswith("__"):
            raise AttributeError(name)
        return self[name]

    def __getitem__(self, name: str) -> "Name":
        return Name(f"{self._path}.{name}")

    def __call__(self, *arguments: object, **options: object) -> object:
        options = {key: value for key, value in options.items() if value is not None or key == "device"}
        tensors = []
        listed = ", ".join(literal(value, tensors) for value in (*arguments, *([options] if options else [])))
        return evaluate(f"return {self._path}({listed})", tensors)


neap = Name("neap")
