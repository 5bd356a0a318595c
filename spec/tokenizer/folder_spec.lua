local expect = require "spec.support.expect"
local files = require "spec.support.files"
local json = require "neap.io.json"
local neap = require "neap"

local CONFIG, MAP, ADDED = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
local SKIP = { skip_special_tokens = true }

describe("a tokenizer's folder", function()
  local folder, out

  before_each(function()
    folder, out = files.make_folder(), files.make_folder()
    neap.tokenizer.train("", 257, { special_tokens = { "<s>" } }):save(folder .. "tokenizer.json")
  end)

  after_each(function()
    files.remove_folder(folder)
    files.remove_folder(out)
  end)

  local function load(config, others)
    for name, value in pairs(others or {}) do
      json.write("spec", folder .. name, value)
    end
    json.write("spec", folder .. CONFIG, config)
    return neap.tokenizer.load(folder)
  end

  local function ids(tok, ...) return tok:encode(...):totable() end

  local function export(tok, class)
    local model = neap.models[class or "Llama"] { vocab = 300, layers = 1, width = 8, heads = 2 }
    neap.models.save(out, model, { tokenizer = tok })
    return json.read("spec", out .. CONFIG), neap.tokenizer.load(out)
  end

  it("adds tokens and sets their flags by added_tokens_decoder", function()
    local tok = load({
      added_tokens_decoder = {
        ["0"] = { content = "<s>", special = true, rstrip = true },
        ["257"] = { content = "<call>" },
        ["258"] = { content = "<end>", special = true, lstrip = true },
      },
    }, { [ADDED] = { unread = 259 }, [MAP] = { eos_token = "unread" } })
    assert.same({ 1, 258, 259 }, ids(tok, "<s> <call> <end>"))
    assert.same({ 259, "<call>" }, { tok.size, tok:decode({ 1, 258, 259 }, SKIP) })
    tok:save(out .. "alone.json")
    assert.same({ 1, 258, 259 }, ids(neap.tokenizer.load(out .. "alone.json"), "<s> <call> <end>"))
    assert.equal(257, neap.tokenizer.load(folder .. "tokenizer.json").size)
  end)

  it("numbers new special tokens in Transformers' order", function()
    local tok = load {
      additional_special_tokens = { "<more>", "<s>" },
      extra_special_tokens = { audio_token = "<audio>" },
      image_token = "<image>",
      pad_token = { __type = "AddedToken", content = "<pad>", lstrip = true },
      eos_token = "<end>",
      unk_token = json.null,
    }
    local all = ids(tok, "<end> <pad><image><audio><more>")
    assert.same({ 258, 259, 260, 261, 262 }, all)
    assert.equal("", tok:decode(all, SKIP))
  end)

  it("reads the older files where there is no added_tokens_decoder", function()
    local tok = load({ eos_token = "<overruled>" }, {
      [ADDED] = { ["<call>"] = 257, ["<end>"] = 258 },
      [MAP] = { eos_token = "<end>", additional_special_tokens = { "<more>" } },
    })
    assert.same({ 258, 259, 260 }, ids(tok, "<call><end><more>"))
    assert.same({ 260, "<call>" }, { tok.size, tok:decode({ 258, 259, 260 }, SKIP) })
  end)

  it("follows add_prefix_space and default tokens by its class, or its model's", function()
    local function spaced(...)
      local tok = load(...)
      return { tok:decode(tok:encode "a"), tok:id "<|endoftext|>" }
    end
    assert.same(
      { " a", 258 },
      spaced { tokenizer_class = "GPT2TokenizerFast", add_prefix_space = true }
    )
    assert.same(
      { "a" },
      spaced { tokenizer_class = "PreTrainedTokenizerFast", add_prefix_space = true }
    )
    local model = { ["config.json"] = { model_type = "gpt2" } }
    assert.same({ " a", 258 }, spaced({ add_prefix_space = true }, model))
  end)

  it("takes split_special_tokens as the default", function()
    local tok = load { split_special_tokens = true }
    assert.same(
      { 3, 1 },
      { #tok:encode "<s>", #tok:encode("<s>", { split_special_tokens = false }) }
    )
  end)

  it("cleans up spaces only when forced to, and in a stream too", function()
    local text, config = "it 's a  ' s , is n't it ? a ", { clean_up_tokenization_spaces = true }
    local tok = load(config)
    assert.equal(text, tok:decode(tok:encode(text)))
    config.clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output = true
    tok = load(config)
    local write, streamed = tok:stream(), ""
    for _, id in ipairs(ids(tok, text)) do
      streamed = streamed .. write(id)
    end
    assert.equal("it's a's, isn't it? a ", tok:decode(tok:encode(text)))
    assert.equal("it's a's, isn't it? a ", streamed .. write())
  end)

  it("is refused by name for what neap cannot follow", function()
    for piece, config in pairs {
      ["added_tokens_decoder gives '<a>' the id 300"] = {
        added_tokens_decoder = { ["300"] = { content = "<a>" } },
      },
      ["added_tokens_decoder gives '<a>' the id 0"] = {
        added_tokens_decoder = { ["0"] = { content = "<a>" } },
      },
      ["'first' for an id"] = { added_tokens_decoder = { first = { content = "<a>" } } },
      ["lstrip of '<a>'"] = { eos_token = { content = "<a>", lstrip = "yes" } },
      eos_token = { eos_token = 2 },
      additional_special_tokens = { additional_special_tokens = "<a>" },
      add_prefix_space = { tokenizer_class = "CohereTokenizer", add_prefix_space = true },
      auto_map = { tokenizer_class = "OwnTokenizer", auto_map = { AutoTokenizer = { "own.Own" } } },
      fast_tokenizer_files = { fast_tokenizer_files = { "tokenizer.4.0.0.json" } },
      fix_mistral_regex = { fix_mistral_regex = true },
      language = { tokenizer_class = "WhisperTokenizer", language = "french" },
      ["tokenizer_config.json is not a JSON object"] = { 1 },
    } do
      expect.error(function() load(config) end, "folder_spec.lua", folder:sub(1, -2), piece)
    end
    files.write(folder .. CONFIG, "\255\254{\0}\0")
    expect.error(function() neap.tokenizer.load(folder) end, CONFIG, "UTF-16")
  end)

  it("is saved so that Transformers follows tokenizer.json", function()
    local tok = load(
      { tokenizer_class = "GPT2Tokenizer", add_prefix_space = true, note = "kept" },
      {
        [MAP] = { pad_token = "<pad>" },
      }
    )
    local config, again = export(tok)
    assert.same({ "PreTrainedTokenizerFast", "kept" }, { config.tokenizer_class, config.note })
    assert.same({ "<|endoftext|>", "<pad>" }, { config.eos_token, config.pad_token })
    assert.equal("<pad>", config.added_tokens_decoder["258"].content)
    assert.is_true(json.read("spec", out .. "tokenizer.json").pre_tokenizer.add_prefix_space)
    assert.is_nil(config.trust_remote_code)
    assert.same(ids(tok, "a<pad><s>"), ids(again, "a<pad><s>"))
  end)

  it("is saved beside a Qwen2 so that Qwen2's class changes nothing", function()
    local config = export(load {}, "Qwen2")
    assert.is_true(config.trust_remote_code and config.unk_token == json.null)
  end)

  it("is saved with the chat template that it has now, and nothing of an earlier one", function()
    local tok = load({ chat_template = "{{ old }}" }, { [ADDED] = { ["<call>"] = 257 } })
    assert.equal("{{ old }}", select(2, export(tok)).chat_template)
    tok.chat_template = "{{ new }}"
    local config, again = export(tok)
    assert.same({ "{{ new }}" }, { again.chat_template, config.chat_template })
    again = select(2, export(neap.tokenizer.train("", 256)))
    assert.same({ 256 }, { again.size, again.chat_template })
    assert.is_nil(io.open(out .. ADDED))
    tok.chat_template = 1
    expect.error(function() export(tok) end, "chat_template must be a string")
  end)
end)
