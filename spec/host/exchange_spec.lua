local dtypes = require "spec.support.dtypes"
local expect = require "spec.support.expect"
local ffi = require "ffi"
local neap = require "neap"
local on_devices = require "spec.support.on_devices"

-- DLManagedTensor, as another library sees it.
local Pack = ffi.typeof [[struct {
  void *data;
  int32_t device_type, device_id, ndim;
  uint8_t code, bits;
  uint16_t lanes;
  int64_t *shape, *strides;
  uint64_t byte_offset;
  void *context;
  void (*deleter)(void *);
}]]

local function as_pack(pointer) return ffi.cast(ffi.typeof("$ *", Pack), pointer) end

local function collect()
  for _ = 1, 4 do
    collectgarbage()
  end
end

on_devices("exchanging memory", function(device)
  it("keeps every dtype's values through a string and through DLPack", function()
    for _, dtype in ipairs(dtypes.list "all float8_e4m3 float8_e5m2") do
      local x = neap.tensor({ { 0, 1, 2 }, { 3, 4, 5 } }, { device = device }):to(dtype):t()
      local copy = neap.from_bytes(x:to_bytes(), { 3, 2 }, { dtype = dtype, device = device })
      for _, y in ipairs { copy, neap.from_dlpack(x:to_dlpack()) } do
        assert.same({ dtype, x.device, x:totable() }, { y.dtype, y.device, y:totable() })
      end
    end
  end)

  it("keeps lent memory until the deleter is called", function()
    collect()
    local before, x = neap.memory(device).live, neap.ones(1024, { device = device })
    local first, second = as_pack(x:to_dlpack()), x:to_dlpack()
    x:free()
    local again = neap.from_dlpack(second)
    assert.equal(1, again:item(1024))
    again:free()
    assert.equal(before + 4096, neap.memory(device).live)
    first.deleter(first)
    assert.equal(before, neap.memory(device).live)
  end)

  it("sees that a tensor overlaps its own loan", function()
    local x = neap.arange(1, 1000, { device = device })
    local lent = neap.from_dlpack(x:to_dlpack())
    x[{ { 2, 1000 } }]:copy_(lent[{ { 1, 999 } }])
    assert.same({ 1, 999 }, { lent:item(2), lent:item(1000) })
  end)
end)

describe("a string", function()
  it("gives a vector by default, and masks of only 0 and 1", function()
    assert.same({ 1, 258 }, neap.from_bytes("\1\0\2\1", { dtype = "int16" }):totable())
    assert.equal("\0\1\1", neap.from_bytes("\0\1\7", { dtype = "bool" }):to_bytes())
    assert.equal("", neap.from_bytes(""):to_bytes())
  end)

  it("must fill the shape, and fit in Lua", function()
    expect.error(function() neap.from_bytes "abcde" end, "from_bytes:", "has 5 bytes")
    expect.error(function() neap.from_bytes("abcd", 2, 3) end, "float32 [2, 3] takes 24")
    expect.error(function() neap.from_bytes("abcd", -1, -1) end, "negative size")
    expect.error(function() neap.ones(1):expand(2 ^ 30):to_bytes() end, "under 2 GiB")
  end)
end)

describe("a pointer", function()
  it("is copied unless it is shared", function()
    local array = ffi.new("float[4]", 1, 2, 3, 4)
    local copy, shared =
      neap.from_pointer(array, 2, 2), neap.from_pointer(array, 4, { share = true })
    shared:mul_(2)
    assert.same({ { 1, 2 }, { 3, 4 } }, copy:totable())
    assert.equal(8, array[3])
    assert.equal(6, ffi.cast("float *", shared[3]:data_ptr())[0])
  end)

  it("is refused when it can be seen to be wrong", function()
    local array = ffi.new("float[?]", 4)
    local odd = ffi.cast("char *", array) + 1
    expect.error(function() neap.from_pointer(array, 5) end, "from_pointer:", "has 16 bytes")
    expect.error(function() neap.from_pointer(ffi.cast("float *", 0), 1) end, "null")
    expect.error(function() neap.from_pointer(odd, 1, { share = true }) end, "multiple of 4")
    for _, other in ipairs { 1234, "text", ffi.new("int64_t", 1234), io.stdout, neap.ones(1) } do
      expect.error(function() neap.from_pointer(other, 1) end, "must be an FFI pointer")
    end
    expect.error(function() neap.ones(2, 2):t():data_ptr() end, "not contiguous")
    expect.error(neap.compile(function() return neap.from_pointer(array, 4) end), "compile")
  end)
end)

describe("DLPack", function()
  it("describes a view as the standard does", function()
    local pack =
      as_pack(neap.arange(1, 6, { dtype = "float32" }):view(2, 3):t()[{ { 2, 3 } }]:to_dlpack())
    collect()
    assert.same(
      { 1, 2, 2, 32, 1 },
      { pack.device_type, pack.ndim, pack.code, pack.bits, pack.lanes }
    )
    assert.equal(6, ffi.cast("float *", pack.data)[pack.strides[0] + pack.strides[1]])
    pack.deleter(pack)
  end)

  it("shares another library's memory, and calls its deleter once", function()
    local data, shape, deleted =
      ffi.new("int32_t[5]", 0, 1, 2, 3, 4), ffi.new("int64_t[2]", 2, 2), 0
    local deleter = ffi.cast("void (*)(void *)", function() deleted = deleted + 1 end)
    local pack = Pack(data, 1, 0, 2, 5, 32, 1, shape, nil, 4, nil, deleter)
    expect.error(function() neap.from_dlpack(as_pack(pack)) end, "no dtype for code 5")
    pack.code, pack.device_type = 0, 8
    expect.error(function() neap.from_dlpack(as_pack(pack)) end, "device type 8")
    pack.device_type = 1
    local x = neap.from_dlpack(as_pack(pack))
    assert.same({ { 2, 3 }, { 4, 5 } }, x:add_(1):totable())
    assert.same({ 5, 0 }, { data[4], deleted })
    x:free()
    assert.same({ 1, 2, 4 }, { deleted, tonumber(shape[0]), tonumber(pack.byte_offset) })
    deleter:free()
  end)
end)
