local expect = require "spec.support.expect"
local files = require "spec.support.files"
local lfs = require "lfs"
local libraries = require "neap.base.libraries"
local neap = require "neap"
local process = require "spec.support.process"

local PIECE = 2 ^ 20 -- that files are read in

describe("records", function()
  local folder
  before_each(function() folder = files.make_folder() end)
  after_each(function() files.remove_folder(folder) end)

  local function all(source, options)
    local records, places = {}, {}
    for record, place in neap.data.records(source, options) do
      table.insert(records, record)
      table.insert(places, place:sub(#folder + 1))
    end
    return records, places
  end

  local function read(name, bytes, options) return all(files.write(folder .. name, bytes), options) end

  local function refuses(name, bytes, ...)
    expect.error(function() read(name, bytes) end, "records", name, ...)
  end

  local function gzip(bytes)
    process.shell('gzip -f "$1"', files.write(folder .. ".plain", bytes))
    return files.read(folder .. ".plain.gz")
  end

  it("walks a folder in order, past hidden files and loops of links", function()
    lfs.mkdir(folder .. "b")
    lfs.mkdir(folder .. ".git")
    files.write(folder .. ".git/index", "\0")
    files.write(folder .. "c.NDJSON.GZ", gzip '{"n": 3}\n' .. gzip '{"n": 4}\n')
    files.write(folder .. "b/a.JSONL", '\u{feff}{"n": 1}\r\n \r\n{"n": 2}')
    files.write(folder .. "a", "\u{feff}one\r\n\r\ntwo")
    files.write(folder .. "empty.txt", "")
    lfs.link("..", folder .. "b/up", true)
    lfs.link("self", folder .. "self", true)
    assert.same({
      { { text = "one\n\ntwo" }, { n = 1 }, { n = 2 }, { n = 3 }, { n = 4 } },
      { "a:1", "b/a.JSONL:1", "b/a.JSONL:3", "c.NDJSON.GZ:1", "c.NDJSON.GZ:2" },
    }, { all(folder) })
  end)

  it("passes over pictures, and over the papers of a folder of records", function()
    files.write(folder .. "cover.PNG", "\0")
    expect.error(function() all(folder) end, "has no text or records")
    files.write(folder .. "README.md", "about")
    files.write(folder .. "licensed.txt", "story")
    assert.same({ { text = "about" }, { text = "story" } }, (all(folder)))
    files.write(folder .. "LICENSE", "terms")
    files.write(folder .. "dataset_info.json", "{}")
    files.write(folder .. "a.jsonl", '{"n": 1}')
    assert.same({ { n = 1 }, { text = "story" } }, (all(folder)))
  end)

  it("reads .json as lines, an array or objects in a row", function()
    local wanted = { { a = '}\\"[' }, { b = { {}, 1 } } }
    local a, b = [[{"a": "}\\\"["}]], '{"b": [{}, 1], "c": null}'
    assert.same({ wanted, { "a.json:1", "a.json:2" } }, { read("a.json", a .. "\n" .. b) })
    assert.same(wanted, read("a.json", ("[%s,%s]"):format(a, b)))
    local indented = ("\u{feff}[\n  %s,\n  %s\n]\n"):format(a:gsub(":", ":\n"), b)
    assert.same({ wanted, { "a.json:2", "a.json:4" } }, { read("a.json", indented) })
    assert.same({}, read("a.json", " [ ]\n"))
  end)

  it("gives the same wherever a piece of the file ends", function()
    local tail = 'é\\"😀\\\\"}\r\n{"a": "b"}'
    for shift = 0, #tail do
      local filler = ("x"):rep(PIECE - 7 - shift)
      for _, name in ipairs { "a.json", "a.jsonl" } do
        local records, places = read(name, '{"a": "' .. filler .. tail)
        assert.is_true(records[1].a == filler .. 'é"😀\\')
        assert.same({ name .. ":2", { a = "b" } }, { places[2], records[2] })
      end
    end
  end)

  it("reads other encodings, past the first piece", function()
    local wide = "\255\254" .. ("\61\216\0\222"):rep(PIECE / 4 + 1)
    assert.is_true(read("a.txt", wide)[1].text == ("😀"):rep(PIECE / 4 + 1))
    assert.equal("café\n", read("a.txt", ("a"):rep(PIECE) .. "caf\233\n")[1].text:sub(PIECE + 1))
    assert.same({ { a = "П" } }, read("a.jsonl", '{"a": "\207"}', { encoding = "CP1251" }))
    refuses("a.txt", "é" .. ("\n"):rep(PIECE) .. "caf\233 ici", "UTF-8 until line 1048577")
  end)

  it("gives a long text in parts that end with a line", function()
    local whole = (("x"):rep(999) .. "\n"):rep(20000)
    local records, places = read("a.txt", whole)
    assert.is_true(#records == 2 and records[1].text .. records[2].text == whole)
    assert.equal("a.txt:" .. #records[1].text / 1000 + 1, places[2])
  end)

  it("names the file and the line of a bad row", function()
    refuses("a.jsonl", '{}\n\n{"a": }\n{}', "line 3 is not JSON")
    refuses("a.jsonl", '{"a": 1,\n"b": 2}', "line 1 is not JSON")
    refuses("a.json", '[{},\n{"a":\n}]', "line 2 is not JSON", "(line 3, ")
    refuses("a.json", '{}\n{"a": "b}\n{}', "line 2 is not JSON")
    refuses("a.json", '[{},\n"a"]', "line 2 is not a JSON object")
    refuses("a.json", "[{}\n{}]", "line 2", "comma")
    refuses("a.json", "[{}]\n[{}]", "line 2", "after")
    for _, cut in ipairs { "[", "[{}", "[{}," } do
      refuses("a.json", cut, "cut short")
    end
  end)

  it("names what else is wrong", function()
    expect.error(function() neap.data.records(folder) end, "records", "empty folder")
    expect.error(function() neap.data.records(folder .. "none") end, "none: No such file")
    refuses("a.png", "\137PNG\r\n\26\n\0\0\0\rIHDR", "binary")
    refuses("a.jsonl.zst", "\40\181\47\253\4", "Zstandard")
    local packed = gzip "some text, some more text"
    refuses("a.txt.gz", packed:sub(1, -3), "gzip", "cut short")
    refuses("a.txt.gz", packed:sub(1, -9) .. "12345678", "gzip", "damaged")
    lfs.link("gone", folder .. "link", true)
    expect.error(function() neap.data.records(folder) end, "link: No such file")
  end)

  describe("of Parquet", function()
    if not libraries.find "DuckDB" then return pending "needs DuckDB" end
    local kinds = files.read "spec/fixtures/kinds.parquet"

    it(
      "have nested columns as tables",
      function()
        assert.same({
          {
            id = 1,
            text = "short",
            messages = {
              { role = "user", content = "Hello", at = "2020-01-02" },
              { role = "assistant" },
            },
            ['odd "name"; --'] = true,
            score = 1.5,
            tags = { { key = "a", value = 1 } },
            pair = { 1, 2 },
            blob = "\0\255",
            meta = { ['a "b")'] = { c = 1 } },
          },
          {
            id = 2,
            text = "a text of over twelve bytes: é\n",
            messages = {},
            ['odd "name"; --'] = false,
            pair = { 3, 4 },
          },
          { id = 3, score = -2, tags = {}, pair = { 5, 6 }, meta = {} },
        }, (read("a.PARQUET", kinds)))
      end
    )

    it("come in order, from the one file that is named", function()
      files.write(folder .. "id=1'\\ab.parquet", kinds)
      local name = "id=1'\\[a]*.parquet"
      local records, places = read(name, files.read "spec/fixtures/rows.parquet")
      assert.same({ 5000, name .. ":5000" }, { #records, places[5000] })
      for i, record in ipairs(records) do
        assert.is_true(record.n == (i - 1) % 7 and record.text == "row " .. (i - 1) % 11)
      end
    end)

    it("name a file that is damaged", function()
      refuses("a.parquet", kinds:sub(1, -9), "cannot be read as Parquet")
      refuses(
        "a.parquet",
        "PAR1" .. ("\255"):rep(100) .. kinds:sub(105),
        "cannot be read as Parquet"
      )
      refuses("a.bin", kinds, ".parquet")
    end)
  end)
end)
