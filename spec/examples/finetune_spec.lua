local files = require "spec.support.files"
local neap = require "neap"
local process = require "spec.support.process"

local TEXT = ("the quick brown fox jumps over the lazy dog.\n"):rep(30)
local PAIRS = ('{"prompt": "fox", "completion": "quick"}\n{"prompt": "the dog", "completion": "lazy dog"}\n'):rep(
  10
)

describe("examples/finetune.lua and generate.lua", function()
  local base, out, tok

  local function finetune(data, ...)
    local flags = { "--model", base, "--data", base .. data, "--out", out, "--device", "cpu", ... }
    return process.run { "examples/finetune.lua", unpack(flags) }
  end

  local function generate(...)
    return process.run { "examples/generate.lua", "--model", out, "--device", "cpu", ... }
  end

  local function losses(output, status)
    assert.equal(0, status, output)
    return tonumber(output:match "before: (%S+)"), tonumber(output:match "after: (%S+)")
  end

  local function refuses(piece, output, status)
    assert.equal(1, status, output)
    assert.matches("^%w+%.lua: [^\n]*\n$", output)
    assert.is_truthy(output:find(piece, 1, true), output)
  end

  local function save_base(stop)
    local config =
      { vocab = tok.size, context = 64, layers = 1, width = 32, heads = 2, stop = stop }
    neap.models.save(base, neap.models.Llama(config), { tokenizer = tok })
  end

  before_each(function()
    neap.seed(1)
    base, out = files.make_folder(), files.make_folder()
    tok = neap.tokenizer.train(TEXT, 290, { special_tokens = { "<|im_start|>", "<|im_end|>" } })
    save_base()
    files.write(base .. "text", TEXT)
    files.write(base .. "pairs.jsonl", PAIRS)
  end)

  after_each(function()
    files.remove_folder(base)
    files.remove_folder(out)
  end)

  it("learn a text, and continue it", function()
    local before, after = losses(finetune("text", "--context", "16", "--lr", "0.01"))
    assert.is_true(before > 5 and after < 0.5)
    local output = generate("--prompt", "the quick", "--temperature", "0", "--tokens", "12")
    assert.matches("^the quick brown fox jumps over the lazy dog%.\n.*12 tokens", output)
    refuses("already holds a model", finetune "text")
    refuses("--prompt is empty", generate("--prompt", ""))
    refuses("context of 64", generate("--prompt", "a", "--tokens", "64"))
    refuses("needs a number", generate("--prompt", "a", "--top-p", "most"))
  end)

  it("learn only the replies of a chat, and give them", function()
    save_base(tok:id "<|im_end|>")
    local _, after =
      losses(finetune("pairs.jsonl", "--lr", "0.01", "--steps", "300", "--batch", "8"))
    assert.is_true(after < 0.1)
    assert.matches("^lazy dog\n", (generate("--prompt", "the dog", "--top-k", "1")))
    local ids = tok:encode("<|im_start|>user\n"):unsqueeze(1)
    local prompt_loss =
      neap.cross_entropy(neap.models.load(out)(ids:narrow(2, 1, 4)), ids:narrow(2, 2, 4))
    assert.is_true(prompt_loss:item() > 3)
  end)

  it("save the chat template that they trained with, and otherwise the model's own", function()
    tok.chat_template = "{{ 'a system message' }}"
    save_base(tok:id "<|im_end|>")
    local function saved_template(...)
      os.remove(out .. "config.json")
      losses(finetune(...))
      return neap.tokenizer.load(out).chat_template
    end
    assert.equal(tok.chat_template, saved_template("text", "--context", "16", "--steps", "1"))
    assert.matches('"<|im_start|>" %+ message.role', saved_template("pairs.jsonl", "--steps", "1"))
    local plain = saved_template("pairs.jsonl", "--steps", "1", "--format", "plain")
    assert.is_true(plain:find "<|im_end|>" and not plain:find "<|im_start|>")
  end)

  it("with --lora, change each matrix by a low rank and nothing else", function()
    local before, after =
      losses(finetune("text", "--context", "16", "--lora", "1", "--steps", "30"))
    assert.is_true(after < before)
    local old, new = neap.models.load(base), neap.models.load(out)
    assert.is_true(old.tokens.weight:eq(new.tokens.weight):all():item())
    local change = new.blocks[1].mlp.down.weight - old.blocks[1].mlp.down.weight
    local rebuilt = change:select(2, 1):outer(change[1]) / change:item(1, 1)
    assert.is_true((rebuilt - change):norm():item() < 0.01 * change:norm():item())
  end)

  it("explain bad data in one line", function()
    refuses("No such file", finetune "missing")
    refuses("pairs.jsonl:1: it has", finetune("pairs.jsonl", "--context", "1"))
    refuses("more than the model's 64", finetune("text", "--context", "65"))
    files.write(base .. "pairs.jsonl", PAIRS .. '{"answer": "a"}')
    refuses("pairs.jsonl:21: it needs", finetune "pairs.jsonl")
    files.write(base .. "text", "")
    refuses("nothing to learn", finetune "text")
  end)
end)
