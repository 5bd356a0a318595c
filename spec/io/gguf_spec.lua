local binary = require "neap.io.binary"
local expect = require "spec.support.expect"
local files = require "spec.support.files"
local neap = require "neap"

local pack = binary.pack

local function text(bytes) return pack("8", #bytes) .. bytes end

local function entry(name, code, offset, ...)
  local count = select("#", ...)
  return text(name) .. pack("4" .. ("8"):rep(count), count, ...) .. pack("48", code, offset)
end

-- A file put together here, by the format's description.
local function assemble(fields, entries, data, version)
  local header = "GGUF"
    .. pack("488", version or 3, #entries, #fields)
    .. table.concat(fields)
    .. table.concat(entries)
  return header .. ("\0"):rep(-#header % 32) .. (data or "")
end

local function quantised(type, rows)
  return neap.quantize(neap.nn.Linear(256, rows, { bias = false }), type).weight
end

describe("a GGUF file", function()
  local folder, path

  before_each(function()
    neap.seed(1)
    folder = files.make_folder()
    path = folder .. "x.gguf"
  end)

  after_each(function() files.remove_folder(folder) end)

  local function refused(bytes, ...)
    expect.error(function() neap.load(files.write(path, bytes)) end, path, ...)
  end

  it("is read as the format describes it, whatever its name", function()
    local fields = {
      text "a" .. pack("42", 3, 65534),
      text "b" .. pack("448", 9, 8, 2) .. text "x\0y" .. text "",
      text "c" .. pack("41", 7, 0),
    }
    local block = pack("2", 0x3800) .. "\2\254" .. ("\0"):rep(30) -- a scale of 0.5
    local data = neap.arange(1, 8):to("float32"):to_bytes() .. block
    local entries = { entry("q", 8, 32, 32, 1), entry("w", 0, 0, 4, 2) }
    for version = 2, 3 do
      local bytes = assemble(fields, entries, data, version)
      local tensors, metadata = neap.load(files.write(folder .. "blob", bytes))
      assert.same({ a = -2, b = { "x\0y", "" }, c = false }, metadata)
      assert.same({ { 1, 2, 3, 4 }, { 5, 6, 7, 8 } }, tensors.w:totable())
      assert.same({ 1, -1, 0 }, tensors.q:dequantize()[{ 1, { 1, 3 } }]:totable())
    end
  end)

  it("keeps every type, and expands on request", function()
    local given = { half = neap.randn(2, 3, 4):to "float16", brain = neap.randn(5):to "bfloat16" }
    given.scalar, given.empty, given.turned = neap.tensor(2), neap.zeros(0, 3), neap.randn(3, 2):t()
    for type in ("q8_0 q4_0 q4_1 q5_0 q5_1 q4_k q5_k q6_k"):gmatch "%S+" do
      given[type] = quantised(type, 3)
    end
    neap.save(path, given)
    local loaded, expanded = neap.load(path), neap.load(path, { dtype = "float32" })
    for name, x in pairs(given) do
      local exact = neap.is_tensor(x) and x:to "float32" or x:dequantize()
      assert.same(
        { "float32", exact:totable() },
        { expanded[name].dtype, expanded[name]:totable() }
      )
      assert.equal(tostring(x), tostring(loaded[name]))
    end
    neap.save(folder .. "again.gguf", loaded)
    assert.equal(files.read(path), files.read(folder .. "again.gguf"))
    expect.error(function() neap.load(path, { dtype = "int32" }) end, "dtype must be a float")
  end)

  it("keeps its metadata, and each number's type while that holds it", function()
    local given = { n = 7, low = -1, big = 2 ^ 40, part = 0.25, on = true, name = "é", none = {} }
    given.words, given.flags, given["general.alignment"] = { "a", "b" }, { true, false }, 64
    neap.save(path, { x = neap.ones(3) }, { metadata = given })
    assert.same(given, (select(2, neap.load(path))))
    local small = assemble({ text "n" .. pack("41", 0, 7) }, {})
    local _, metadata = neap.load(files.write(path, small))
    neap.save(path, {}, { metadata = metadata })
    assert.equal(small, files.read(path))
    metadata.n = 300
    neap.save(path, {}, { metadata = metadata })
    assert.equal(300, select(2, neap.load(path)).n)
  end)

  it("is mapped, and may be replaced meanwhile", function()
    neap.save(path, { w = quantised("q8_0", 512), x = neap.randn(2 ^ 15) })
    local copied = neap.load(path, { mapped = false })
    collectgarbage()
    local before = neap.memory("cpu").live
    local loaded = neap.load(path)
    assert.is_true(neap.memory("cpu").live - before < 2 ^ 12)
    neap.save(path, { w = loaded.w })
    neap.save(path, {})
    expect.close(copied.w:dequantize(), loaded.w:dequantize(), 0)
    expect.close(copied.x, loaded.x, 0)
  end)

  it("is refused wherever it is cut", function()
    neap.save(path, { x = neap.ones(8) }, { metadata = { list = { "a", "bc" }, n = 1 } })
    local bytes = files.read(path)
    for size = 1, #bytes - 1 do
      refused(bytes:sub(1, size), "cut short")
    end
  end)

  it("names what neap lacks", function()
    local data = ("\0"):rep(128)
    local mixed = assemble({}, { entry("w", 10, 0, 256, 1), entry("x", 0, 96, 2) }, data)
    refused(mixed, "tensor w", "Q2_K")
    assert.same({ 0, 0 }, neap.load(path, { names = { "x" } }).x:totable())
    refused(assemble({}, { entry("w", 999, 0, 1) }, data), "number 999")
    refused(assemble({}, {}, "", 1), "version 1")
    refused(assemble({}, {}, "", 3 * 2 ^ 24), "big-endian")
    refused(assemble({ text "split.count" .. pack("42", 2, 3) }, {}), "one of 3 split files")
    refused(assemble({ text "k" .. pack("448", 9, 9, 1) }, {}), "lists of lists")
    refused("<html>Not found</html>", "not a GGUF file")
  end)

  it("is refused where it disagrees with itself, or passes a limit", function()
    local data, key = ("\0"):rep(128), text "k" .. pack("41", 7, 0)
    refused(assemble({ key, key }, {}), "key k", "twice")
    refused(assemble({ text "k" .. pack("4", 13) }, {}), "type 13")
    refused(assemble({ text "k" .. pack("448", 9, 8, 2 ^ 50) }, {}), "2^22 items")
    refused(assemble({ text "general.alignment" .. pack("44", 4, 0) }, {}), "power of 2")
    refused("GGUF" .. pack("488", 3, 2 ^ 40, 0), "65,536")
    refused(assemble({}, { entry("w", 0, 0, 1), entry("w", 0, 32, 1) }, data), "twice")
    refused(assemble({}, { entry("a", 0, 0, 9), entry("b", 0, 32, 1) }, data), "overlaps")
    refused(assemble({}, { entry("w", 0, 4, 1) }, data), "not aligned")
    refused(assemble({}, { entry("w", 8, 0, 16, 2) }, data), "blocks of 32")
    refused(assemble({}, { entry("w", 0, 0, 1, 1, 1, 1, 1) }, data), "5 dimensions")
    refused(assemble({}, { entry("w", 0, 0, 2 ^ 32, 2 ^ 32) }, data), "cut short")
  end)

  it("is left as it was by a save that fails", function()
    files.write(path, "old")
    for wanted, given in pairs {
      ["x is int64"] = { { x = neap.arange(1, 3) } },
      ["63 bytes"] = { { [("n"):rep(64)] = neap.ones(1) } },
      ["4 dimensions"] = { { x = neap.ones(1, 1, 1, 1, 1) } },
      ["a list of one of those"] = { {}, { metadata = { k = { 1, "a" } } } },
    } do
      expect.error(function() neap.save(path, unpack(given)) end, wanted)
    end
    assert.equal("old", files.read(path))
  end)
end)
