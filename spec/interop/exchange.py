"""Passes tensors by DLPack between PyTorch and a Lua state in the same process."""

import ctypes
import os

import torch
from support.lua import ROOT
from torch.utils.dlpack import from_dlpack, to_dlpack

POINTER, TEXT = ctypes.c_void_p, ctypes.c_char_p
NAME, USED = b"dltensor", b"used_dltensor"
DTYPES = "float64 float32 float16 bfloat16 int64 int32 int8 uint8 bool".split()

python, lua = ctypes.pythonapi, ctypes.CDLL("libluajit-5.1.so.2", ctypes.RTLD_GLOBAL)
python.PyCapsule_New.restype = ctypes.py_object
python.PyCapsule_GetPointer.restype = lua.luaL_newstate.restype = POINTER
lua.lua_tolstring.restype = TEXT
os.chdir(ROOT)
state = POINTER(lua.luaL_newstate())
lua.luaL_openlibs(state)


def run(source: str) -> str:
    """Returns what the chunk does, which must be a string or nothing."""
    failed = lua.luaL_loadstring(state, source.encode()) or lua.lua_pcall(state, 0, 1, 0)
    result = (lua.lua_tolstring(state, -1, None) or b"").decode()
    lua.lua_settop(state, 0)
    assert not failed, result
    return result


def give(x: torch.Tensor) -> None:
    """Makes it the Lua global `x`."""
    capsule = ctypes.py_object(to_dlpack(x))
    address = python.PyCapsule_GetPointer(capsule, NAME)
    python.PyCapsule_SetName(capsule, USED)
    run(f"x = neap.from_dlpack(ffi.cast('void *', {address}ULL))")


def take(expression: str) -> torch.Tensor:
    address = run(f"return tostring(ffi.cast('uintptr_t', ({expression}):to_dlpack()))")
    return from_dlpack(python.PyCapsule_New(POINTER(int(address.removesuffix("ULL"))), NAME, None))


run("neap, ffi = require 'neap', require 'ffi'")
devices = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
for device in devices:
    for dtype in DTYPES:
        whole = torch.randint(0, 3, (4, 6, 5), device=device).to(getattr(torch, dtype))
        for x in (whole, whole.permute(2, 0, 1), whole[1:, ::2, 3], whole[2, 1, 4], whole[:0]):
            if device == "cuda":
                torch.cuda.synchronize()
            give(x)
            assert run("return x.dtype .. ' ' .. x.device") == f"{dtype} {device}"
            torch.testing.assert_close(take("x"), x, rtol=0, atol=0)
            torch.testing.assert_close(take("x:to 'float64' * 2"), x.double() * 2, rtol=0, atol=0)

    run(f"x = neap.zeros({{ 2, 3 }}, {{ device = '{device}' }})")
    shown = take("x:t()")
    shown[2, 0] = 7
    assert shown.sum() == 7 and run("return tostring(x[1][3]:item())") == "7"

mine = torch.zeros(3)
give(mine)
run("x:fill_(5)")
assert mine.tolist() == [5, 5, 5]

lua.lua_close(state)
assert shown.sum() == 7, "a tensor must outlive its Lua state"
print("PyTorch and neap exchange tensors on", " and ".join(devices))
