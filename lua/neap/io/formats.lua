-- Picks the format for `load`, by what a file holds, and for `save`, by its name.
local check = require "neap.base.check"
local core = require "neap.core"
local dtype = require "neap.base.dtype"
local file = require "neap.io.file"
local npy = require "neap.io.npy"
local npz = require "neap.io.npz"
local safetensors = require "neap.io.safetensors"
local shards = require "neap.io.shards"
local zip = require "neap.io.zip"

local formats = {}

local INDEX = ".safetensors.index.json"

---What the caller of `load` asks of a format.
---@class neap.Loading
---@field wants fun(name: string): boolean?
---@field names string[]? that it wants, unless it wants all
---@field may_map boolean? nil leaves it to the format
---@field expands boolean? whether quantised tensors must become floats
---@field verifies boolean? any checksum, for which it must want every tensor
---@field place fun(read: function, ...): Tensor gives `read(...)` on the right device

---Torch7 has no signature, but a table or an object, binary or ASCII, begins with its type and the
---number 1. Only the name tells a file that holds a lone number or string.
---@param start string
---@param path string
---@return boolean
local function is_t7(start, path)
  if start:find "^[\3\4]%z%z%z\1%z%z%z" or start:find "^[34]\n1\n" then return true end
  return path:lower():find "%.t7$" ~= nil and not start:find "^....%z%z%z%z{"
end

---@param reader neap.Reader
---@param loading neap.Loading
---@return any, table<string, string>?
local function read(reader, loading)
  if reader.size == 0 then reader:fail "it is empty" end
  local start = reader:string(math.min(reader.size, 32))
  if start:sub(1, #npy.SIGNATURE) == npy.SIGNATURE then
    return loading.place(npy.read, reader:range(0, reader.size), reader.size, loading.may_map)
  elseif start:find "^GGUF" or reader.path:lower():find "%.gguf$" then
    return require("neap.io.gguf").read(reader, loading)
  elseif zip.begins(start) then
    return npz.read(reader, loading)
  elseif start:find "^version https://git%-lfs" then
    reader:fail "it is a Git LFS pointer; fetch the real file with `git lfs pull`"
  elseif start:find "^\128[\2-\5]" and start:sub(9, 9) ~= "{" then
    reader:fail "it is a Python pickle, which neap never runs; convert it to safetensors"
  elseif is_t7(start, reader.path) then
    return require("neap.io.t7").read(reader, loading)
  end
  return safetensors.read(reader, loading)
end

---@param path string
---@param options { device: string, dtype: string?, names: string[]?, mapped: boolean?, is_checkpoint: boolean?, only_checks: boolean? }
---@return any ... the tensor or tensors, and any metadata
function formats.load(path, options)
  local device, wanted = core.describe(options.device), {}
  for _, name in pairs(options.names or {}) do
    wanted[check.argument("load", "each of names", "string", name)] = true
  end
  if
    options.dtype and not dtype.is_float(core.ops.empty(nil, nil, 0):to(options.dtype).dtype)
    or check.names_device(options.dtype or "")
  then
    check.fail("load", "dtype must be a float, not %s", options.dtype)
  end
  local function place(x)
    if options.only_checks then return nil end -- so one tensor at a time is in memory
    x = x:to(device)
    return options.dtype and dtype.is_float(x.dtype) and x:to(options.dtype) or x
  end
  local loading = {
    expands = options.dtype ~= nil,
    may_map = options.mapped,
    names = options.names,
    verifies = options.is_checkpoint and not (options.names or options.mapped),
    wants = function(name) return not options.names or wanted[name] end,
    place = function(make, ...) return core.keep(core.mark(), place(make(...))) end,
  }
  local function confirm(tensors, ...)
    for name in pairs(wanted) do
      if check.is_tensor(tensors) or tensors[name] == nil then
        check.fail("load", "%s: it has no tensor named %s", path, name)
      end
    end
    return tensors, ...
  end
  if path:find "%.json$" and not options.is_checkpoint then
    return confirm(shards.read(path, loading))
  end
  if not path:lower():find "%.gguf$" then return confirm(file.read("load", path, read, loading)) end
  local found, settle = require("neap.io.hub").open_gguf(path)
  local tensors, metadata = confirm(file.read("load", found, read, loading))
  settle()
  return tensors, metadata
end

---@param value any
---@param takes_blocks boolean
local function check_named(value, takes_blocks)
  if type(value) ~= "table" then
    check.fail("save", "needs a table of tensors by name, not %s", check.describe(value))
  elseif type(value.state_dict) == "function" then
    check.fail("save", "needs a table of tensors by name; pass the result of state_dict()")
  end
  for name, x in pairs(value) do
    check.argument("save", "each name", "string", name)
    if name:find "%z" then check.fail("save", "the name %q holds a zero byte", name) end
    if not (takes_blocks and check.is_quantized(x)) then
      check.argument("save", name, "tensor", x)
    end
  end
end

-- The options that each ending of a name takes.
local OPTIONS = {
  [".gguf"] = { metadata = true },
  [".npy"] = {},
  [".npz"] = { compress = true },
  [".safetensors"] = { metadata = true },
  [INDEX] = { metadata = true, shard_bytes = true },
}

---@param path string
---@param value Tensor|table<string, Tensor>
---@param options table
function formats.save(path, value, options)
  local ending = path:sub(-#INDEX) == INDEX and INDEX or (path:match "%.%a+$" or ""):lower()
  if not OPTIONS[ending] then
    check.fail("save", "%s: the name must end in one of %s", path, check.key_list(OPTIONS))
  end
  for option in pairs(options) do
    if not OPTIONS[ending][option] then
      check.fail("save", "%s takes no option %s", ending, option)
    end
  end
  if ending == ".npy" then
    check.argument("save", "the value for a .npy file", "tensor", value)
    return file.write("save", path, npy.write, value)
  end
  check_named(value, ending == ".gguf")
  if ending == ".gguf" then
    return file.write("save", path, require("neap.io.gguf").write, value, options)
  end
  if ending == INDEX then return shards.write(path, value, options) end
  file.write("save", path, (ending == ".npz" and npz or safetensors).write, value, options)
end

return formats
