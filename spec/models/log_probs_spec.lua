-- The log-probabilities of chosen tokens are those of the logits, without the memory.
local expect = require "spec.support.expect"
local interpret = require "spec.support.interpret"
local neap = require "neap"
local on_devices = require "spec.support.on_devices"
local small_model = require "spec.support.small_model"

local nn = neap.nn

local VOCAB = 8200 -- so that the CPU takes 256 rows at a time

local Adapter = nn.module "Adapter"
function Adapter:init(inner)
  self.inner, self.gain = inner, nn.parameter(neap.full({}, 2, { device = inner.weight.device }))
end
function Adapter:forward(x)
  self.rows = x:numel() / x:size(-1)
  return self.inner(x):tanh() * self.gain
end

local function freeze(model) (model.head or model.tokens).weight.requires_grad = false end

local function from_logits(model, ids, targets, options)
  return -neap.cross_entropy(model(ids, options), targets, { reduction = "none" })
end

on_devices("log_probs", function(device)
  local function make(class, options)
    options.vocab, options.layers = options.vocab or VOCAB, 1
    return small_model(class, options):to(device)
  end
  local function batch(rows, length, vocab)
    local ids = neap.randint(1, vocab or VOCAB, { rows, length }):to(device)
    return ids, ids:roll(1, 2):masked_fill((ids % 4):eq(0), -100)
  end

  -- The result, then the gradients of a sum with a weight for each token.
  local function outcome(model, find, ids, ...)
    local found, list = find(model, ids, ...), {}
    model:zero_grad();
    (found * (ids % 3 - 0.8)):mean():backward()
    for _, parameter in ipairs(model:parameters()) do
      list[#list + 1] = parameter.grad
    end
    return { found:detach(), unpack(list) }
  end

  local function expect_same(wanted, got, tolerance)
    assert.equal(#wanted, #got)
    for i, x in ipairs(wanted) do
      expect.close(x, got[i], tolerance)
    end
  end

  for name, change in pairs {
    ["a tied head"] = function(model) model.head = nil end,
    ["a frozen head"] = freeze,
    ["a frozen head with a bias"] = function(model)
      model.head.bias = neap.randn(VOCAB):to(device)
      freeze(model)
    end,
    ["a trained bias"] = function(model)
      model.head.bias = nn.parameter(neap.randn(VOCAB):to(device))
      freeze(model)
    end,
    ["a head that takes each token alone"] = function(model)
      model.head = Adapter(model.head)
      model.head.per_token = true
    end,
    ["a head that mixes tokens"] = function(model)
      local head = model.head
      model.head = function(x) return head(x:roll(1, 2)) end
    end,
    ["a hook on the head"] = function(model)
      model.head:register_forward_hook(function(_, _, y) return y:flip(1) end)
    end,
    ["a hook on the model"] = function(model)
      model:register_forward_hook(function(_, _, y) return y / 2 end)
    end,
  } do
    it("gives what the logits do with " .. name, function()
      local model = make("Llama", { tied = false, recompute = true })
      local ids, targets = batch(6, 64)
      local options = { documents = ids:gt(VOCAB / 8):logical_not():cumsum(2), mask = ids:gt(99) }
      local compiled = neap.compile(outcome)
      compiled(model, model.log_probs, ids, targets, options)
      change(model)
      local wanted = outcome(model, from_logits, ids, targets, options)
      assert.same({ "float32", { 6, 64 } }, { wanted[1].dtype, wanted[1].shape })
      expect_same(wanted, outcome(model, model.log_probs, ids, targets, options), 1e-4)
      expect_same(wanted, compiled(model, model.log_probs, ids, targets, options), 1e-4)
      expect.close(wanted[1], neap.no_grad(model.log_probs, model, ids, targets, options), 1e-4)
    end)
  end

  for _, change in ipairs { freeze, function() end } do
    it("is float32 under autocast and recompute", function()
      local model, ids, targets = make("GPT2", {}), batch(6, 64)
      change(model)
      local function mixed(find)
        return function(...) return neap.autocast("bfloat16", neap.recompute, find, ...) end
      end
      local got = outcome(model, mixed(model.log_probs), ids, targets)
      assert.equal("float32", got[1].dtype)
      expect_same(outcome(model, mixed(from_logits), ids, targets), got, 2e-2)
    end)
  end

  it("has a GPU's plan that gives the same", function()
    local model, ids, targets = make("Qwen3", {}), batch(6, 64)
    local options = { documents = ids:lt(VOCAB / 8):cumsum(2), mask = ids:gt(99) }
    local planned = device == "cpu" and interpret(outcome) or neap.compile(outcome)
    for _ = 1, 2 do
      local wanted = outcome(model, from_logits, ids, targets, options)
      expect_same(wanted, planned(model, model.log_probs, ids, targets, options), 1e-4)
      freeze(model)
    end
  end)

  it("is 0 where nothing is chosen, with gradients of 0", function()
    local model, ids = make("Qwen3", { vocab = 40 }), batch(2, 5, 40)
    for _, x in ipairs(outcome(model, model.log_probs, ids, ids * 0 - 100)) do
      assert.equal(0, x:abs():max():item())
    end
  end)
end)

describe("linear_log_probs", function()
  before_each(function() neap.seed(1) end)

  it("has first and second derivatives, with a trained weight or a frozen one", function()
    local x = neap.randn({ 2, 3, 4 }, { dtype = "float64", requires_grad = true })
    local weight = neap.randn({ 5, 4 }, { dtype = "float64" })
    local targets = neap.tensor({ { 1, -100, 5 }, { 2, 2, 3 } }, { dtype = "int32" })
    local function first(a, w) return a:linear_log_probs(w or weight, targets) end
    local function second(a, w)
      return neap.gradients(first(a, w):square():sum(), { a }, { create_graph = true })[1]
    end
    for _, inputs in ipairs { { x }, { x, nn.parameter(weight) } } do
      assert.is_true(neap.gradcheck(first, inputs))
      assert.is_true(neap.gradcheck(second, inputs))
    end
  end)

  it("keeps no logits, and with a frozen weight does two GEMMs", function()
    local rows = 2048
    local x, targets =
      neap.randn({ rows, 8 }, { requires_grad = true }), neap.randint(1, 9, { rows })
    for _, weight in ipairs { neap.randn(VOCAB, 8), nn.parameter(neap.randn(VOCAB, 8)) } do
      collectgarbage()
      local before = neap.memory().live
      local found = x:linear_log_probs(weight, targets)
      assert.is_true(neap.memory().live - before < rows * VOCAB * 4 / 6)
      found:sum():backward()
      local products = 0
      local function step()
        local total = x:linear_log_probs(weight, targets):sum()
        total:backward()
        return total
      end
      for _, row in ipairs(neap.explain(step, {})) do
        products = products + ((row.name:find "linear" or row.name:find "matmul") and 1 or 0)
      end
      assert.equal(weight.requires_grad and 4 * 8 - 1 or 2 * 8, products)
    end
  end)

  it("has a plan that never gathers the pieces' gradients", function()
    local rows, classes = 4096, 50000
    local x, weight = neap.zeros({ rows, 512 }), nn.parameter(neap.zeros(classes, 512))
    local targets = neap.ones({ rows }, { dtype = "int64" })
    local function step() x:linear_log_probs(weight, targets):sum():backward() end
    for _, row in ipairs(neap.explain(step, {})) do
      assert.is_true(row.bytes < rows * classes * 2, row.name)
    end
  end)

  it("takes no rows", function()
    local x = neap.zeros({ 0, 4 }, { requires_grad = true })
    x:linear_log_probs(neap.ones(3, 4), neap.zeros({ 0 }, { dtype = "int64" })):sum():backward()
    assert.same({ 0, 4 }, x.grad.shape)
  end)

  it("refuses targets that do not fit", function()
    local model, ids = small_model "Llama", neap.arange(1, 4):unsqueeze(1)
    expect.error(function() model:log_probs(ids, ids:t()) end, "log_probs_spec.lua", "[4, 1]")
    expect.error(function() model:log_probs(ids, ids:to "float32") end, "integers")
    expect.error(function() model:log_probs(ids, ids - 1) end, "add 1")
    expect.error(function() model:log_probs(ids, ids + 40) end, "41")
    expect.error(function() model:log_probs(ids, ids, { masks = ids }) end, "unknown option")
    expect.error(function() model.log_probs(ids, ids) end, "colon")
    expect.error(function() neap.ones(4, 3):linear_log_probs(neap.ones(5, 2), ids[1]) end, "[5, 2]")
    expect.error(function() neap.ones(3, 2):linear_log_probs(neap.ones(5, 2), ids[1]) end, "[4]")
  end)
end)
