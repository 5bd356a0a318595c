local expect = require "spec.support.expect"
local files = require "spec.support.files"
local json = require "neap.io.json"
local lfs = require "lfs"
local libraries = require "neap.base.libraries"
local neap = require "neap"
local process = require "spec.support.process"

local data = neap.data
local END = "<|endoftext|>"
local PLAIN = { split_special_tokens = true }

local PARTS =
  { " ", " ", " ", " ", "  ", "\n", " \n", ", ", "'s ", "12", "345", "é", "e\u{301}", "東", END }
for part in ("a an the in ter est ing con st ra ct or ed qu ick ly"):gmatch "%S+" do
  table.insert(PARTS, part)
end

local function prose(parts)
  local chosen = neap.randint(1, #PARTS, { parts }):totable()
  for i, place in ipairs(chosen) do
    chosen[i] = PARTS[place]
  end
  return table.concat(chosen)
end

describe("a corpus", function()
  local folder, out, tok
  setup(function()
    neap.seed(1)
    tok = neap.tokenizer.train(prose(5000), 400, { special_tokens = { END } })
  end)
  before_each(function()
    neap.seed(2)
    folder = files.make_folder()
    out = folder .. "out/"
  end)
  after_each(function() files.remove_folder(folder) end)

  local function write_rows(name, texts, column)
    local records = {}
    for i, text in ipairs(texts) do
      records[i] = { [column or "text"] = text }
    end
    return files.write_jsonl(folder .. name, records)
  end

  local function expect_tokens(corpus, texts, tokenizer)
    local parts = {}
    for i, text in ipairs(texts) do
      parts[2 * i - 1] = neap.tensor({ corpus.separator }, { dtype = "int64" })
      parts[2 * i] = tokenizer:encode(text, PLAIN)
    end
    local wanted, dtype = neap.cat(parts), tokenizer.size > 2 ^ 16 and "uint32" or "uint16"
    local stored = data.token_file(out .. "tokens.bin", { dtype = dtype })
    assert.same({ #wanted, #wanted }, { corpus.size, stored.size })
    assert.is_true(stored:read(1, stored.size):eq(wanted):all():item())
    assert.same({ #texts, #table.concat(texts) }, { corpus.documents, corpus.bytes })
  end

  local function changed(edit)
    tok:save(folder .. "changed.json")
    local description = json.decode(files.read(folder .. "changed.json"))
    edit(description)
    return neap.tokenizer.load(files.write(folder .. "changed.json", json.encode(description)))
  end

  it("has each document after a separator, and special tokens' text as text", function()
    lfs.mkdir(folder .. "in")
    local texts = { prose(300), "a" .. END, prose(200), prose(900) }
    write_rows("in/a.jsonl", { texts[1], "", texts[2], texts[3] }, "body")
    files.write(folder .. "in/b.txt", texts[4])
    local corpus = data.prepare(folder .. "in", out, { vocab = 300, column = "body" })
    assert.same({ 300, corpus.tokenizer:id(END) }, { corpus.tokenizer.size, corpus.separator })
    expect_tokens(corpus, texts, corpus.tokenizer)
    assert.same({ true, false }, { data.is_corpus(out), data.is_corpus(folder .. "in") })
    assert.same(
      { corpus.fingerprint, corpus.bytes },
      { data.corpus(out).fingerprint, data.size(out) }
    )
    local counts = corpus.tokenizer:byte_counts()
    assert.same({ 300, 0 }, { #counts, counts:item(corpus.separator) })
    assert.equal(#texts[4], counts[corpus.tokenizer:encode(texts[4], PLAIN)]:sum():item())
  end)

  it("cuts a long text only where its tokens stay the same", function()
    local function split_by(pattern)
      return function(description)
        description.pre_tokenizer.use_regex = false
        local split = { type = "Split", behavior = "Isolated", pattern = { Regex = pattern } }
        description.pre_tokenizer =
          { type = "Sequence", pretokenizers = { split, description.pre_tokenizer } }
      end
    end
    local text = prose(60000):rep(8)
    for _, edit in ipairs {
      function(description) description.pre_tokenizer.add_prefix_space = true end,
      function(description) description.normalizer = { type = "NFC" } end,
      function(description) description.model.vocab.far = 70000 end,
      split_by [[[^\n]{1,7}|\n]],
      split_by [[[^,]+]],
    } do
      local other = changed(edit)
      local corpus = data.prepare(files.write(folder .. "a.txt", text), out, { tokenizer = other })
      expect_tokens(corpus, { text }, other)
    end
  end)

  describe("of several batches", function()
    local texts, source
    local SCRIPT = [[
      local neap, source, out, path, fate = require "neap", ...
      local core, calls = require "neap.core", 0
      function core.clock() return calls * 100 end
      local corpus = neap.data.prepare(source, out, {
        tokenizer = neap.tokenizer.load(path),
        on_progress = function(done)
          calls = calls + 1
          if done > 0 and fate == "die" then os.execute("kill -9 $PPID") end
          if done == 0 then io.write "began " end
        end,
      })
      io.write(corpus.fingerprint)
    ]]
    before_each(function()
      source, texts = folder .. "in/", { prose(20000):rep(100), prose(50), prose(50) }
      lfs.mkdir(source)
      files.write(source .. "a.txt", texts[1])
      write_rows("in/b.jsonl", { texts[2], texts[3] })
      tok:save(folder .. "tok.json")
      files.write(folder .. "run.lua", SCRIPT)
    end)

    it("goes on after a kill to the same bytes, with any number of threads", function()
      local function run(threads, fate)
        return process.run(
          { folder .. "run.lua", source, out, folder .. "tok.json", fate },
          { NEAP_THREADS = threads }
        )
      end
      run(1, "die")
      expect.error(function() data.corpus(out) end, "not finished")
      files.write(out .. "tokens.bin", files.read(out .. "tokens.bin") .. "half a write")
      local printed = run(3)
      assert.equal(data.corpus(out).fingerprint, printed)
      expect_tokens(data.corpus(out), texts, tok)
    end)

    it("stops when on_progress raises, and goes on with the tokenizer that it learnt", function()
      local seen = {}
      local function stop(done) assert(done == 0, "stop") end
      local function note(done, total) table.insert(seen, done / total) end
      assert.error_matches(
        function() data.prepare(source, out, { vocab = 300, on_progress = stop }) end,
        "stop"
      )
      local corpus = data.prepare(source, out, { vocab = 300, on_progress = note })
      assert.same({ 1 }, seen)
      assert.equal(
        data.prepare(source, folder .. "whole", { vocab = 300 }).fingerprint,
        corpus.fingerprint
      )
    end)

    it("is made once by processes that ask at once", function()
      local script = 'for i in 1 2 3; do { luajit "$@"; echo; } & done; wait'
      local printed = process.shell(script, folder .. "run.lua", source, out, folder .. "tok.json")
      assert.equal(1, select(2, printed:gsub("began", "")))
      assert.equal(3, select(2, printed:gsub(data.corpus(out).fingerprint:gsub("%-", "%%-"), "")))
    end)
  end)

  it("is reused until its source, options or tokenizer change", function()
    local text, is_made = prose(500), false
    local function prepare(name, options)
      is_made, options.on_progress = false, function() is_made = true end
      return data.prepare(folder .. name, out, options).fingerprint
    end
    files.write(folder .. "a.txt", text)
    write_rows("b.jsonl", { text })
    local first = prepare("a.txt", { vocab = 280 })
    assert.same({ first, false }, { prepare("./a.txt", { vocab = 280 }), is_made })
    assert.same({ first, true }, { prepare("b.jsonl", { vocab = 280 }), is_made })
    assert.not_equal(first, prepare("b.jsonl", { vocab = 281 }))
    local given = prepare("a.txt", { tokenizer = tok })
    assert.same({ given, false }, { prepare("a.txt", { tokenizer = tok }), is_made })
    assert.equal(given, prepare("a.txt", { tokenizer = data.corpus(out).tokenizer }))
    assert.not_equal(
      given,
      prepare("a.txt", { tokenizer = changed(function(d) d.model.vocab.far = 400 end) })
    )
    prepare("a.txt", { tokenizer = tok })
    files.write(out .. "tokens.bin", "")
    expect.error(function() data.corpus(out) end, "tokens.bin", "0 bytes")
    assert.equal(given, prepare("a.txt", { tokenizer = tok }))
    files.write(folder .. "a.txt", (text:gsub("a", "b")))
    assert.not_equal(given, prepare("a.txt", { tokenizer = tok }))
  end)

  describe("gives rows", function()
    local function whole(corpus, split)
      local count = corpus:count(split, 1)
      local ids, targets = corpus:rows(split, 1, 1, count)
      return tok:decode(ids[1][1]) .. tok:decode(targets[1])
    end

    it("that hold out whole documents, spread over the data", function()
      local texts, places = {}, {}
      for i = 1, 3000 do
        texts[i] = ("%d:an ed"):format(i)
      end
      local corpus = data.prepare(write_rows("a.jsonl", texts), out, { tokenizer = tok })
      local held = whole(corpus, "validation")
      for number in (held .. whole(corpus, "training")):gmatch "|>(%d+):an ed" do
        table.insert(places, tonumber(number))
      end
      local count = select(2, held:gsub(END, ""))
      assert.is_true(count > 270 and count < 330 and places[1] < 1000 and places[count] > 2000)
      table.sort(places)
      assert.same(neap.arange(1, 3000):totable(), places)
    end)

    it("of both splits from one small file, with a separator at each seam", function()
      local text = prose(400):gsub("[^%l ]", "")
      local corpus = data.prepare(files.write(folder .. "a.txt", text), out, { tokenizer = tok })
      local before, after = whole(corpus, "training"):match "^<.->(.*)<.->(.*)$"
      assert.equal(text, before .. whole(corpus, "validation"):match "^<.->(.+)" .. after)
      expect.error(function() corpus:rows("validation", 1, 1, 1000) end, "rows", "needs over 1000")
      expect.error(function() corpus:count("test", 8) end, "count", "'test'")
      expect.error(function() corpus:rows("training", 0, 1, 8) end, "first")
    end)

    it("in an order for each seed and epoch, whoever asks for which", function()
      local texts = {}
      for i = 1, 200 do
        texts[i] = prose(i)
      end
      local corpus = data.prepare(write_rows("a.jsonl", texts), out, { tokenizer = tok })
      local count = corpus:count("training", 32)
      local function order(first, seed)
        local rows = corpus:rows("training", first, count, 32, { seed = seed }):totable()
        for i, row in ipairs(rows) do
          rows[i] = table.concat(row, " ")
        end
        return rows
      end
      local plain, seen = order(1), {}
      table.sort(plain)
      for _, rows in ipairs { order(1), order(1, 1), order(1, 2), order(count + 1, 1) } do
        assert.is_nil(seen[rows[1]])
        seen[rows[1]] = true
        table.sort(rows)
        assert.same(plain, rows)
      end
      assert.same({ order(1, 1)[count], order(count + 1, 1)[1] }, { unpack(order(count, 1), 1, 2) })

      local ids, targets, documents = corpus:rows("training", 1, count, 32, { seed = 1 })
      expect.close(ids:narrow(2, 2, 31), targets:narrow(2, 1, 31))
      local steps = documents:narrow(2, 2, 31) - documents:narrow(2, 1, 31)
      expect.close(ids:narrow(2, 2, 31):eq(corpus.separator):to "int64", steps)
    end)
  end)

  it("is read in its first format", function()
    local corpus = data.corpus "spec/fixtures/corpus_1"
    local ids = corpus:rows("training", 1, 1, corpus:count("training", 1))
    assert.same({ 20, 271 }, { corpus.documents, corpus.bytes })
    assert.equal(
      END .. "row 1 of them" .. END .. "row 2",
      corpus.tokenizer:decode(ids[1]):sub(1, 44)
    )
    local shuffled = corpus:rows("training", 1, 2, 4, { seed = 1 }) -- a resumed run needs its order
    assert.same({ { 19, 222, 260, 222 }, { 222, 260, 222, 85 } }, shuffled:totable())
  end)

  it("is made from Parquet and gzip, whose size is of their text", function()
    local text = prose(2000):rep(20)
    process.shell('gzip "$1"', files.write(folder .. "a.txt", text))
    assert.near(#text, data.size(folder .. "a.txt.gz"), 1)
    expect_tokens(data.prepare(folder .. "a.txt.gz", out, { tokenizer = tok }), { text }, tok)
    if not libraries.find "DuckDB" then return end
    local corpus = data.prepare("spec/fixtures/rows.parquet", out, { tokenizer = tok })
    assert.equal(5000, corpus.documents)
    assert.near(corpus.bytes, data.size "spec/fixtures/rows.parquet", 1)
    expect.error(function() data.prepare("spec/fixtures/kinds.parquet", out) end, "kinds.parquet:3")
  end)

  it("refuses bad input, and harms nothing", function()
    local function refuses(source, into, options, ...)
      expect.error(function() data.prepare(source, into, options) end, "prepare", ...)
    end
    local good = files.write(folder .. "a.txt", prose(100))
    local fingerprint = data.prepare(good, out).fingerprint
    refuses(write_rows("b.jsonl", { "a" }, "body"), out, {}, "b.jsonl:1", "'text'", "body")
    refuses(write_rows("b.jsonl", { "a", 3 }), out, {}, "b.jsonl:2", "holds 3")
    refuses(write_rows("b.jsonl", { "" }), out, {}, "no text")
    refuses(folder .. "b.jsonl", out, { tokenizer = tok }, "no text")
    refuses(good, out, { vocab = 10 }, "257")
    refuses(good, out, { vocab = 300, tokenizer = tok }, "not both")
    refuses(good, out, { tokenizer = neap.tokenizer.characters "a" }, "tokenizer.load")
    refuses(good, out, { tokenizer = neap.tokenizer.train("a", 256) }, "no special token")
    refuses(good, folder, {}, "is no corpus")
    refuses(good, good, {}, "is a file")
    refuses(folder, folder .. "new", {}, "inside the source")
    assert.equal(fingerprint, data.corpus(out).fingerprint)
    refuses(
      files.write(folder .. "c.txt", ("a"):rep(5 * 2 ^ 20)),
      out,
      { tokenizer = tok },
      "4 MiB"
    )
    expect.error(function() data.size(folder .. "none") end, "size", "No such file")
    expect.error(function() data.corpus(folder) end, "is no corpus")
    files.write(out .. "neap_corpus.json", '{"version": 2}')
    refuses(good, out, {}, "version 2")
    files.write(out .. "neap_corpus.json", '{"version": 1, "held_out": [3]}')
    expect.error(function() data.corpus(out) end, "damaged")
  end)
end)
