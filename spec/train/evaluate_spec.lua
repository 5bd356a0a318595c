local files = require "spec.support.files"
local json = require "neap.io.json"
local neap = require "neap"
local process = require "spec.support.process"

local TEXT = ("the quick brown fox jumps over the lazy dog; voilà.\n"):rep(3)

describe("train.evaluate", function()
  local folder, model, tok

  before_each(function()
    neap.seed(1)
    folder = files.make_folder()
    tok = neap.tokenizer.train(TEXT, 280, { special_tokens = { "<|end|>" } })
    model =
      neap.models.Llama { vocab = 280, context = 32, layers = 1, width = 16, heads = 2, stop = 1 }
    model.tokens.weight:detach():mul_(20)
  end)
  after_each(function() files.remove_folder(folder) end)

  local function evaluate(records, options)
    options = options or {}
    options.model, options.tokenizer = model, tok
    options.data = files.write_jsonl(folder .. "data.jsonl", records)
    return neap.train.evaluate(options)
  end

  local function nats(ids, first, place)
    return -model(ids[{ { first, place - 1 } }])[-1]:log_softmax():item(ids:item(place))
  end

  it("scores each token of each text once, after the end of another", function()
    local texts, total, tokens, bytes = { TEXT, "dog", "", "a <|end|> b" }, 0, 0, 0
    for i, text in ipairs(texts) do
      local ids =
        neap.cat { tok:encode "<|end|>", tok:encode(text, { split_special_tokens = true }) }
      for place = 2, #ids do
        local last = math.min(math.ceil((place - 1) / 7) * 7 + 1, #ids)
        total = total + nats(ids, math.max(last - 7, 1), place)
      end
      texts[i], tokens, bytes = { body = text }, tokens + #ids - 1, bytes + #text
    end
    local metrics = evaluate(texts, { context = 7, column = "body" })
    assert.same({ tokens, bytes }, { metrics.tokens, metrics.bytes })
    assert.near(total / tokens, metrics.loss, 1e-5)
    assert.near(math.exp(total / tokens), metrics.perplexity, 1e-4 * metrics.perplexity)
    assert.near(total / bytes / math.log(2), metrics.bits_per_byte, 1e-5)
    assert.equal(#TEXT, evaluate(texts, { column = "body", limit = 1 }).bytes)
    assert.is_true(model.training)
  end)

  it("picks the likeliest choice, as a whole and by the character", function()
    local choices, whole, by_character = { "the quick brown", "z", "voilà" }, {}, {}
    for i, choice in ipairs(choices) do
      local ids, total = tok:encode("lazy dog " .. choice), 0
      for place = #tok:encode "lazy dog" + 1, #ids do
        total = total + nats(ids, 1, place)
      end
      whole[i], by_character[i] = total, total / ({ 15, 1, 5 })[i]
    end
    local best, best_by_character =
      neap.tensor(whole):argmin(1):item(), neap.tensor(by_character):argmin(1):item()
    assert.not_equal(best, best_by_character)
    local letter = ("ABC"):sub(best, best)
    local metrics = evaluate {
      { question = "lazy dog", choices = choices, answer = best - 1 },
      { question = "lazy dog ", choices = choices, answer = choices[best] },
      { query = "lazy dog", options = choices, gold = letter:lower() },
      {
        question = "lazy dog",
        choices = { text = choices, label = { "1", "2", "3" } },
        answerKey = tostring(best),
      },
      { ctx = "lazy dog", endings = choices, label = tostring(best_by_character - 1) },
    }
    assert.same(
      { 5, 4 / 5, 1 / 5 },
      { metrics.questions, metrics.accuracy, metrics.normalized_accuracy }
    )
    local from_one = { { question = "lazy dog", choices = choices, answer = best } }
    assert.equal(1, evaluate(from_one, { first_answer = 1 }).accuracy)
  end)

  it("warns of answers that seem to count from 1", function()
    local records, notes = {}, {}
    for i = 1, 20 do
      records[i] = { question = "a", choices = { "b", "c", "d" }, answer = i % 2 + 1 }
    end
    evaluate(records, { on_event = function(event) notes[#notes + 1] = event.text end })
    assert.matches("no answer is 0", table.concat(notes))
  end)

  it("names a bad record by its file and line", function()
    local two = { "b", "c" }
    for wanted, record in pairs {
      ["no text in the field text"] = { body = "a" },
      ["no text in the field question"] = { choices = two, answer = 0 },
      ["the field answer is missing"] = { question = "a", choices = two },
      ["none of the 2 choices, which count from 0"] = { question = "a", choices = two, answer = 2 },
      ["none of the 2 choices"] = { question = "a", choices = two, answer = "C" },
      ["a list of two or more"] = { question = "a", choices = "b", answer = 0 },
      ["choice 2 is 5"] = { question = "a", choices = { "b", 5 }, answer = 0 },
      ["must have 1 to 32"] = { question = "a", choices = { "b", ("zq"):rep(20) }, answer = 0 },
    } do
      local ok, problem = pcall(evaluate, { { text = "fine" }, record })
      assert.is_false(ok, wanted)
      assert.matches("data.jsonl:2: ", problem, 1, true)
      assert.matches(wanted, problem, 1, true)
    end
    assert.error_matches(function() evaluate { { text = "" } } end, "has no text to score")
    assert.error_matches(function() evaluate({}, { context = 33 }) end, "the model's is 32")
  end)

  it("is what neap eval prints", function()
    local wanted =
      evaluate { { text = TEXT }, { question = "the", choices = { "dog", "fox" }, answer = 1 } }
    neap.models.save(folder .. "model", model, { tokenizer = tok })
    local function command(...)
      local flags =
        { "--model", folder .. "model", "--data", folder .. "data.jsonl", "--device", "cpu", ... }
      return (process.run { "bin/neap", "eval", unpack(flags) })
    end
    assert.matches(
      ("bits per byte +%.4f\nquestions +1\naccuracy"):format(wanted.bits_per_byte),
      command()
    )
    assert.near(
      wanted.perplexity,
      json.decode(command "--json").perplexity,
      1e-4 * wanted.perplexity
    )
  end)
end)
