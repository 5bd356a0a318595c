local expect = require "spec.support.expect"
local neap = require "neap"
local process = require "spec.support.process"

describe("read_text", function()
  local function read(bytes) return process.with_file(bytes, neap.data.read_text) end

  it("gives UTF-8 with plain line ends, whatever the file's encoding", function()
    assert.equal("é\na\nb", read "\239\187\191é\r\na\rb")
    assert.equal("café €", read "caf\233 \128")
    assert.equal("aé😀", read "\255\254a\0\233\0\61\216\0\222")
    assert.equal("ab", read "\0a\0b")
    assert.equal("", read "")
  end)

  it("keeps the five codes that Windows-1252 lacks, and long texts whole", function()
    assert.equal("a\u{81} b\u{9d} Ÿ", read "a\129 b\157 \159")
    assert.equal(("a東"):rep(50000), read("\255\254" .. ("a\0\113\103"):rep(50000)))
  end)

  local function read_as(encoding, bytes)
    return process.with_file(
      bytes,
      function(path) return neap.data.read_text(path, { encoding = encoding }) end
    )
  end

  it("takes the encoding that it is given", function()
    assert.equal("Привет\n", read_as("windows-1251", "\207\240\232\226\229\242\r\n"))
    assert.equal("東京", read_as("Shift_JIS", "\147\140\139\158"))
    assert.equal("Ã©", read_as("Latin-1", "é"))
    assert.equal("a", read_as("UTF-32", "\255\254\0\0a\0\0\0"))
    assert.equal("a", read_as("UTF-16LE", "\255\254a\0"))
    assert.equal("ba", read_as("CP1258", "ba")) -- its last letter waits for a tone mark
    assert.equal("", read_as("UTF-8", ""))
  end)

  it("refuses an unknown encoding, and a file that is not in the one given", function()
    expect.error(function() read_as("Klingon", "a") end, "no encoding 'Klingon'")
    expect.error(function() read_as("UTF-8//IGNORE", "a") end, "no encoding")
    expect.error(function() read_as("", "a") end, "no encoding")
    expect.error(function() read_as("UTF-8", "a\ncaf\233") end, "not UTF-8 on line 2")
    expect.error(function() read_as("UTF-8", "\244\144\128\128") end, "not UTF-8 on line 1")
    expect.error(function() read_as("UTF-16LE", "a\0b") end, "not UTF-16LE")
    expect.error(function() read_as("latin1", "a\0b\0") end, "zero bytes")
  end)

  it("refuses a file that is missing, binary or damaged", function()
    expect.error(function() neap.data.read_text "no/such/file" end, "read_text", "no/such/file")
    expect.error(function() neap.data.read_text "spec" end, "read_text", "directory")
    expect.error(function() read "PK\3\4\0\0" end, "not text")
    expect.error(function() read(("a"):rep(2 ^ 26 + 1)) end, "64 MiB")
    expect.error(function() read "é\n\255" end, "line 2")
    expect.error(function() read "\255\254a\0b" end, "UTF-16")
  end)

  it("tells Latin-1 from damaged UTF-8 by which explains more of the file", function()
    assert.equal("ß“ für Ähren", read "\223\147 f\252r \196hren")
    expect.error(function() read "caf\233\ndéjà vu" end, "UTF-8 until line 1")
    expect.error(function() read "\239\187\191a\n\233 \233" end, "UTF-8 until line 2")
  end)

  it("names other encodings and kinds of file", function()
    expect.error(function() read "\207\240\232\226\229\242, \236\232\240" end, "Windows-1251")
    expect.error(function() read "\255\254\0\0a\0\0\0" end, "UTF-32")
    expect.error(function() read "\31\139\8\0" end, "gzip")
  end)
end)

describe("the character tokenizer", function()
  local tok = neap.tokenizer.characters "b€aab"

  it("numbers characters from 1, in order of code", function()
    assert.same({ 3, 1, 3 }, { tok.size, tok:id "a", tok:id "€", tok:id "z" })
    assert.same({ 3, 1, 2 }, tok:encode("€ab"):totable())
    assert.equal("int64", tok:encode("").dtype)
  end)

  it("decodes tensors and lists", function()
    assert.equal("ba€", tok:decode(tok:encode "ba€"))
    assert.equal("€a", tok:decode { 3, 1 })
    assert.equal("€a", tok:decode { 3, 4, 1, 100 })
  end)

  it("refuses what it does not know", function()
    expect.error(function() tok:encode "z" end, "encode", "'z'")
    expect.error(function() tok:encode "a\255" end, "encode", "byte 2")
    expect.error(function() tok:decode { 0 } end, "decode", "add 1")
  end)
end)

describe("windows", function()
  it("gives runs from every place, and the tokens that follow", function()
    neap.seed(1)
    local ids, targets = neap.data.windows(neap.arange(1, 10), 200, 4)
    expect.close(ids[{ {}, { 1, 1 } }] + neap.arange(0, 3), ids)
    expect.close(ids + 1, targets)
    assert.same({ { 200, 4 }, 1, 10 }, { ids.shape, ids:min():item(), targets:max():item() })
  end)

  it("needs more tokens than one run", function()
    expect.error(function() neap.data.windows(neap.arange(1, 4), 1, 4) end, "windows", "[4]")
  end)
end)
