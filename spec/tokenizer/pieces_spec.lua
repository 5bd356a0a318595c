local expect = require "spec.support.expect"
local files = require "spec.support.files"
local json = require "neap.io.json"
local neap = require "neap"
local process = require "spec.support.process"

local MARKS = { type = "Replace", pattern = { String = " " }, content = "▁" }
local PREFIXED =
  { type = "Sequence", normalizers = { { type = "Prepend", prepend = "▁" }, MARKS } }

local function metaspace(scheme)
  return { type = "Metaspace", replacement = "▁", prepend_scheme = scheme, split = false }
end

local function description(parts)
  local vocab, size = {}, 0
  local function add(token)
    vocab[token], size = size, size + 1
  end
  for token in ("<unk> </s> ▁ a b é ▁a ab b▁ ▁ab"):gmatch "%S+" do
    add(token)
  end
  for byte = 0, 255 do
    add(("<0x%02X>"):format(byte))
  end
  local merges = { { "▁", "a" }, { "a", "b" }, { "b", "▁" }, { "▁a", "b" } }
  parts.added_tokens = { { id = 1, content = "</s>", special = true } }
  parts.model = {
    type = "BPE",
    vocab = vocab,
    merges = merges,
    unk_token = "<unk>",
    fuse_unk = true,
    byte_fallback = true,
  }
  parts.decoder = parts.decoder
    or {
      type = "Sequence",
      decoders = {
        { type = "Replace", pattern = { String = "▁" }, content = " " },
        { type = "ByteFallback" },
        { type = "Fuse" },
        { type = "Strip", content = " ", start = 1, stop = 0 },
      },
    }
  return parts
end

local function load(found) return process.with_file(json.encode(found), neap.tokenizer.load) end

local function spelt(tok, ids)
  local tokens = (type(ids) == "string" and tok:encode(ids) or ids):totable()
  for i, id in ipairs(tokens) do
    tokens[i] = tok:token(id)
  end
  return table.concat(tokens, " ")
end

describe("a tokenizer of characters", function()
  it("puts a space where its normalizer or Metaspace says", function()
    for wanted, parts in pairs {
      ["▁ ▁a </s> ▁ b▁ é"] = { normalizer = PREFIXED },
      ["▁a </s> ▁ b▁ é"] = { pre_tokenizer = metaspace "always" },
      ["▁a </s> b▁ é"] = { pre_tokenizer = metaspace "first" },
    } do
      assert.equal(wanted, spelt(load(description(parts)), " a</s>b é"))
    end
    assert.equal("ab ▁ab", spelt(load(description { normalizer = MARKS }), "ab ab"))
  end)

  it("falls back on bytes, or else on one unknown token", function()
    local found = description { normalizer = MARKS }
    assert.equal("a <0xC3> <0xB1> <0x0A> b", spelt(load(found), "añ\nb"))
    found.model.byte_fallback = false
    assert.equal("a <unk> b", spelt(load(found), "añ\nb"))
  end)

  it("decodes without the first space, whole or as a stream", function()
    local tok = load(description { normalizer = PREFIXED })
    local ids, write, parts = tok:encode "ab añ", tok:stream(), {}
    for i, id in ipairs(ids:totable()) do
      parts[i] = write(id)
    end
    assert.same({ "ab añ", "ab", " a", "", "ñ" }, { tok:decode(ids), unpack(parts) })
    assert.equal("��a", tok:decode { tok:id "<0x41>", tok:id "<0xC3>", tok:id "a" })
    assert.same({ " ab", "\n" }, { tok:bytes(tok:id "▁ab"), (tok:bytes(tok:id "<0x0A>")) })
    assert.same({ 0, 1, 1, 1, 2, 2 }, tok:byte_counts():narrow(1, 2, 6):totable())
  end)

  it("finds a chat's replies, and adds no space beside a token that a message spells", function()
    local tok = load(description { pre_tokenizer = metaspace "first" })
    tok.chat_template = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}"
    local talk = { { role = "user", content = "</s>" }, { role = "assistant", content = "b é" } }
    local ids, is_reply = tok:chat(talk, { replies = true })
    assert.equal("a <0x3A> b▁ é </s>", spelt(tok, ids:narrow(1, #ids - 4, 5)))
    assert.equal("b▁ é </s>", spelt(tok, ids:index_select(1, is_reply:nonzero():squeeze(2))))
  end)

  it("gives a long document the same ids in data.prepare", function()
    for _, parts in ipairs { { normalizer = PREFIXED }, { pre_tokenizer = metaspace "first" } } do
      files.with_folder(function(folder)
        local tok, text = load(description(parts)), ("ab b,a é\n"):rep(30000)
        files.write(folder .. "a.txt", text)
        neap.data.prepare(folder .. "a.txt", folder .. "out", { tokenizer = tok })
        local wanted = tok:encode(text) - 1
        local stored = files.read(folder .. "out/tokens.bin"):sub(3)
        assert.is_true(wanted:to("int16"):to_bytes() == stored)
      end)
    end
  end)

  it("is saved beside a model, and in a GGUF file", function()
    local tok = load(description { normalizer = PREFIXED })
    local model =
      neap.models.Llama { vocab = tok.size, context = 8, layers = 1, width = 8, heads = 2 }
    files.with_folder(function(folder)
      for _, path in ipairs { folder, folder .. "a.gguf" } do
        neap.models.save(path, model, { tokenizer = tok })
        local loaded, text = neap.tokenizer.load(path), " ab b éñ</s>ab"
        assert.equal(spelt(tok, text), spelt(loaded, text))
        assert.equal(tok:decode(tok:encode(text)), loaded:decode(tok:encode(text)))
      end
    end)
  end)

  it("refuses by name a stage that it lacks", function()
    local wide = { type = "Replace", pattern = { String = "a" }, content = ("a"):rep(60) }
    for words, parts in pairs {
      Replace = { normalizer = { type = "Replace", pattern = { String = "" }, content = " " } },
      ["grow a text"] = { normalizer = wide },
      prepend_scheme = { pre_tokenizer = metaspace "last" },
      CTC = { decoder = { type = "CTC" } },
      Strip = { decoder = { type = "Strip", content = " ", start = 1, stop = 0 } },
    } do
      expect.error(function() load(description(parts)) end, words)
    end
  end)
end)
