local expect = require "spec.support.expect"
local neap = require "neap"
local process = require "spec.support.process"

local function read(bytes) return process.with_file(bytes, neap.data.read_jsonl) end

describe("read_jsonl", function()
  it("reads a file with a byte-order mark, CRLF, blank lines and no last newline", function()
    local records = read '\239\187\191{"a": "é\\n", "b": null}\r\n\r\n{"c": [1, 2]}'
    assert.same({ { a = "é\n" }, { c = { 1, 2 } } }, records)
  end)

  it("reads files that were joined with their byte-order marks, in any encoding", function()
    assert.same(
      { { a = 1 }, { a = 2 } },
      read '\u{feff}{"a": 1}\n\u{feff}\u{feff}{"a": 2}\n\u{feff}'
    )
    assert.same({ {}, {} }, read(("\255\254{\0}\0\n\0"):rep(2)))
    process.with_file(
      '{"a": "\207"}',
      function(path)
        assert.same({ { a = "П" } }, neap.data.read_jsonl(path, { encoding = "CP1251" }))
      end
    )
  end)

  it("reads past 64 MiB, but no one row of that size", function()
    local row = ('{"a": 1}%s\n'):format((" "):rep(2 ^ 20))
    assert.equal(65, #read(row:rep(65)))
    expect.error(function() read("{}\n" .. row:sub(1, -2):rep(65)) end, "line 2", "64 MiB")
  end)

  it("names the line that is wrong", function()
    expect.error(function() read "{}\n\n{" end, "line 3 is not JSON")
    expect.error(function() read "{}\n[1]" end, "line 2 is not a JSON object")
    expect.error(function() read "null" end, "line 1 is not a JSON object")
  end)
end)
