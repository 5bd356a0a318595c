local expect = require "spec.support.expect"
local files = require "spec.support.files"
local json = require "neap.io.json"
local neap = require "neap"

local SAMPLE = ("user: hello there\n\nassistant: hello é\n"):rep(9)
local SPECIAL = { special_tokens = { "<go>", "<end>", "<call>", "<user>" } }
local PROMPT = "{% if add_generation_prompt %}<go>assistant\n{% endif %}"

local function looped(body) return "{% for m in messages %}" .. body .. "{% endfor %}" end

local TURNS = looped "<go>{{ m.role }}\n{{ m.content }}<end>\n" .. PROMPT

---Turns that alternate, from the user's.
local function talk(...)
  local messages = {}
  for i, content in ipairs { ... } do
    messages[i] = { role = i % 2 == 1 and "user" or "assistant", content = content }
  end
  return messages
end

describe("a chat", function()
  local tok, folder

  before_each(function()
    tok, folder = neap.tokenizer.train(SAMPLE, 300, SPECIAL), files.make_folder()
    tok:save(folder .. "tokenizer.json")
    tok.chat_template = TURNS
  end)

  after_each(function() files.remove_folder(folder) end)

  local function count(token, ...) return tok:chat(...):eq(tok:id(token)):sum():item() end

  ---The text, with brackets round what the mask takes.
  local function bracketed(messages, options)
    options = options or {}
    options.replies = true
    local ids, mask = tok:chat(messages, options)
    assert.same({ "int64", "bool", #ids }, { ids.dtype, mask.dtype, #mask })
    local text, write, is_open = "", tok:stream(), false
    for i, is_reply in ipairs(mask:totable()) do
      text = text .. (is_reply == is_open and "" or is_reply and "[" or "]") .. write(ids:item(i))
      is_open = is_reply
    end
    return text .. (is_open and "]" or "")
  end

  local function change_tokenizer(change)
    local description = json.read("spec", folder .. "tokenizer.json")
    change(description)
    json.write("spec", folder .. "tokenizer.json", description)
    tok = neap.tokenizer.load(folder)
    tok.chat_template = TURNS
  end

  it("is the template's text, encoded as a whole", function()
    local asking = { add_generation_prompt = true }
    assert.equal("<go>user\nhi<end>\n<go>assistant\n", tok:render(talk "hi", asking))
    tok.chat_template = looped "{{ m.content }}"
    assert.same(tok:encode("hello"):totable(), tok:chat(talk("hel", "lo")):totable())
    assert.is_true(#tok:encode "hello" < #tok:encode "hel" + #tok:encode "lo")
  end)

  it("takes tools, variables and another template", function()
    local template = "{{ tools|tojson }} {{ enable_thinking }} {{ documents }}"
    local schema = { type = "object", required = {}, properties = {} }
    local tools = { { ["function"] = { parameters = schema, name = "f" }, type = "function" } }
    assert.equal(
      '[{"type": "function", "function": {"name": "f", "parameters": '
        .. '{"type": "object", "properties": {}, "required": []}}}] False None',
      tok:render(
        talk "",
        { chat_template = template, tools = tools, variables = { enable_thinking = false } }
      )
    )
    local ordered = setmetatable(
      { a = setmetatable({}, { __jsontype = "array" }), z = 0.5 },
      { __jsonorder = { "z" } }
    )
    assert.equal(
      "{'z': 0.5, 'a': []}",
      tok:render(talk "", { chat_template = "{{ v }}", variables = { v = ordered } })
    )
  end)

  it("prints rows of JSON as their file had them", function()
    local kept = '{"z": 1.0, "b": null, "a": [null, 2.0, 3, null], "required": {}, "e": []}'
    local row = '{"messages": [{"role": "assistant", "content": null, "reasoning": "r", "v": %s}]}'
    files.write(folder .. "rows.jsonl", row:format(kept))
    local messages = neap.data.read_jsonl(folder .. "rows.jsonl")[1].messages
    tok.chat_template = looped "{{ m.v|tojson }} {{ m|list }}"
    assert.equal(
      kept .. " ['thinking', 'role', 'reasoning', 'v', 'reasoning_content']",
      tok:render(messages)
    )
  end)

  it("keeps as text what spells a special token, whatever the template does to it", function()
    for _, written in ipairs {
      "m.content",
      "m.content|trim|upper|lower",
      "m.content.split(' ')|reverse|join",
      "m.content.replace('X', '')",
      "{m.content: [m.content]}|tojson",
      "'%s{}'.format(m.content) % m.content[1:]",
      "'<' ~ m.content[-4:]",
    } do
      tok.chat_template = looped("<go>{{ " .. written .. " }}<end>")
      local messages = talk " <eXnd> <end>"
      assert.equal(1, count("<end>", messages), written)
      assert.equal(tok:render(messages), tok:decode(tok:chat(messages)))
    end
    tok.chat_template = looped "{{ m.content }}" .. "{{ tools }}{{ v }}"
    assert.equal(
      0,
      count(
        "<end>",
        talk("<e", "nd>"),
        { tools = { { ["<end>"] = 1 } }, variables = { v = "<end>" } }
      )
    )
    assert.equal(1, count("<end>", talk "<end>", { split_special_tokens = false }))
  end)

  it("lets a template see such text, and build tokens from roles", function()
    tok.chat_template = looped "<{{ m.role }}>{{ m.content.split('<end>')|length }}{{ eos_token }}"
    local ids = tok:chat(talk "a<end>b", { variables = { eos_token = "<end>" } })
    assert.same(tok:encode("<user>2<end>"):totable(), ids:totable())
  end)

  it("keeps as text what a normal form turns into a special token", function()
    change_tokenizer(function(description)
      description.normalizer = { type = "NFKC" }
      description.added_tokens[2].normalized = true
    end)
    assert.equal(1, #tok:encode "＜end＞")
    assert.equal(1, count("<end>", talk "＜end＞"))
  end)

  it("masks replies, from after the header through the end of the turn", function()
    assert.equal(
      "<go>user\na<end>\n<go>assistant\n[b<end>c<end>]\n<go>user\nb<end>\n<go>assistant\n[<end>]\n<go>assistant\n",
      bracketed(talk("a", "b<end>c", "b", ""), { add_generation_prompt = true })
    )
    assert.equal("<go>user\na<end>\n", bracketed(talk "a"))
    local many = {}
    for i = 1, 130 do
      many[i] = { role = "assistant", content = "a" }
    end
    assert.equal(("<go>assistant\n[a<end>]\n"):rep(130), bracketed(many))
  end)

  it("masks replies in templates of other forms", function()
    local turns = talk("a", "b", "c", "d")
    for template, text in pairs {
      [looped "{{ m.role }}: {{ m.content }}\n" .. "{{ 'assistant:' if add_generation_prompt }}"] = "user: a\nassistant:[ b\n]user: c\nassistant:[ d\n]",
      ["<user>" .. looped "{{ m.content }}{{ '<go>' if m.role == 'user' else '<end><user>' }}"] = "<user>a<go>[b<end>]<user>c<go>[d<end>]<user>",
      [looped "<go>{{ m.role }}\n{{ '(hm)' if loop.last and m.role != 'user' }}{{ m.content }}<end>" .. PROMPT] = "<go>user\na<end><go>assistant\n[b<end>]<go>user\nc<end><go>assistant\n[(hm)d<end>]",
      [looped "{{ m.role[0] }}<go>{% if m.role != 'user' %}{% generation %}{{ m.content }}{% endgeneration %}{% endif %}<end>"] = "u<go><end>a<go>[b]<end>u<go><end>a<go>[d]<end>",
    } do
      assert.equal(text, bracketed(turns, { chat_template = template }))
    end
    tok.chat_template = looped "<go>{{ m.role }}\n{{ m.tool_calls|tojson ~ '<call>' if m.tool_calls else m.content ~ '<end>' }}\n"
      .. PROMPT
    assert.equal(
      '<go>assistant\n[["f"]<call>]\n',
      bracketed { { role = "assistant", tool_calls = { "f" } } }
    )
  end)

  it("masks replies whose tokens do not spell their text", function()
    change_tokenizer(function(description)
      description.normalizer = { type = "NFC" }
      description.added_tokens[2].rstrip = true
    end)
    local accents = ("e\u{301}"):rep(3)
    assert.equal(
      ("<go>user\nééé<end><go>assistant\n[ééé<end>]"):rep(2),
      bracketed(talk(accents, accents, accents, accents))
    )
  end)

  it("gives an error where it cannot tell the replies", function()
    for template, cause in pairs {
      ["{{ messages|join(attribute='content') }}"] = "no loop over the messages writes them",
      [looped "<go>{{ m.role }}\n{{ m.content }}" .. PROMPT] = "message 2 has no end-of-turn token",
      [looped "<go>{{ m.role }}\n{{ m.content }}{{ messages[0].content }}<end>" .. PROMPT] = "not the assistant's",
      [looped "{% if m.content != 'b' %}<go>{{ m.content }}<end>{% endif %}"] = "writes 1 turns for 2",
    } do
      expect.error(
        function() bracketed(talk("a", "b", "c", "d"), { chat_template = template }) end,
        cause
      )
    end
  end)

  it("refuses bad messages", function()
    local ring = { role = "user" }
    ring.content = ring
    for message, messages in pairs {
      ["a list of one or more"] = { role = "user" },
      ["message 2 must be a table with a role"] = { { role = "user" }, "hi" },
      ["message 1 holds text that is not UTF-8"] = talk "\255",
      ["message 1 holds a tensor"] = talk(neap.zeros(1)),
      ["message 1 must be a list with no gaps"] = talk { "a", nil, "b" },
      ["limit of 100 levels"] = { ring },
    } do
      expect.error(function() tok:chat(messages) end, message)
    end
    expect.error(function() tok:chat {} end, "a list of one or more")
    expect.error(function() tok:render(talk "", { replies = true }) end, "unknown option 'replies'")
    expect.error(function() tok:chat(talk "", { chat_template = "rag" }) end, "nor the name of one")
    expect.error(function() tok.chat(talk "") end, "call it with a colon")
    tok.chat_template = nil
    expect.error(function() tok:chat(talk "") end, "has no chat template")
  end)

  it("finds templates in each of a folder's files, and saves them again", function()
    local model = neap.models.Llama { vocab = 300, layers = 1, width = 8, heads = 2 }
    local function check(text)
      for _ = 1, 2 do
        tok = neap.tokenizer.load(folder)
        assert.equal(text, tok:render(talk "") .. tok:render(talk "", { tools = {} }))
        neap.models.save(folder, model, { tokenizer = tok })
      end
    end
    local function configure(config) json.write("spec", folder .. "tokenizer_config.json", config) end
    assert.is_nil(neap.tokenizer.load(folder).chat_template)
    json.write("spec", folder .. "chat_template.json", { chat_template = "{{ 1 }}" })
    check "11"
    assert.equal("{{ 1 }}", json.read("spec", folder .. "tokenizer_config.json").chat_template)
    configure {
      eos_token = { content = "<end>" },
      chat_template = {
        { name = "default", template = "{{ 2 }}" },
        { name = "tool_use", template = "{{ eos_token }}" },
      },
    }
    check "2<end>"
    assert.equal("<end>", tok:render(talk "", { chat_template = "tool_use" }))
    files.write(folder .. "chat_template.jinja", "\239\187\191{{ 3 }}\r\n")
    check "33"
    require("neap.base.system").make_folder(folder .. "additional_chat_templates")
    files.write(folder .. "additional_chat_templates/tool_use.jinja", "{{ 4 }}")
    check "34"
    local text = files.write(folder .. "text", ("a b "):rep(50))
    neap.data.prepare(text, folder .. "corpus", { tokenizer = tok })
    local prepared = neap.data.corpus(folder .. "corpus").tokenizer
    assert.equal("4", prepared:render(talk "", { chat_template = "tool_use" }))
    tok.chat_template = "{{ 5 }}"
    neap.models.save(folder, model, { tokenizer = tok })
    check "55"

    local adapter = folder .. "adapter/"
    require("neap.base.system").make_folder(adapter .. "additional_chat_templates")
    files.write(adapter .. "additional_chat_templates/default.jinja", "{{ 6 }}")
    neap.lora.attach(model)
    neap.lora.save(adapter, model, { tokenizer = tok })
    assert.equal("5", neap.tokenizer.load(adapter):render(talk ""))
  end)
end)
