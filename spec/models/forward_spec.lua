-- Calling a model, training it and generating with it all go through the parts that it has.
local expect = require "spec.support.expect"
local neap = require "neap"
local on_devices = require "spec.support.on_devices"
local small_model = require "spec.support.small_model"

local nn = neap.nn

local PROMPTS = { { 3, 1, 4, 1, 5 }, { 9, 2 } }

-- A module that runs `forward(inner, ...)`, and passes on nothing by itself.
local function wrap(inner, forward)
  local Wrapper = nn.module "Wrapper"
  function Wrapper:forward(...) return forward(self.inner, ...) end
  local wrapper = Wrapper()
  wrapper.inner = inner
  return wrapper
end

local function squashed(inner, x) return inner(x):tanh() * 3 end

on_devices("a language model", function(device)
  local function whole(rows) return neap.tensor(rows, { dtype = "int64", device = device }) end
  local function truth(rows) return whole(rows):ne(0) end
  local function make(class, options) return small_model(class, options):to(device):eval() end

  local function expect_greedy(model, prompts, count)
    for row, got in ipairs(model:generate(prompts, { max_tokens = count or 10 })) do
      local ids = { unpack(prompts[row]) }
      for _ = 1, count or 10 do
        ids[#ids + 1] = neap.no_grad(model, whole { ids })[1][-1]:argmax():item()
      end
      assert.same({ unpack(ids, #prompts[row] + 1) }, got:totable())
    end
  end

  before_each(function() neap.seed(1) end)

  for _, class in ipairs { "GPT2", "Qwen3" } do
    for path in
      (
        "tokens norm head blocks.2 blocks.1.attention blocks.1.attention.qkv blocks.2.norm1 blocks.2.mlp "
        .. (class == "GPT2" and "positions" or "blocks.1.attention.k_norm")
      ):gmatch "%S+"
    do
      it(
        ("%s calls a wrapper of its %s, and generates with a cache"):format(class, path),
        function()
          local model, ids = make(class, { tied = path ~= "head" }), whole { PROMPTS[1] }
          local before, owner, key = model(ids), { model = model }, "model"
          for name in path:gmatch "[^.]+" do
            owner, key = owner[key], tonumber(name) or name
          end
          local calls, gain = 0, nn.parameter(neap.full({}, 3, { device = device }))
          owner[key] = wrap(owner[key], function(inner, x)
            calls = calls + 1
            return inner(x):tanh() * gain
          end)
          assert.is_false(model(ids):allclose(before))
          neap.cross_entropy(model(ids), ids):backward()
          assert.is_true(gain.grad:abs():item() > 0)
          calls = 0
          model:generate(PROMPTS[1], { max_tokens = 40 })
          assert.is_true(calls < 20)
          expect_greedy(model, PROMPTS)
        end
      )
    end

    it(class .. " gives a padded row the logits that it has alone", function()
      local model = make(class)
      local ids = whole { { 7, 7, 3, 1, 4 }, { 3, 1, 4, 8, 8 }, { 3, 9, 1, 9, 4 } }
      local mask = truth { { 0, 0, 1, 1, 1 }, { 1, 1, 1, 0, 0 }, { 1, 0, 1, 0, 1 } }
      local function check(given)
        local alone = model(whole { { 3, 1, 4 } })[1]
        expect.close(alone:tile { 3, 1 }, model(ids, given)[mask], 1e-4)
      end
      check { mask = mask }
      check(mask)
      model.blocks[1] = wrap(model.blocks[1], squashed)
      model.blocks[2].attention = wrap(model.blocks[2].attention, squashed)
      check { mask = mask }
      expect.close(model(ids, mask), neap.compile(model)(ids, { mask = mask }), 1e-4)
    end)

    it(class .. " keeps packed documents apart, in backward too, under recompute", function()
      local model = make(class, { recompute = true })
      model.blocks[1] = wrap(
        model.blocks[1],
        function(inner, x) return neap.recompute(inner, x) end
      )
      local function gradient(logits)
        model:zero_grad()
        logits:square():sum():backward()
        return model.tokens.weight.grad
      end
      local apart = neap.cat({ model(whole { { 3, 1, 4 } }), model(whole { { 9, 2 } }) }, 2)
      local packed = model(whole { { 3, 1, 4, 9, 2 } }, { documents = whole { { 5, 5, 5, 2, 2 } } })
      expect.close(apart, packed, 1e-4)
      expect.close(gradient(apart), gradient(packed), 1e-3)
    end)

    it(class .. " takes padding among documents that are not in one piece", function()
      local model, ids = make(class), neap.randint(1, 40, { 3, 12 }):to(device)
      local documents = neap.randint(-1, 1, { 3, 12 }):to(device)
      documents[3]:fill_(5)
      local options = { documents = documents:to "int32", mask = ids:gt(8) }
      for _, got in ipairs { model(ids, options), neap.compile(model)(ids, options) } do
        for row = 1, 3 do
          for _, id in ipairs(row < 3 and { -1, 0, 1 } or { 5 }) do
            local own = documents[row]:eq(id):logical_and(options.mask[row])
            expect.close(model(ids[row][own]:unsqueeze(1))[1], got[row][own], 1e-4)
          end
        end
      end
    end)

    it(class .. " gives an attention of the user's the documents in its mask", function()
      local model = make(class, { recompute = true })
      model.blocks[1] = wrap(model.blocks[1], function(inner, ...) return inner(...) end)
      model.blocks[2].attention = function(x, mask)
        x = x:unsqueeze(2)
        return neap.attention(x, x, x, { causal = true, mask = mask }):squeeze(2)
      end
      local apart = neap.cat({ model(whole { { 3, 1, 4 } }), model(whole { { 9, 2 } }) }, 2)
      local ids, options = whole { { 3, 1, 4, 9, 2 } }, { documents = whole { 5, 5, 5, 2, 2 } }
      expect.close(apart, model(ids, options), 1e-4)
      model(ids, options):sum():backward()
      model.blocks[2].attention = function(x) return x:cumsum(2) end
      expect.error(function() model(ids, options) end, "ignore the mask")
    end)

    it(class .. " takes positions for each row, or for all", function()
      local model, ids = make(class), whole { { 3, 1, 4 }, { 3, 1, 4 } }
      local got = model(ids, { positions = whole { { 1, 2, 3 }, { 2, 9, 30 } } })
      expect.close(model(ids)[1], got[1], 1e-4)
      expect.close(model(ids, { positions = whole { 2, 9, 30 } })[1], got[2], 1e-4)
      assert.is_false(got[1]:allclose(got[2], { atol = 1e-3 }))
    end)
  end

  for name, change in pairs {
    ["a forward of its own"] = function(model)
      local forward, bias = model.forward, neap.randn(40):to(device) * 3
      function model:forward(ids) return forward(self, ids) + bias end
    end,
    ["a forward that bans the tokens so far"] = function(model)
      local forward = model.forward
      function model:forward(ids) return forward(self, ids) - ids:one_hot(40):cumsum(2) * 1e9 end
    end,
    ["a forward that reads its ids on the host"] = function(model)
      local forward = model.forward
      function model:forward(ids) return forward(self, ids):roll(ids:gt(0):sum():item() / #ids, -1) end
    end,
    ["a forward that sees only the last 40 tokens"] = function(model)
      local forward = model.forward
      function model:forward(ids)
        return forward(self, ids[{ {}, { -math.min(40, ids:size(2)), -1 } }])
      end
    end,
    ["a forward that hides a token"] = function(model)
      local forward = model.forward
      function model:forward(ids) return forward(self, ids, { mask = ids:ne(4) }) end
    end,
    ["a window on one attention"] = function(model)
      model.blocks[1].attention = wrap(model.blocks[1].attention, function(inner, x)
        local places = neap.arange(1, x:size(2), { device = device })
        return inner(x, (places:unsqueeze(2) - places):lt(3))
      end)
    end,
    ["an attention of its own"] = function(model)
      model.blocks[2].attention = function(x) return neap.attention(x, x, x, { causal = true }) end
    end,
    ["an MLP that looks at earlier tokens"] = function(model)
      model.blocks[1].mlp = wrap(
        model.blocks[1].mlp,
        function(inner, x) return inner(x:cumsum(2)) end
      )
    end,
    ["a layer that is not causal"] = function(model) model.blocks[1].attention.causal = false end,
    ["a block that runs twice"] = function(model) table.insert(model.blocks, model.blocks[1]) end,
    ["a block removed"] = function(model) table.remove(model.blocks, 1) end,
    ["a block in a Sequential"] = function(model)
      model.blocks[1] = nn.Sequential(model.blocks[1], nn.Tanh())
    end,
    ["another rope in one layer, and none in the other"] = function(model)
      model.blocks[1].attention.rope_base, model.blocks[2].attention.rope_base = 3, nil
    end,
    ["another rope_base in its config"] = function(model) model.config.rope_base = 3 end,
    ["a larger embedding"] = function(model) model.tokens = nn.Embedding(60, 32):to(device) end,
  } do
    it("generates what its forward gives after it gets " .. name, function()
      local model = make "Llama"
      model:generate(PROMPTS)
      change(model)
      expect_greedy(model, PROMPTS, 50)
      expect_greedy(model, { { 1, 2 }, { 3, 4 } })
    end)
  end

  it("keeps its cache in half precision when a block is wrapped", function()
    local model, calls = make("Qwen3", { layers = 6 }):to "bfloat16", 0
    model.blocks[2] = wrap(model.blocks[2], function(inner, x)
      calls = calls + 1
      return inner(x) + 0.1
    end)
    model:generate(PROMPTS[1], { max_tokens = 40 })
    assert.is_true(calls < 20)
  end)
end)

describe("a language model", function()
  local ids = neap.arange(1, 4):unsqueeze(1)
  local mask = ids:gt(1)

  it("follows a change to its config, also when compiled", function()
    local model = small_model "Llama"
    local compiled = neap.compile(function(x) return model(x) end)
    compiled(ids)
    local changed = small_model("Llama", { rope_base = 5, eps = 0.5, causal = false })
    changed:load_state_dict(model:state_dict())
    model.config.rope_base, model.config.eps, model.config.causal = 5, 0.5, false
    expect.close(changed(ids), compiled(ids), 1e-4)
    expect.close(changed(ids), model(ids))
  end)

  it("follows its config under a forward that does not call its own", function()
    local model = small_model "Llama"
    function model:forward(x) return self.blocks[1](self.tokens(x)) end
    local before = model(ids)
    model.config.rope_base = 5
    assert.is_false(model(ids):allclose(before))
  end)

  it("refuses Transformers' names for its parts and settings", function()
    local model = small_model "Llama"
    expect.error(function() model.lm_head = nn.Linear(32, 40) end, "lm_head", "'head'")
    expect.error(function() model.stop = 3 end, "stop", "'config'")
    local compiled = neap.compile(function(x) return model(x) end)
    model.config.temperature, model.config.name = 2, "mine"
    compiled(ids)
    model.config.rope_theta = 5
    expect.error(function() compiled(ids) end, "rope_theta", "'rope_base'")
    model.config.rope_theta, model.config.eos_token_id = nil, 3
    expect.error(function() model:generate { 1 } end, "eos_token_id", "'stop'")
  end)

  it("gets a mask to a wrapped block in a Sequential, and lets no wrapper drop another", function()
    local model = small_model "Llama"
    local wanted, block = model(ids, mask), model.blocks[1]
    model.blocks[1] = nn.Sequential(function(x) return block(x) end)
    expect.close(wanted, model(ids, mask))
    local attention, x = block.attention, model.tokens(ids)
    block.attention = function(y) return attention(y) end
    expect.error(function() block(x, mask) end, "attention", "ignore the mask")
    expect.error(function() block.mlp(x, mask) end, "takes no mask")
  end)

  it("gives each call's mask and positions to a compiled block", function()
    local model = small_model("Llama"):eval()
    local calls = { {}, { mask = mask }, { mask = ids:ne(2) }, { positions = ids * 3 }, {} }
    local wanted = {}
    for i, options in ipairs(calls) do
      wanted[i] = model(ids, options)
    end
    local block = model.blocks[1]
    model.blocks[1] = neap.compile(function(x) return block(x) end)
    for i, options in ipairs(calls) do
      expect.close(wanted[i], neap.no_grad(model, ids, options), 1e-4)
    end
  end)

  it("keeps documents apart in memory that is linear in the length", function()
    local model, length = small_model("Llama", { layers = 1 }), 4096
    local long = neap.ones({ 1, length }, { dtype = "int64" })
    local options = { documents = long:cumsum(2):floor_divide(50), mask = long:eq(1) }
    local function kept(...)
      collectgarbage()
      local before = neap.memory().live
      local logits = model(long, ...)
      collectgarbage()
      return neap.memory().live - before, logits
    end
    assert.is_true(kept(options) - kept() < length * length / 8)
  end)

  it("refuses arguments that it would not use", function()
    local model = small_model "Llama"
    expect.error(
      function() model(ids, { attention_mask = mask }) end,
      "forward_spec.lua",
      "unknown option"
    )
    expect.error(function() model(ids, nil, mask) end, "argument 3 is one too many")
    expect.error(function() model(ids, ids) end, "mask is int64")
    expect.error(function() model(ids, { mask = mask:narrow(2, 1, 3) }) end, "3 tokens")
    expect.error(function() model(ids, { mask = mask:tile { 2, 1 } }) end, "shape [2, 4]")
    expect.error(function() model(ids, { documents = ids:to "float32" }) end, "integers")
    model.blocks[2] = nn.Identity()
    model(ids, mask)
    model.blocks[1].attention = function(x) return x:cumsum(2) end
    expect.error(function() model(ids, mask) end, "attention", "ignore the mask")
    local forward = model.forward
    function model:forward(x) return forward(self, x) end
    expect.error(function() model(ids, mask) end, "takes no mask")
  end)

  it("says so when its tied head has lost its weight", function()
    local model = small_model "Llama"
    local tokens = model.tokens
    model.tokens = function(x) return tokens(x) end
    expect.error(function() model(ids) end, "set its head")
  end)
end)
