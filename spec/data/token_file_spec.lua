local expect = require "spec.support.expect"
local files = require "spec.support.files"
local neap = require "neap"
local pack = require("neap.io.binary").pack

local token_file = neap.data.token_file

local function ids_from(first, count, width)
  local parts = {}
  for i = 1, count do
    parts[i] = pack(tostring(width), first + i - 1)
  end
  return table.concat(parts)
end

local function llm_c(magic, version, count)
  return pack("444", magic, version, count) .. ("\0"):rep(1012)
end

describe("token files", function()
  local folder
  before_each(function() folder = files.make_folder() end)
  after_each(function() files.remove_folder(folder) end)

  local function open(bytes, options)
    return token_file(files.write(folder .. "t.bin", bytes), options)
  end

  it("give ids from 1, in each layout", function()
    local npy = "{'descr': '<u2', 'fortran_order': False, 'shape': (2,), }\n"
    for _, case in ipairs {
      { 65535, ids_from(65534, 2, 2) },
      { 2 ^ 32 - 1, ids_from(2 ^ 32 - 2, 2, 4), { dtype = "uint32" } },
      { 50256, llm_c(20240520, 1, 2) .. ids_from(50255, 2, 2) },
      { 128001, llm_c(20240801, 7, 2) .. ids_from(128000, 2, 4) },
      { 1, "\147NUMPY\1\0" .. pack("2", #npy) .. npy .. ids_from(0, 2, 2) },
    } do
      local tokens = open(case[2], case[3])
      assert.equal(2, tokens.size)
      assert.same({ case[1], case[1] + 1 }, tokens:read(1, 2):totable())
    end
  end)

  it("give windows from every place, and the tokens that follow", function()
    neap.seed(1)
    local ids, targets = open(ids_from(0, 10, 2)):windows(200, 4)()
    expect.close(ids[{ {}, { 1, 1 } }] + neap.arange(0, 3), ids)
    expect.close(ids + 1, targets)
    assert.same({ { 200, 4 }, 1, 10 }, { ids.shape, ids:min():item(), targets:max():item() })
  end)

  it("give one pass in order", function()
    local seen = {}
    for ids, targets in open(ids_from(0, 8, 2)):batches(2, 2) do
      expect.close(ids + 1, targets)
      table.insert(seen, ids:totable())
    end
    assert.same({ { { 1, 2 }, { 3, 4 } }, { { 5, 6 } } }, seen)
  end)

  it("resume from a checkpoint", function()
    local tokens, path = open(ids_from(0, 1000, 2)), folder .. "run"
    for _, kind in ipairs { "windows", "batches" } do
      local first, second = tokens[kind](tokens, 3, 5), tokens[kind](tokens, 3, 5)
      first()
      neap.checkpoint.save(path, { data = first })
      local expected = { first():totable(), first():totable() }
      neap.checkpoint.resume(path, { data = second })
      assert.same(expected, { second():totable(), second():totable() })
      local other = { data = tokens[kind](tokens, 3, 6) }
      expect.error(function() neap.checkpoint.resume(path, other) end, "length = 5, not 6")
    end
  end)

  it("reach the end of a file of 64 GiB", function()
    local file = assert(io.open(folder .. "sparse.bin", "wb"))
    file:seek("set", 2 ^ 36 - 4)
    file:write(ids_from(7, 2, 2))
    file:close()
    local tokens = token_file(folder .. "sparse.bin", { dtype = "uint16" })
    assert.same({ 2 ^ 35, { 1, 8, 9 } }, { tokens.size, tokens:read(-3, 3):totable() })
    assert.same({ 4, 8 }, tokens:windows(4, 8)().shape)
  end)

  it("refuse files that are not what they seem", function()
    for piece, bytes in pairs {
      ["no tokens"] = "",
      ["not whole ids"] = "\1\0\2",
      ["describes 1030 bytes, not 1028"] = llm_c(20240520, 1, 3) .. ids_from(0, 2, 2),
      ["no token file"] = llm_c(20240326, 3, 0),
      ["holds text"] = ("Où suis-je? "):rep(200),
      ["uint32"] = ids_from(70000, 100, 4),
    } do
      expect.error(function() open(bytes) end, "token_file", "t.bin", piece)
    end
    expect.error(function() open("\0\0", { dtype = "int8" }) end, "uint16 or uint32")
  end)

  it("refuse places outside the file, and a file that has changed", function()
    local tokens = open(ids_from(0, 4, 2))
    expect.error(function() tokens:read(0, 1) end, "add 1")
    expect.error(function() tokens:read(3, 3) end, "pass the last")
    expect.error(neap.compile(function() return tokens:read(1, 1) end), "compile")
    expect.error(function() tokens:windows(1, 4) end, "t.bin has 4 tokens")
    files.write(folder .. "t.bin", "")
    expect.error(function() tokens:read(1, 1) end, "t.bin", "changed")
  end)
end)
