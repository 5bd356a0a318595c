local expect = require "spec.support.expect"
local files = require "spec.support.files"
local json = require "neap.io.json"
local lfs = require "lfs"
local neap = require "neap"
local on_devices = require "spec.support.on_devices"
local pack = require("neap.io.binary").pack
local process = require "spec.support.process"

local NUMPY_DTYPES = "float64 float32 float16 int64 int32 int16 int8 uint8 bool"
local DTYPES = NUMPY_DTYPES .. " bfloat16 float8_e4m3 float8_e5m2"

local folder
before_each(function() folder = files.make_folder() end)
after_each(function() files.remove_folder(folder) end)

local function same(wanted, got)
  assert.same(
    { wanted.dtype, wanted.shape, wanted:totable() },
    { got.dtype, got.shape, got:totable() }
  )
end

local function load(bytes, options) return neap.load(files.write(folder .. "given", bytes), options) end

local function refuses(bytes, piece)
  expect.error(function() load(bytes) end, "load: " .. folder .. "given: ", piece)
end

local function saved(name, value, options)
  neap.save(folder .. name, value, options)
  return files.read(folder .. name)
end

local function safetensors(header, data)
  header = type(header) == "table" and json.encode(header) or header
  return pack("8", #header) .. header .. (data or "")
end

local function entry(dtype, shape, first, after)
  return { dtype = dtype, shape = json.list(shape), data_offsets = { first, after } }
end

local function npy(descr, order, shape, data, major)
  local header = ("{'descr': %s, 'fortran_order': %s, 'shape': %s, }\n"):format(descr, order, shape)
  return "\147NUMPY" .. pack(major and "114" or "112", major or 1, 0, #header) .. header .. data
end

on_devices("a saved tensor", function(device)
  local function samples(dtypes)
    local tensors = {}
    for dtype in dtypes:gmatch "%S+" do
      local x = neap.randint(0, 7, { 3, 4, 2 }, { device = device }):to(dtype)
      tensors[dtype], tensors[dtype .. '/é "turned"'] = x, x:transpose(1, 3)
      tensors[dtype .. ".scalar"], tensors[dtype .. ".empty"] = x[2][3][1], x:narrow(2, 1, 0)
      tensors[dtype .. ".repeated"] = x[1][1]:expand(3, 2)
    end
    return tensors
  end

  for _, case in ipairs {
    { "a.safetensors", DTYPES },
    { "a.safetensors.index.json", DTYPES, { shard_bytes = 500 } },
    { "a.npz", NUMPY_DTYPES },
    { "compressed.npz", NUMPY_DTYPES, { compress = true } },
  } do
    it("comes back from " .. case[1], function()
      local tensors = samples(case[2])
      neap.save(folder .. case[1], tensors, case[3])
      local loaded = neap.load(folder .. case[1], { device = device })
      assert.same(json.keys(tensors), json.keys(loaded))
      for name, x in pairs(tensors) do
        same(x, loaded[name])
        assert.equal(x.device, loaded[name].device)
      end
      local some = neap.load(folder .. case[1], { names = { "int8", "bool" } })
      assert.same({ "bool", "int8" }, json.keys(some))
      expect.error(
        function() neap.load(folder .. case[1], { names = { "x" } }) end,
        "no tensor named x"
      )
      neap.save(folder .. case[1], {}, case[3])
      assert.same({}, (neap.load(folder .. case[1])))
    end)
  end

  it("comes back from a.npy", function()
    for _, x in pairs(samples(NUMPY_DTYPES)) do
      neap.save(folder .. "a.npy", x)
      same(x, neap.load(folder .. "a.npy"))
    end
  end)

  it("comes back when it is many buffers long", function()
    local x = neap.randn({ 700001 }, { device = device, requires_grad = true })
    neap.save(folder .. "a.npz", { x = x }, { compress = true })
    expect.close(x:detach(), neap.load(folder .. "a.npz").x, 0)
  end)
end)

describe("safetensors", function()
  it("keeps metadata", function()
    local metadata = { format = "pt", note = 'é\n"' }
    assert.same(metadata, select(2, load(saved("a.safetensors", {}, { metadata = metadata }))))
    assert.same({}, select(2, load(safetensors '{"__metadata__":null}')))
  end)

  it("widens unsigned integers, and makes every true the same", function()
    local header =
      { a = entry("U16", { 2 }, 0, 4), b = entry("U32", {}, 4, 8), c = entry("BOOL", { 2 }, 8, 10) }
    local tensors = load(safetensors(header, pack("22411", 1, 65535, 2 ^ 32 - 1, 2, 0)))
    same(neap.tensor({ 1, 65535 }, { dtype = "int32" }), tensors.a)
    assert.same({ 2 ^ 32 - 1, 1 }, { tensors.b:item(), tensors.c:sum():item() })
    refuses(safetensors({ a = entry("U64", {}, 0, 8) }, ("\255"):rep(8)), "does not fit in int64")
  end)

  it("refuses a header that lies", function()
    local one = entry("U8", { 2 }, 0, 2)
    refuses(pack("8", 2 ^ 40) .. "{}", "limit is 16 MiB")
    refuses(safetensors('{"a":[' .. ("{},"):rep(2 ^ 19) .. "1]}"), "2^20 values")
    refuses(safetensors '{"a":', "not JSON")
    refuses(safetensors '{"a":1,"a":1}', "duplicate")
    refuses(safetensors('{"a":' .. ("["):rep(1e5)), "depth")
    refuses(safetensors '{"__metadata__":{"a":1}}', "metadata")
    refuses(safetensors { a = entry("F32", { 2 ^ 40 }, 0, 2 ^ 42) }, "cut short")
    refuses(safetensors({ a = entry("F32", { 2 }, 0, 2) }, "ab"), "tensor a: its shape needs 8")
    refuses(safetensors { a = entry("U8", { -1 }, 1, 0) }, "whole numbers")
    refuses(safetensors { a = entry("U8", { 0, 2 ^ 50 }, 0, 0) }, "too large")
    refuses(safetensors { a = entry("U8", { 0, 1e300 }, 0, 0) }, "too large")
    refuses(safetensors { a = entry("U8", { 0, 1, 1, 1, 1, 1, 1, 1, 1 }, 0, 0) }, "9 dimensions")
    refuses(safetensors { a = entry("C128", { 0 }, 0, 0) }, "'C128'")
    refuses(safetensors({ a = one, b = one }, "ab"), "overlaps")
    refuses(safetensors({ a = one }, "abc"), "too long")
  end)
end)

describe("shards", function()
  local tensors = { a = neap.ones(4), b = neap.ones(4), c = neap.zeros(9) }
  local function save(bytes)
    return saved("m.safetensors.index.json", tensors, { shard_bytes = bytes })
  end
  local function load_index() return neap.load(folder .. "m.safetensors.index.json") end

  it("are named as Transformers names them", function()
    local first, second = "m-00001-of-00002.safetensors", "m-00002-of-00002.safetensors"
    local index =
      { metadata = { total_size = 68 }, weight_map = { a = first, b = first, c = second } }
    assert.same(index, (json.decode(save(32))))
  end)

  it("never overwrite those of the old index, and remove them after", function()
    local old = json.decode(save(32)).weight_map
    local new = json.decode(save(32)).weight_map
    assert.not_equal(old.a, new.a)
    assert.same({ new.a, new.c, "m.safetensors.index.json" }, files.list(folder))
    same(tensors.c, load_index().c)
  end)

  it("must be there, beside the index, and hold what it lists", function()
    local shard = folder .. json.decode(save(32)).weight_map.c
    neap.save(shard, { d = tensors.c })
    expect.error(load_index, shard, "lacks c")
    os.remove(shard)
    expect.error(load_index, shard, "No such file")
    files.write(folder .. "m.safetensors.index.json", '{"weight_map":{"a":"../a.safetensors"}}')
    expect.error(load_index, "not a file beside it")
  end)
end)

describe(".npy", function()
  it("is read in either order and byte order, and in each version", function()
    local wanted = neap.tensor({ { 1, 2, 3 }, { 4, 5, 6 } }, { dtype = "int16" })
    same(wanted, load(npy("'<i2'", "False", "(2, 3)", pack("222222", 1, 2, 3, 4, 5, 6), 2)))
    same(wanted, load(npy("'>i2'", "True", "(2L, 3L)", "\0\1\0\4\0\2\0\5\0\3\0\6", 3)))
    assert.same({ 258, 3 }, load(npy('">u2"', "False", "(2,)", "\1\2\0\3")):totable())
  end)

  it("is refused when it is no tensor, or lies", function()
    refuses(npy("'|O'", "False", "()", ""), "pickled")
    refuses(npy("'<c32'", "False", "()", ""), "a dtype that neap lacks")
    refuses(npy("[('a', '<i4')]", "False", "()", ""), "structured")
    refuses(npy("'<f4'", "False", "(1000000000000,)", ""), "cut short")
    refuses(npy("'|u1'", "False", "(-1,)", ""), "not a dict")
    refuses(npy("'|u1'", "False", "(1 1,)", ("a"):rep(11)), "not a dict")
    refuses(npy("'|u1'", "False", "()", "a", 4), "version 4.0")
    refuses("\147NUMPY\2\0\255\255\255\255", "limit")
  end)
end)

describe(".npz", function()
  it("is read as NumPy writes it to a pipe, with the sizes after the data", function()
    local tensors = neap.load "spec/fixtures/streamed.npz"
    assert.same({ { 0, 1, 2 }, { 3, 4, 5 } }, tensors.counts:totable())
    assert.equal(0.5, tensors.half:item())
  end)

  it("is read with every size and offset in ZIP64's fields", function()
    local tensors = neap.load "spec/fixtures/zip64.npz"
    assert.same({ { 1, 2, 3 }, { 4, 5, 6 } }, tensors.counts:totable())
    assert.equal(0.5, tensors["é/half"]:item())
  end)

  it("names the package that it lacks", function()
    local script = 'require("ffi").load = error require("neap").load "spec/fixtures/zip64.npz"'
    assert.matches("load: needs libzip; .* install libzip%-dev", (process.run { "-e", script }))
  end)

  it("is refused when it is damaged, or lies", function()
    local x = { x = neap.full({ 8 }, 65, { dtype = "uint8" }) }
    refuses(
      saved("a.npz", x):gsub("AAAAAAAA", "AAAABAAA"),
      "member x.npy: it is damaged: its checksum"
    )
    local packed = saved("a.npz", x, { compress = true })
    refuses(packed:gsub("\136%z%z%z", pack("4", 2 ^ 30)), "cannot hold")
    refuses(packed:gsub("(x%.npy)..", "%1\255\255", 1), "member x.npy: it is damaged")
    refuses(saved("a.npz", { x = x.x, y = x.x }):gsub("y%.npy", "x.npy"), "holds it twice")
    refuses(
      saved("a.npz", { ["a/data.p"] = x.x }):gsub("a/data%.p%.npy", "aaa/data.pkl"),
      "PyTorch"
    )
  end)
end)

describe("a mapped tensor", function()
  it("has the file's values, takes no memory, and outlives the file", function()
    local x = neap.randn(100, 1000)
    for name, value in pairs { ["a.npy"] = x, ["a.safetensors"] = { a = x[1], x = x } } do
      local bytes, live = saved(name, value), neap.memory().live
      local loaded = neap.load(folder .. name, { mapped = true })
      assert.is_true(neap.memory().live < live + 10000)
      local y = neap.is_tensor(loaded) and loaded or loaded.x
      y[1]:zero_()
      assert.is_true(bytes == files.read(folder .. name))
      neap.save(folder .. name, loaded)
      os.remove(folder .. name)
      expect.close(x[{ { 2, -1 } }], y[{ { 2, -1 } }], 0)
    end
  end)

  it("is unmapped when it is freed", function()
    local function is_mapped() return files.read("/proc/self/maps"):find(folder, 1, true) ~= nil end
    neap.save(folder .. "a.npy", neap.ones(1e5))
    neap.scope(function()
      local x = neap.load(folder .. "a.npy", { mapped = true })
      assert.same({ true, 1e5 }, { is_mapped(), x:sum():item() })
    end)
    assert.is_false(is_mapped())
  end)

  it(
    "is copied instead when its bytes need converting",
    function()
      assert.equal(
        1e5,
        load(npy("'>i2'", "False", "(100000,)", ("\0\1"):rep(1e5)), { mapped = true }):sum():item()
      )
    end
  )
end)

describe("under compile", function()
  it("saving and loading are errors", function()
    local path, x = folder .. "a.npy", neap.ones(2)
    neap.save(path, x)
    expect.error(neap.compile(function() return neap.load(path) end), "load", "compile")
    expect.error(neap.compile(function() neap.save(path, x * 2) end), "save", "compile")
    same(x, neap.load(path))
    local save = neap.compile(function() neap.save(folder .. "a.npz", { x = x * 2 }) end)
    expect.error(save, "save", "compile")
  end)
end)

describe("load", function()
  it("refuses every file that is cut short", function()
    local x = neap.ones(3)
    for _, bytes in ipairs {
      saved("a.npy", x),
      saved("a.safetensors", { x = x }),
      saved("a.npz", { x = x }),
      saved("a.npz", { x = x }, { compress = true }),
    } do
      for length = 1, #bytes - 1 do
        refuses(bytes:sub(1, length), "cut short")
      end
    end
  end)

  it("names what it was given in place of tensors", function()
    refuses("", "empty")
    refuses("<!DOCTYPE html>", "not a safetensors, .npy, .npz, GGUF or Torch7")
    refuses("version https://git-lfs.github.com/spec/v1\n", "Git LFS")
    refuses("\128\2\138\10l\252\156F\249 j", "pickle")
    expect.error(function() neap.load(folder) end, "folder")
    expect.error(
      function() neap.load "no/such.npy" end,
      "formats_spec.lua:",
      "no/such.npy: No such file"
    )
  end)
end)

describe("save", function()
  it("keeps the old file, and leaves no other, when it fails", function()
    local x, half = neap.ones(1), neap.ones(1):to "bfloat16"
    local old = saved("a.npz", { x = x })
    expect.error(function() saved("a.npz", { x = x, y = half }) end, "tensor y", "no bfloat16")
    expect.error(function() saved("a.npz", { x = 1 }) end, "x must be a tensor")
    expect.error(function() saved("a.npz", { x }) end, "name must be a string")
    expect.error(function() saved("a.npz", neap.nn.Linear(1, 1)) end, "state_dict")
    expect.error(function() saved("a.npz", {}, { metadata = {} }) end, "no option metadata")
    expect.error(function() saved("a.pt", {}) end, ".safetensors")
    expect.error(function() saved("no/a.npy", x) end, "no/a.npy", "No such file")
    expect.error(function() saved("a.safetensors", {}, { metadata = { a = 1 } }) end, "strings")
    assert.same({ old, { "a.npz" } }, { files.read(folder .. "a.npz"), files.list(folder) })
  end)

  it("keeps the old file when the disk takes no more", function()
    local script = [[
      local neap, ffi = require "neap", require "ffi"
      ffi.cdef "int setrlimit(int, const uint64_t *); void *signal(int, intptr_t);"
      local FILE_SIZE, TOO_LARGE, IGNORE = 1, 25, 1
      ffi.C.signal(TOO_LARGE, IGNORE)
      ffi.C.setrlimit(FILE_SIZE, ffi.new("uint64_t[2]", 999, 999))
      neap.save(%q, { x = neap.ones(999) })
    ]]
    for _, name in ipairs { "a.safetensors", "a.npz" } do
      local old = saved(name, { x = neap.ones(1) })
      assert.matches("File too large", (process.run { "-e", script:format(folder .. name) }))
      assert.same({ old, { name } }, { files.read(folder .. name), files.list(folder) })
      os.remove(folder .. name)
    end
  end)

  it("follows a link, and keeps the file's permissions", function()
    saved("a.npy", neap.ones(1))
    os.execute(("chmod 600 '%sa.npy'"):format(folder))
    lfs.link("a.npy", folder .. "link.npy", true)
    saved("link.npy", neap.ones(2))
    assert.same({ 2 }, neap.load(folder .. "a.npy").shape)
    assert.equal("rw-------", lfs.attributes(folder .. "a.npy", "permissions"))
  end)
end)
