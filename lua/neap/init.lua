-- neap: a tensor engine scripted in Lua.
if not rawget(_G, "jit") then
  error("neap needs LuaJIT: run this with neap or luajit, and busted with --lua=luajit", 0)
end

local core = require "neap.core"

core.set_root((debug.getinfo(1, "S").source:gsub("init%.lua$", "")))

local methods = require "neap.tensor"

---@class neap: neap.create, neap.move, neap.shape, neap.elementwise, neap.reduce, neap.matmul, neap.network, neap.loss, neap.attention, neap.scan, neap.select, neap.sort, neap.sample, neap.rearrange, neap.einsum, neap.convolution, neap.formulas, neap.autograd, neap.devices, neap.compiling, neap.exchange, neap.io
local neap = {
  version = "0.1.0",
  is_tensor = require("neap.base.check").is_tensor,
  gradcheck = require "neap.gradcheck",
}

-- Every op is a function and a method.
for family in
  ([[
  move shape in_place elementwise derivatives reduce matmul network loss attention
  scan select sort sample rearrange einsum convolution formulas
]]):gmatch "%S+"
do
  for name, op in pairs(require("neap.ops." .. family)) do
    neap[name], methods[name] = op, op
  end
end
for _, part in ipairs { "ops.create", "autograd", "devices", "io", "exchange", "compile" } do
  for name, value in pairs(require("neap." .. part)) do
    neap[name] = value
    if name:find "_like$" then methods[name] = value end
  end
end
for name in ("backward free to_bytes data_ptr to_dlpack"):gmatch "%S+" do
  methods[name] = neap[name] --[[@as function]]
end

package.loaded.neap = neap -- what follows is written on the public ops

neap.scope = require "neap.scope"
neap.profile = require "neap.profile"
neap.nn = require "neap.nn"
neap.optim = require "neap.optim"
neap.models = require "neap.models"
neap.data = require "neap.data"
neap.distributed = require "neap.distributed"
neap.tokenizer = require "neap.tokenizer"
neap.plot = require "neap.plot"
neap.progress = require "neap.progress"

return neap
