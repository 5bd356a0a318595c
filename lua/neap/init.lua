-- neap: a tensor engine scripted in Lua.
if not rawget(_G, "jit") then
  error("neap needs LuaJIT: run this with neap or luajit, and busted with --lua=luajit", 0)
end

local core = require "neap.core"

core.set_root((debug.getinfo(1, "S").source:gsub("init%.lua$", "")))

---@class neap: neap.ops, neap.transforms, neap.compiling, neap.signal, neap.exchange, neap.io, neap.sparse.create
local neap = {
  version = "0.1.0",
  scope = require "neap.base.scope",
}

for _, part in ipairs {
  (require "neap.ops"),
  (require "neap.transforms"),
  (require "neap.compile"),
  (require "neap.fft.signal"),
  (require "neap.io"),
  (require "neap.io.exchange"),
} do
  for name, value in pairs(part) do
    neap[name] = value
  end
end

local methods = require "neap.ops.tensor"
methods.to_bytes, methods.data_ptr, methods.to_dlpack = neap.to_bytes, neap.data_ptr, neap.to_dlpack

local later = require "neap.base.later"
later(neap, "neap.sparse.create", "sparse_coo_tensor sparse_csr_tensor sparse_csc_tensor")
for _, owner in ipairs { neap, methods } do
  later(owner, "neap.sparse.create", "to_sparse to_sparse_csr to_sparse_csc")
end

neap.cuda = require "neap.cuda"
---@type fun(fn: function, ...: any): ProfileRow[]
function neap.profile(...) return require "neap.profile"(...) end
neap.nn = require "neap.nn"
neap.optim = require "neap.optim"
neap.distributed = require "neap.distributed"

-- Each of these gives its names, and loads its working parts on first use.
neap.fft = require "neap.fft"
neap.special = require "neap.special"
neap.distributions = require "neap.distributions"
neap.linalg = require "neap.linalg"
neap.sparse = require "neap.sparse"
neap.tokenizer = require "neap.tokenizer"
neap.data = require "neap.data"
neap.image = require "neap.image"
neap.audio = require "neap.audio"
neap.models = require "neap.models"
neap.onnx = require "neap.onnx"
neap.train = require "neap.train"
neap.plot = require "neap.tools.plot"
neap.progress = require "neap.tools.progress"

---@type fun(model: Module, type: string, options: { skip: string[]? }?): Module
function neap.quantize(...) return require("neap.models.quantize").quantize(...) end
---@type fun(model: Module): Module
function neap.dequantize(...) return require("neap.models.quantize").dequantize(...) end

---@type fun(model: Module, tokenizer: BPE, options: table<string, any>?): neap.Server
function neap.serve(...) return require "neap.serve"(...) end

---@type neap.lora
neap.lora = later({}, "neap.models.lora", "attach without merge save load")

return neap
