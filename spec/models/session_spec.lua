local expect = require "spec.support.expect"
local neap = require "neap"
local on_devices = require "spec.support.on_devices"
local replays = require "spec.support.replays"

local nn = neap.nn

local function random_ids(count) return neap.randint(1, 40, { count }) end

-- The session's reply must be that of the model's forward. Gives how many tokens it read.
local function turn(model, session, prompt)
  local got = session:generate(prompt, { max_tokens = 6 })
  assert.same(model:generate(prompt, { max_tokens = 6, cache = false }):totable(), got:totable())
  return session.read
end

local function pages_in_use(session)
  local stats = session.engine:stats()
  return stats.pages - stats.free_pages
end

on_devices("a session", function(device)
  local function small_model(...) return require "spec.support.small_model"(...):to(device) end

  it("reads only what is new in each turn, and grows", function()
    for _, class in ipairs { "GPT2", "Qwen3" } do
      local model = small_model(class, { context = 160 })
      local session = model:session { reserve = 32 }
      assert.equal(30, turn(model, session, random_ids(30)))
      for _, count in ipairs { 0, 40 } do
        local prompt = neap.cat { session:ids(), random_ids(count) }
        assert.equal(count + 1, turn(model, session, prompt)) -- and the reply's last token
      end
      local edited =
        neap.cat { session:ids():narrow(1, 1, 50), session:ids():narrow(1, 51, 9) % 40 + 1 }
      assert.equal(9, turn(model, session, edited))
      assert.equal(1, turn(model, session, edited))
    end
  end)

  it("forks and rewinds without harm to the other, and gives back its pages", function()
    local model = small_model "Llama"
    local session, opening = model:session { reserve = 64 }, random_ids(42)
    assert.equal(0, #session:generate(opening, { max_tokens = 0 }))
    local twin = session:fork()
    assert.equal(2, pages_in_use(session))
    assert.equal(3, turn(model, twin, neap.cat { opening, random_ids(3) }))
    assert.equal(2, turn(model, session, neap.cat { opening, random_ids(2) }))
    assert.equal(3, pages_in_use(session))
    twin:rewind(10)
    assert.same(opening:narrow(1, 1, 10):totable(), twin:ids():totable())
    assert.equal(5, turn(model, twin, neap.cat { twin:ids(), random_ids(5) }))
    assert.equal(1, turn(model, session, session:ids()))
    twin:rewind(0)
    assert.equal(2, pages_in_use(session))
    assert.equal(10, turn(model, model:session(), opening))
  end)

  it("reads everything again when a sequence's length changes how its keys turn", function()
    local scaling = {
      factors = { 1, 1, 1, 1 },
      long_factors = { 9, 7, 5, 3 },
      original_max_position_embeddings = 40,
    }
    local model, prompt = small_model("Llama", { rope_scaling = scaling }), random_ids(50)
    local session = model:session()
    assert.equal(2 * 37, turn(model, session, prompt:narrow(1, 1, 37)))
    assert.equal(50 - 32, turn(model, model:session(), prompt))
    turn(model, session, prompt:narrow(1, 1, 33))
  end)

  it("takes back the pages of sessions that were dropped", function()
    local model = small_model "Llama"
    local kept = model:session { reserve = 96 }
    for _ = 1, 6 do
      model:session():generate(random_ids(40), { max_tokens = 1 })
    end
    assert.is_true(kept.engine:stats().pages <= 6)
  end)

  it("advances by slices, and streams", function()
    local tok, heard, text = neap.tokenizer.train("", 256), {}, {}
    local model, prompt = small_model("Qwen2", { vocab = 256 }), random_ids(25)
    local options = { max_tokens = 5, temperature = 1, seed = 3, tokenizer = tok, details = true }
    local wanted, details = model:generate(prompt, options)
    local session, progress = model:session(), {}
    function options.on_token(id) heard[#heard + 1] = id end
    function options.on_text(piece) text[#text + 1] = piece end
    session:start(prompt, options)
    while session:step(10) do
      progress[#progress + 1] = session.read .. "+" .. #session:reply()
    end
    assert.equal("10+0 20+0 25+1 25+2 25+3 25+4", table.concat(progress, " "))
    assert.same({ wanted:totable(), details.text }, { heard, table.concat(text) })
    assert.same(details, select(2, session:reply()))
    assert.is_true(model.training)

    session:start(prompt, { max_tokens = 5 })
    session:step()
    session:stop()
    assert.same({ false, 26 }, { session:step(), #session:ids() })
  end)

  it("records nothing for new sampling options", function()
    local model, runs = small_model "Llama", 0
    local norm, prompt = model.norm, random_ids(5)
    function model.norm(x)
      runs = runs + 1
      return norm(x)
    end
    replays.quietly(function()
      local session = model:session()
      session:generate(prompt, { max_tokens = 3 })
      local before = runs
      session:generate(prompt, { max_tokens = 3, top_p = 0.5, repetition_penalty = 2 })
      session:generate(prompt, { max_tokens = 3, top_k = 3, log_probs = 2 })
      assert.same({ before, 1 }, { runs, session.read })
    end)
  end)

  it("follows every change to the model", function()
    local model, prompt = small_model "Llama", random_ids(40)
    local session, mlp = model:session(), model.blocks[1].mlp
    local gain, shift = 1, neap.zeros({ 32 }, { device = device })
    turn(model, session, prompt)
    for name, change in ipairs {
      function()
        local opt = neap.optim.SGD(model:parameters(), { lr = 0.5 })
        local ids = prompt:to(device)
        neap.cross_entropy(model(ids:unsqueeze(1))[1], ids):backward()
        opt:step()
      end,
      function() model.config.rope_base = 50 end,
      function() model.blocks[3] = small_model("Llama").blocks[1] end,
      function() model:to "float64" end,
      function() neap.quantize(model:to "float32", "q8_0") end,
      function()
        model:load_state_dict(
          neap.quantize(small_model("Llama", { layers = 3 }), "q8_0"):state_dict()
        )
      end,
      function()
        model.blocks[1].mlp = function(x) return mlp(x) * gain + shift end
      end,
      function() gain = 3 end,
      function() shift:copy_(neap.randn(32):to(device)) end,
    } do
      change()
      assert.equal(40, turn(model, session, prompt), name)
      assert.equal(1, turn(model, session, prompt), name)
    end
  end)

  it("reads again when the weights change in the middle of a reply", function()
    local model = small_model "GPT2"
    local session = model:session()
    session:start(random_ids(20), { max_tokens = 8 })
    for _ = 1, 3 do
      session:step()
    end
    model.blocks[1].attention.qkv.weight:detach():mul_(-1)
    local wanted = model:generate(session:ids(), { max_tokens = 5 })
    repeat
    until not session:step(7)
    assert.same(wanted:totable(), session:reply():narrow(1, 4, 5):totable())
  end)

  it("takes turns with another, and forks, while a step that it has begun is unread", function()
    local model, prompt = small_model "Qwen3", random_ids(28)
    local first, second, twin = model:session(), model:session(), nil
    local options = { max_tokens = 12, temperature = 1, seed = 2, frequency_penalty = 1 }
    first.engine.reader.cache.can = { has_streams = true }
    first:start(prompt, options)
    second:start(prompt:narrow(1, 1, 9), options)
    for step = 1, 12 do
      first:step()
      second:step()
      twin = twin or step == 7 and first:fork()
      if step == 7 then
        turn(model, twin, neap.cat { twin:ids():narrow(1, 1, 34), random_ids(2) })
      end
    end
    assert.same(model:generate(prompt, options):totable(), first:reply():totable())
    assert.same(model:generate(prompt:narrow(1, 1, 9), options):totable(), second:reply():totable())
  end)

  it("goes without the cache for code that cannot have one, and only while it is there", function()
    local model, prompt = small_model "Llama", random_ids(12)
    local session, mlp = model:session(), model.blocks[1].mlp
    for _, layer in ipairs {
      function(x) return mlp(x):cumsum(2) end,
      function(x) return mlp(x) * x:abs():max():item() end,
    } do
      model.blocks[1].mlp = layer
      assert.equal(6 * 12, turn(model, session, prompt))
      assert.equal(0, pages_in_use(session))
    end
    model.blocks[1].mlp = mlp
    local hook = mlp:register_forward_hook(function(_, _, y) return -y end)
    turn(model, session, prompt)
    assert.equal(0, pages_in_use(session))
    hook:remove()
    turn(model, session, prompt)
    assert.equal(1, turn(model, session, prompt))
  end)

  it("refuses bad input, and loses nothing", function()
    local model, prompt = small_model "Llama", random_ids(9)
    local session = model:session()
    expect.error(function() session:reply() end, "no reply yet")
    turn(model, session, prompt)
    expect.error(function() session:generate { 0 } end, "id 0 is outside 1..40")
    expect.error(function() session:generate "hi" end, "it takes ids")
    expect.error(function() session:start(prompt, { max_tokens = 90 }) end, "the context of 96")
    expect.error(function() session:rewind(16) end, "it has 15")
    expect.error(function() session:step(0) end, "the slice")
    expect.error(function() session.step() end, "with a colon")
    expect.error(function() model:session { size = 1 } end, "size")
    expect.error(function()
      session:generate(prompt, { on_token = function() error "mine" end })
    end, "mine")
    assert.equal(1, turn(model, session, prompt))
    local norm = model.norm
    model.norm = nn.Linear(3, 3):to(device)
    expect.error(function() session:generate(prompt) end, "do not multiply")
    model.norm = norm
    turn(model, session, prompt)
  end)
end)
