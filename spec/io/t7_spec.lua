local binary = require "neap.io.binary"
local expect = require "spec.support.expect"
local files = require "spec.support.files"
local neap = require "neap"
local t7 = require "spec.support.t7"

local MODES = { {}, { long = "int32_t" }, { is_ascii = true }, { is_old = true } }

describe("load, of Torch7's files,", function()
  local folder
  setup(function() folder = files.make_folder() end)
  teardown(function() files.remove_folder(folder) end)

  local function read(bytes, options)
    return neap.load(files.write(folder .. "x.t7", bytes), options)
  end
  local function load(value, mode, options) return read(t7.encode(value, mode), options) end
  local function refuses(bytes, ...)
    expect.error(function() read(bytes) end, "t7_spec.lua", "load: " .. folder .. "x.t7", ...)
  end

  it("reads plain values", function()
    local nested =
      { 1.5, "a\0 b\n", "", true, false, { -1 / 0 }, [0] = 1e300, long = ("x"):rep(40000) }
    for _, mode in ipairs(MODES) do
      assert.is_nil(load(nil, mode))
      for _, value in ipairs { nested, 0.1, "text", "", false, {} } do
        assert.same(value, load(value, mode))
      end
    end
  end)

  it("takes any NaN for a number", function()
    for top = 0xF8, 0xFF do
      local value = read(binary.pack("44211", 1, 8, 0x8000, top, 0xFF))
      assert.is_true(type(value) == "number" and value ~= value)
    end
  end)

  it("reads every type of tensor and storage", function()
    local dtypes = { Byte = "uint8", Char = "int8", Short = "int16", Int = "int32", Long = "int64" }
    dtypes.Float, dtypes.Double = "float32", "float64"
    for _, mode in ipairs(MODES) do
      for plain, dtype in pairs(dtypes) do
        local values = { plain == "Double" and 0.1 or 10, plain == "Byte" and 200 or -32, 0 }
        for _, name in ipairs { plain, plain == "Float" and "Cuda" or "Cuda" .. plain } do
          local storage = t7.storage(name, values)
          for _, value in ipairs { storage, t7.tensor(name, storage, { 3 }, { 1 }) } do
            local x = load(value, mode)
            assert.same({ dtype, values }, { x.dtype, x:totable() })
          end
        end
      end
    end
    for _, name in ipairs { "Half", "CudaHalf" } do
      local x = load(t7.tensor(name, t7.storage(name, { 0x3C00, 0xC100 }), { 2 }, { 1 }))
      assert.same({ "float16", { 1, -2.5 } }, { x.dtype, x:totable() })
    end
    local odd =
      load(t7.storage("Long", { require("ffi").new("int64_t", 2 ^ 62) + 1 }), { is_ascii = true })
    assert.equal(1, (odd % 2):item())
  end)

  it("follows strides and offsets, and refuses those that leave the storage", function()
    local storage = t7.storage("Int", { 1, 2, 3, 4, 5, 6 })
    local function view(...) return t7.encode(t7.tensor("Int", storage, ...)) end
    assert.same({ { 2, 5 }, { 3, 6 } }, read(view({ 2, 2 }, { 1, 3 }, 2)):totable())
    assert.same({ { 5, 6 }, { 5, 6 } }, read(view({ 2, 2 }, { 0, 1 }, 5)):totable())
    assert.same({ 0 }, read(view({}, {})).shape)
    assert.same({ 2, 0 }, read(view({ 2, 0 }, { 1, 1 })).shape)
    refuses(view({ 2, 2 }, { 1, 3 }, 3), "elements 3 to 7 of a storage of 6")
    refuses(view({ 2 }, { 1 }, 0), "elements 0 to 1")
    refuses(view({ 2 }, { -1 }, 2), "size or stride")
    refuses(view({ 2 ^ 30, 2 ^ 30 }, { 0, 0 }), "2^48")
    refuses(view({ 1, 1, 1, 1, 1, 1, 1, 1, 1 }, {}), "9 dimensions")
    refuses(t7.encode(t7.tensor("Float", storage, { 2 }, { 1 })), "no storage of that type")
    refuses(t7.encode(t7.tensor("Float", nil, { 2 }, { 1 })), "no storage of that type")
  end)

  it("keeps classes, cycles and shared references", function()
    for _, mode in ipairs(MODES) do
      local network = load(t7.sample(), mode)
      local layer = network.modules[1]
      assert.same({ "nn.Sequential", "nn.Linear" }, { network.__typename, layer.__typename })
      assert.is_true(
        layer.parent == network and getmetatable(layer) == nil and layer.train == false
      )
      assert.is_true(#network.list == 2 and network.list[2] == layer.bias)
      assert.same(
        { { 7, 8 }, { 2, -3 }, {} },
        { layer.bias:totable(), layer.size:totable(), layer.output:totable() }
      )
    end
    local own = {}
    own[own], own[t7.storage("Int", { 4 })] = own, "key"
    own = load(own)
    assert.equal(own, own[own])
    own[own] = nil
    assert.same({ 4, "key" }, { next(own):item(), (select(2, next(own))) })
  end)

  it("reads a tds.Hash", function()
    local hash = t7.custom("tds.Hash", function(out)
      out.numbers("Long", { 1 })
      out.value "key"
      out.value(2)
    end)
    for _, mode in ipairs(MODES) do
      assert.same({ key = 2 }, load(hash, mode))
    end
  end)

  it("shares storages, also in another dtype", function()
    local storage = t7.storage("Double", { 1, 2, 3, 4 })
    local value =
      { storage, t7.tensor("Double", storage, { 2 }, { 2 }, 2), t7.storage("Int", { 1 }) }
    local all, part, whole = unpack(load(value, nil, { dtype = "float16" }))
    part:fill_(0)
    assert.same({ { 1, 0, 3, 0 }, "float16", "int32" }, { all:totable(), all.dtype, whole.dtype })
  end)

  it("gives tensors that train, and outlive a scope", function()
    local layer = neap.scope(load, t7.sample()).modules[1]
    layer.weight.requires_grad = true
    neap.linear(neap.ones(3), layer.weight, layer.bias):sum():backward()
    assert.same({ { 1, 1, 1 }, { 1, 1, 1 } }, layer.weight.grad:totable())
  end)

  it("never loads a function, and still finds what its upvalues hold", function()
    local shared = { 1 }
    for kind = 6, 8 do
      local list = load { t7.closure(kind, string.dump(function() end), { shared }), shared }
      assert.same({ { __typename = "function", upvalues = { { 1 } } }, { 1 } }, list)
      assert.equal(list[2], list[1].upvalues[1])
    end
  end)

  it("picks values by their paths", function()
    local value = { net = t7.sample(), ["a.b"] = { c = false } }
    local picked = load(value, nil, { names = { "net.modules.1.bias", "a.b.c" } })
    assert.same({ 7, 8 }, picked["net.modules.1.bias"]:totable())
    assert.is_true(picked["a.b.c"] == false and picked.net == nil)
    for _, name in ipairs { "net.modules.2", "net.modules.1.bias.storage", "", "net." } do
      expect.error(
        function() load(value, nil, { names = { name } }) end,
        "no tensor named " .. name
      )
    end
  end)

  it("knows the format by the contents", function()
    assert.same({ 1 }, neap.load(files.write(folder .. "model.net", t7.encode { 1 })))
    neap.save(folder .. "x.safetensors", { x = neap.ones(1) })
    assert.equal(1, read(files.read(folder .. "x.safetensors")).x:item())
    expect.error(function() neap.checkpoint.load(folder .. "model.net") end, "not a checkpoint")
  end)

  it("refuses a file that is cut anywhere, or goes on", function()
    for _, value in ipairs { t7.sample(), t7.storage("Float", { 1, 2, 3 }) } do
      for i = 1, 3 do
        local bytes = t7.encode(value, MODES[i])
        for length = 1, #bytes - 1 do
          refuses(bytes:sub(1, length))
        end
        refuses(bytes:sub(1, -2), "cut short")
        refuses(bytes .. "\0", "too long")
      end
    end
  end)

  it("states its limits, and names a class that it cannot read", function()
    local function nested(depth)
      local parts = {}
      for i = 1, depth do
        parts[i] = binary.pack("44444", 3, i, 1, 5, 1)
      end
      return table.concat(parts) .. binary.pack("44", 5, 1)
    end
    assert.is_table(read(nested(2000))[true][true])
    refuses(nested(2001), "limit of 2000 deep")
    refuses(binary.pack("444", 3, 1, 2 ^ 31 - 1), "cut short")
    refuses(binary.pack("44444", 3, 1, 1, 0, 0), "a key is nil")
    refuses(t7.encode(t7.custom("my.Tree", function(out) out.value(1) end)), "the class 'my.Tree'")
  end)
end)
