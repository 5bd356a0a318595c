local expect = require "spec.support.expect"
local ffi = require "ffi"
local files = require "spec.support.files"
local json = require "neap.io.json"
local mpirun = require "spec.support.mpirun"
local neap = require "neap"
local on_devices = require "spec.support.on_devices"
local process = require "spec.support.process"

pcall(ffi.cdef, "int raise(int signal);")

local TEXT = ("the quick brown fox jumps over the lazy dog. user assistant\n"):rep(30)
local CHATML = "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}"
  .. "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
local REWARD = 'return function(reply, record) return select(2, reply:gsub(record.letter, "")) end'

local function said(role, content) return { role = role, content = content } end

-- Records of many lengths.
local function records(count, make)
  local list = {}
  for i = 1, count do
    list[i] = make(
      ("the dog "):rep(i % 5) .. (i % 2 == 0 and "fox" or "dog"),
      i % 2 == 0 and "quick" or "lazy dog"
    )
  end
  return list
end

local function reply(ask, answer) return { prompt = ask, completion = answer } end
local function pair(ask, answer) return { prompt = ask, chosen = answer, rejected = "over" } end
local function prompt(ask) return { prompt = ask, letter = "o" } end
local function chat(ask, answer)
  return { messages = { said("user", ask), said("assistant", answer) } }
end

on_devices("fine-tuning", function(device)
  local folder, tok

  local function save_base(class, template)
    local config =
      { vocab = tok.size, context = 96, layers = 1, width = 32, heads = 2, stop = tok:id "<end>" }
    tok.chat_template = template
    neap.models.save(folder .. "base", neap.models[class](config), { tokenizer = tok })
  end

  before_each(function()
    neap.seed(1)
    folder = files.make_folder()
    tok = neap.tokenizer.train(
      TEXT,
      300,
      { special_tokens = { "<end>", "<|im_start|>", "<|im_end|>" } }
    )
    save_base("Llama", CHATML)
  end)
  after_each(function() files.remove_folder(folder) end)

  local function write(list) return files.write_jsonl(folder .. "data.jsonl", list) end

  -- Returns the events by kind, and then what the job does.
  local function tune(list, options)
    local events, on_step = { note = {}, step = {}, validation = {} }, options.on_event
    options.model, options.data = options.model or folder .. "base", write(list)
    options.out, options.precision =
      options.out and folder .. options.out, options.precision or "float32"
    options.device = type(options.model) == "string" and device or nil
    function options.on_event(event)
      table.insert(events[event.kind] or {}, event.metrics or event.text)
      if on_step and event.kind == "step" then on_step(event.step) end
    end
    return events, neap.train.finetune(options)
  end

  local function command(list, out, flags)
    local words = {
      "bin/neap",
      "finetune",
      "--model",
      folder .. "base",
      "--data",
      write(list),
      "--out",
      folder .. out,
    }
    for word in (flags .. " --precision float32 --device " .. device):gmatch "%S+" do
      words[#words + 1] = word
    end
    return words
  end

  local function generate(out, text)
    return (
      process.run {
        "bin/neap",
        "generate",
        "--model",
        folder .. out,
        "--prompt",
        text,
        "--top-k",
        "1",
      }
    )
  end

  it("takes the mean loss of the replies alone, as if each row ran by itself", function()
    local turns = {
      said("user", "fox"),
      said("assistant", "<end> dog"),
      said("user", "the"),
      said("assistant", "lazy"),
    }
    local list = {
      { messages = turns },
      { prompt = { unpack(turns, 1, 3) }, completion = { turns[4] } },
      { prompt = "the quick", completion = "brown fox" },
      { text = "the lazy dog" },
    }
    for _, class in ipairs { "Llama", "GPT2" } do
      save_base(class, CHATML)
      local model, total, count = neap.models.load(folder .. "base"), 0, 0
      local function add(before, text, ending)
        local learnt =
          tok:encode(text, { split_special_tokens = true }):pad(1, 0, 1, { value = tok:id(ending) })
        local logits =
          model(neap.cat { before, learnt }:unsqueeze(1))[1]:narrow(1, #before, #learnt)
        total, count =
          total + neap.cross_entropy(logits, learnt, { reduction = "sum" }):item(), count + #learnt
      end
      for _, case in ipairs { { 1, "<end> dog" }, { 3, "lazy" }, { 3, "lazy" }, { 0, "brown fox" } } do
        local before = case[1] > 0 and { unpack(turns, 1, case[1]) }
          or { said("user", "the quick") }
        add(tok:chat(before, { add_generation_prompt = true }), case[2], "<|im_end|>")
      end
      add(tok:encode "the", " lazy dog", "<end>")
      local events = tune(list, { steps = 1, batch = 4 })
      assert.near(total / count, events.step[1].loss, 1e-5)
      assert.near(total / count, events.validation[1].loss, 1e-5)
    end
  end)

  it("takes the same steps in any number of passes", function()
    for _, make in ipairs { reply, pair } do
      local function losses(pass_tokens)
        return tune(
          records(20, make),
          { steps = 4, batch = 7, lr = 0.003, pass_tokens = pass_tokens }
        ).step
      end
      local whole, parted = losses(4096), losses(16)
      for step, metrics in ipairs(whole) do
        assert.near(metrics.loss, parted[step].loss, 1e-4)
        assert.near(metrics.gradient_norm, parted[step].gradient_norm, 1e-3)
      end
    end
  end)

  it("trains in bfloat16 nearly as in float32", function()
    local function loss(precision)
      return tune(records(20, pair), { steps = 8, lr = 0.02, lora = 2, precision = precision }).step[8].loss
    end
    assert.near(loss "float32", loss "bfloat16", 0.01)
  end)

  it("packs any lengths into a few shapes, with little padding", function()
    local Packer, shapes, used, padded = require "neap.train.tuning.packing", {}, 0, 0
    local part = Packer.part
    finally(function() Packer.part = part end)
    function Packer.part(...)
      local made = part(...)
      shapes[table.concat(made.ids.shape, " ")] = true
      used, padded = used + made.documents:lt(#made.values):sum():item(), padded + made.ids:numel()
      return made
    end
    tune(records(120, reply), { steps = 60, batch = 5, held_out = 0 })
    assert.is_true(#json.keys(shapes) <= 4) -- with that of the validation
    assert.is_true(used > 0.8 * padded)
  end)

  it("leaves a model that answers and stops, with or without a template", function()
    for name, case in pairs {
      own = { CHATML, chat },
      labelled = { nil, chat },
      plain = { nil, reply },
    } do
      save_base("Llama", case[1])
      local output, status =
        process.run(command(records(20, case[2]), name, "--steps 150 --batch 8 --lr 0.01"))
      assert.equal(0, status, output)
      assert.matches(
        name == "plain" and "^the dog foxquick\n" or "^quick\n",
        generate(name, "the dog fox")
      )
    end
  end)

  it("saves an adapter, or with merge the same model whole", function()
    local ids, logits = neap.arange(1, 8):unsqueeze(1), {}
    for i, out in ipairs { "adapter", "whole" } do
      local _, _, model = tune(
        records(9, reply),
        { lora = 2, lr = 0.02, out = out, merge = i == 2, save_seconds = 0 }
      )
      logits[i] = neap.models.load(folder .. out)(ids)
      expect.close(logits[i], model(ids:to(device)):to "cpu", 1e-4)
      assert.same(
        { tok:id "<end>", tok:id "<|im_end|>" },
        neap.models.load(folder .. out).config.stop
      )
    end
    expect.close(logits[1], logits[2], 1e-5)
    assert.equal("adapter_config.json", files.list(folder .. "adapter")[1])
    local events =
      tune(records(9, pair), { model = folder .. "adapter", lora = 2, lr = 0, out = "next" })
    assert.matches("saved whole", events.note[1])
    expect.close(logits[1], neap.models.load(folder .. "next")(ids), 1e-5)
  end)

  it("learns a preference, from replies or from whole conversations", function()
    local function whole(ask, answer)
      return {
        prompt = ask,
        chosen = chat(ask, answer).messages,
        rejected = chat(ask, "over").messages,
      }
    end
    for _, lora in ipairs { false, 4 } do
      local function run(make)
        return tune(records(20, make), { steps = 20, lr = 0.02, lora = lora or nil }).validation
      end
      local scores = run(pair)
      assert.near(math.log(2), scores[1].loss, 1e-6)
      assert.is_true(scores[2].loss < 0.67 and scores[2].margin > 0)
      assert.near(1, scores[2].accuracy, 1e-6)
      assert.same(scores, run(whole))
    end
  end)

  it("raises a reward", function()
    local reward = files.write(folder .. "reward.lua", REWARD)
    local flags = "--steps 25 --max-tokens 6 --batch 4 --lr 0.02 --beta 0.01 --reward " .. reward
    local output, status = process.run(command(records(40, prompt), "run", flags))
    assert.equal(0, status, output)
    local before, after = output:match "validation.- reward (%S+).*validation.- reward (%S+)"
    assert.is_true(tonumber(before) < 1 and tonumber(after) > 4, output)
    expect.error(function()
      tune(records(1, prompt), { reward = function() end })
    end, "data.jsonl:1 is nil")
  end)

  it("resumes to the same bits, and refuses another run's folder", function()
    for name, case in pairs {
      supervised = { reply, { lora = 2, lora_dropout = 0.2 } },
      dpo = { pair, {} },
      grpo = { prompt, { lora = 2, reward = load(REWARD)(), max_tokens = 5, beta = 0.1 } },
    } do
      local function run(out, on_event, lr)
        local options =
          { out = name .. out, steps = 7, batch = 3, lr = lr or 0.01, on_event = on_event }
        for key, value in pairs(case[2]) do
          options[key] = value
        end
        return (select(2, tune(records(11, case[1]), options)))
      end
      run "whole"
      assert.equal(2, run("broken", function() ffi.C.raise(15) end).step)
      expect.error(function() run("broken", nil, 0.02) end, "another run", "lr")
      assert.equal(7, run("broken").step)
      local function checkpoint(out)
        return files.read(folder .. name .. out .. "/training/checkpoint.safetensors")
      end
      assert.is_true(checkpoint "whole" == checkpoint "broken", name)
    end
  end)

  it("does not resume an adapter on other matrices, or on a base that has changed", function()
    local function run(target)
      tune(records(8, chat), { out = "run", steps = 1, lora = 2, lora_targets = { target } })
    end
    run "q_proj"
    expect.error(function() run "k_proj" end, "lora_targets")
    save_base("Llama", CHATML)
    expect.error(function() run "q_proj" end, "model_weights")
  end)

  it("reads ShareGPT's and Alpaca's rows as the chats that they are", function()
    local function loss_of(record) return select(2, tune({ record }, { steps = 1 })).validation.loss end
    local ask = "the\n\nfox"
    local expected = loss_of {
      messages = { said("system", "dog"), said("user", ask), said("assistant", "quick") },
    }
    for _, record in ipairs {
      { system = "dog", instruction = "the", input = "fox", output = "quick", text = "over" },
      {
        system = "dog",
        conversations = { { from = "human", value = ask }, { from = "gpt", value = "quick" } },
      },
      {
        messages = {
          said("System", "dog"),
          said("user", { { type = "text", text = ask } }),
          said("Assistant", "quick"),
        },
      },
    } do
      assert.equal(expected, loss_of(record))
    end
    expect.error(function() loss_of { prompt = "a", completion = "b", label = false } end, "label")
    local unwanted = { role = "assistant", content = "b", weight = 0 }
    expect.error(function() loss_of { messages = { said("user", "a"), unwanted } } end, "weight")
  end)

  it("says when it takes a file of rows for plain text", function()
    local function note_on(name, text)
      local first
      pcall(neap.train.finetune, {
        model = folder .. "base",
        data = files.write(folder .. name, text),
        on_event = function(event)
          first = event.kind == "note" and event.text
          error "enough"
        end,
      })
      return first
    end
    assert.matches("as plain text", note_on("a.jsonl.txt", json.encode(reply("a", "b"))))
    assert.matches("as plain text", note_on("a.CSV", "prompt,completion\na,b"))
    assert.is_false(note_on("a.txt", "the fox"))
  end)

  it("names a bad row before it trains, and counts those that are too long", function()
    for _, case in ipairs {
      { reply, { prompt = "a" }, "completion must be" },
      { reply, { question = "a" }, "its fields are question" },
      { chat, { messages = { said("user", "a") } }, "no message with the role assistant" },
      { chat, { messages = { { who = "human", value = "a" } } }, "needs a role and a content" },
      { pair, { prompt = "a", chosen = "b", rejected = 3 }, "rejected must be" },
    } do
      local list = records(12, case[1])
      list[12] = case[2]
      expect.error(function() tune(list, { on_event = error }) end, "data.jsonl:12: ", case[3])
    end
    local list = records(12, reply)
    list[3], list[5] = reply(TEXT, "a"), reply("a", TEXT)
    assert.matches(
      "^skipped 2 of 12 rows.*data.jsonl:3: it has %d+ tokens",
      tune(list, { steps = 1 }).note[1]
    )
    expect.error(function() tune(list, { long_rows = "refuse" }) end, "data.jsonl:3: it has")
    expect.error(function() tune(list, { context = 2 }) end, "every row is too long")
    expect.error(function() tune({}, {}) end, "nothing to learn")
    expect.error(function() tune(list, { merge = true }) end, "merge needs lora")
  end)

  it("gives under mpirun the losses of one process", function()
    if mpirun.absent then return pending(mpirun.absent) end
    for name, make in pairs { supervised = reply, dpo = pair } do
      local list, flags =
        records(13, make), "--steps 6 --batch 5 --lr 0.01 --pass-tokens 16 --lora 2"
      local shared, status = mpirun.run(2, command(list, name, flags .. " --shard"))
      assert.equal(0, status, shared)
      local function loss(printed) return tonumber(printed:match "step 6: validation loss (%S+)") end
      assert.near(loss(process.run(command(list, name .. "alone", flags))), loss(shared), 2e-4)
    end
    local flags = "--steps 3 --batch 1 --max-tokens 4 --reward "
      .. files.write(folder .. "reward.lua", REWARD)
    local output, status = mpirun.run(2, command(records(13, prompt), "grpo", flags))
    assert.equal(0, status, output)
  end)
end)
