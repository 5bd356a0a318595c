-- Tensors from and to Lua strings, FFI pointers and DLPack.
local absent = require "neap.base.absent"
local capabilities = require "neap.base.capabilities"
local check = require "neap.base.check"
local core = require "neap.core"
local define = require "neap.base.define"
local dtype = require "neap.base.dtype"
local ffi = require "ffi"
local tracing = require "neap.base.tracing"

---@class neap.exchange
local M = {}

local LONGEST_STRING = 2 ^ 31 - 256

---@class BytesOptions: MakeOptions
---@field share boolean?

---@param x Tensor
---@return ffi.cdata*
local function pointer_to(x) return ffi.cast("void *", core.address(x)) end

---@param pointer ffi.cdata*|userdata
---@return number
local function address_of(pointer)
  local address = tonumber(ffi.cast("uintptr_t", ffi.cast("const void *", pointer)))
  return address ~= 0 and address or check.fail("pointer", "the pointer is null")
end

---The bytes that a tensor of this shape takes. Raises if there can be no such tensor.
---@param shape integer[]
---@param kind string a dtype
---@return integer
local function bytes_in(shape, kind)
  for _, size in ipairs(shape) do
    if size < 0 then
      check.fail("shape", "shape %s has a negative size", check.shape_text(shape))
    end
  end
  return core.numel(core.ops.expand(core.ops.empty(kind, "cpu"), shape)) * dtype.size[kind]
end

---@param source string|ffi.cdata*|userdata
---@param shape integer[]
---@param options BytesOptions
---@return Tensor
local function copy_of(source, shape, options)
  if tracing.current then
    check.fail("compile", "a function given to compile cannot do this; pass it the tensor")
  end
  local is_mask = options.dtype == "bool"
  local x = core.ops.empty(is_mask and "uint8" or options.dtype, "cpu", shape)
  ffi.copy(pointer_to(x), source, core.numel(x) * dtype.size[options.dtype])
  return (is_mask and core.ops.ne(x, 0) or x):to(options.device)
end

---@param x Tensor
---@param options BytesOptions
---@return Tensor
local function finish(x, options)
  if options.requires_grad then x.requires_grad = true end
  return x
end

---A tensor with a copy of these bytes. With no shape, it is a vector of them all.
---@type fun(bytes: string, shape: integer[]?, options: MakeOptions?): Tensor
M.from_bytes = define(
  "from_bytes",
  "bytes:string shape:shape?",
  { dtype = "float32", device = "cpu", requires_grad = false },
  function(bytes, shape, options)
    shape = shape or { math.ceil(#bytes / bytes_in({}, options.dtype)) }
    local needed = bytes_in(shape, options.dtype)
    if needed ~= #bytes then
      local format = "the string has %d bytes, but %s %s takes %.0f"
      check.fail("from_bytes", format, #bytes, options.dtype, check.shape_text(shape), needed)
    end
    return finish(copy_of(bytes, shape, options), options)
  end
)

---The elements in row-major order, as the machine stores them.
---@type fun(x: Tensor): string
M.to_bytes = define("to_bytes", "x", {}, function(x)
  local bytes = core.numel(x) * dtype.size[x.dtype]
  if bytes > LONGEST_STRING then
    check.fail("to_bytes", "the tensor has %.0f bytes; a string holds under 2 GiB", bytes)
  end
  local packed = absent.present(x:detach():to("cpu"):contiguous())
  local text = ffi.string(pointer_to(packed), bytes)
  core.free(packed) -- only now, so that no collection frees it first
  return text
end)

---What shared memory came from, by a tensor that shows it.
---@type table<Tensor, any>
local owners = {}

---Lets go of the owners whose memory no other tensor shows, after each cycle of the collector.
local function watch_owners()
  getmetatable(newproxy(true)).__gc = function()
    for anchor in pairs(owners) do
      if core.identity(anchor) == 0 or not core.is_shared(anchor) then owners[anchor] = nil end
    end
    if next(owners) then watch_owners() end
  end
end

---@param pointer ffi.cdata*|userdata
---@return integer? if it is an array, whose size is known
local function room_in(pointer)
  local name = type(pointer) == "cdata" and tostring(ffi.typeof(pointer)) or ""
  return name:find "%]>$" and not name:find "%(%*%)" and ffi.sizeof(pointer) or nil
end

---A tensor with a copy of the CPU memory at `pointer`, or with `share`, that memory itself.
---@type fun(pointer: ffi.cdata*|userdata, shape: integer[], options: BytesOptions?): Tensor
M.from_pointer = define(
  "from_pointer",
  "pointer:pointer shape:shape",
  { dtype = "float32", device = "cpu", requires_grad = false, share = false },
  function(pointer, shape, options)
    local address, needed, capacity =
      address_of(pointer), bytes_in(shape, options.dtype), room_in(pointer)
    if capacity and capacity < needed then
      local format = "the array has %.0f bytes, but %s %s takes %.0f"
      check.fail("from_pointer", format, capacity, options.dtype, check.shape_text(shape), needed)
    end
    if not options.share then return finish(copy_of(pointer, shape, options), options) end
    if options.device ~= "cpu" then check.fail("from_pointer", "only the CPU can share memory") end
    local x = core.borrow(address, { dtype = options.dtype, shape = shape, stride = {} })
    local anchor = core.pin(core.detach(x))
    if not next(owners) then watch_owners() end
    owners[anchor] = pointer
    return finish(x, options)
  end
)

---A `void *` to the first element of a contiguous tensor.
---@type fun(x: Tensor): ffi.cdata*
M.data_ptr = define("data_ptr", "x", {}, function(x)
  if not core.is_contiguous(x) then
    check.fail("data_ptr", "the tensor is not contiguous; keep x:contiguous() and ask that")
  end
  return pointer_to(x)
end)

---A `void *` to a DLManagedTensor that shares the memory of `x`.
---@type fun(x: Tensor): ffi.cdata*
M.to_dlpack = define("to_dlpack", "x", {}, function(x)
  if capabilities(x.device).has_streams then core.synchronize() end
  return ffi.cast("void *", core.to_pack(x))
end)

---Takes over a DLManagedTensor. Another library's GPU memory is copied, since that library cannot
---know when neap's queued work on it ends.
---@type fun(pack: ffi.cdata*|userdata): Tensor
M.from_dlpack = define("from_dlpack", "pack:pointer", {}, function(pack)
  local x, is_borrowed = core.from_pack(address_of(pack))
  if not (is_borrowed and capabilities(x.device).has_streams) then return x end
  local copy = core.ops.clone(x)
  core.synchronize()
  return copy
end)

return M
