local neap = require "neap"

local BIG = 2 ^ 18 -- elements

local function is_freed(x)
  local ok, message = pcall(x.numel, x)
  return not ok and message:find "freed at the end of its scope" ~= nil
end

describe("scope", function()
  before_each(function()
    collectgarbage()
    collectgarbage "stop"
  end)
  after_each(function() collectgarbage "restart" end)

  it("passes arguments and results, nils included", function()
    local function swap(a, b) return b, nil, a, nil end
    assert.same({ 2, nil, 1 }, { neap.scope(swap, 1, 2) })
    assert.equal(4, select("#", neap.scope(swap, 1, 2)))
  end)

  it("frees what was made inside, and nothing older", function()
    local old, inner = neap.ones(3), nil
    local live = neap.memory("cpu").live
    neap.scope(function() inner = neap.ones(BIG) + old[1] end)
    assert.equal(live, neap.memory("cpu").live)
    assert.is_true(is_freed(inner))
    assert.same({ 1, 1, 1 }, old:totable())
  end)

  it("keeps results at any depth, and views of what it frees", function()
    local first, nested = neap.scope(function()
      local loop = { a = { b = { { neap.ones(2) } } }, [neap.zeros(1)] = "key" }
      loop.self = loop
      return neap.arange(1, 4)[2], loop
    end)
    assert.equal(2, first:item())
    assert.same({ 1, 1 }, nested.a.b[1][1]:totable())
    for key in pairs(nested) do
      if neap.is_tensor(key) then assert.equal(0, key:item()) end
    end
  end)

  it("keeps gradients, and what a result needs for its own", function()
    local x, grad = neap.tensor({ 1, 2 }, { requires_grad = true }), nil
    local y = neap.scope(function()
      x:sum():backward()
      grad = x.grad
      return (x * 3):square():sum()
    end)
    assert.same({ 1, 1 }, grad:totable())
    y:backward()
    assert.same({ 19, 37 }, x.grad:totable())
  end)

  it("leaves the result of an inner scope to the outer one", function()
    local inner
    neap.scope(function()
      inner = neap.scope(neap.ones, 2)
      assert.equal(2, inner:sum():item())
    end)
    assert.is_true(is_freed(inner))
  end)

  it("frees a module's temporaries, and keeps its fields", function()
    local Net, temporary = neap.nn.module "Net", nil
    function Net:forward(x)
      temporary, self.cache = x + 1, { x * 2 }
      return temporary * 3
    end
    local net = Net()
    assert.equal(6, neap.scope(net, neap.ones(1)):item())
    assert.is_true(is_freed(temporary))
    assert.equal(2, net.cache[1]:item())
  end)

  it("trains to the same weights, in constant memory", function()
    local function train(call)
      neap.seed(1)
      local model, lives = neap.nn.Linear(8, 8), {}
      local opt = neap.optim.AdamW(model:parameters(), { lr = 0.1 })
      for i = 1, 4 do
        call(function()
          opt:zero_grad()
          local x = neap.randn(64, 8)
          neap.recompute(function() return model(x):tanh():square() end):sum():backward()
          opt:step()
        end)
        lives[i] = neap.memory("cpu").live
      end
      return model.weight:totable(), lives
    end
    local weights, lives = train(neap.scope)
    assert.equal(lives[1], lives[4])
    assert.same(train(function(fn) fn() end), weights)
  end)

  it("frees after an error, and raises the same value", function()
    local inner
    local ok, problem = pcall(neap.scope, function()
      inner = neap.ones(2)
      error { tensor = inner * 5 }
    end)
    assert.is_false(ok)
    assert.same({ 5, 5 }, problem.tensor:totable())
    assert.is_true(is_freed(inner))
  end)

  it("leaves alone what is made while its coroutine is suspended", function()
    local resume = coroutine.wrap(function() neap.scope(coroutine.yield) end)
    resume()
    local outside = neap.ones(1)
    resume()
    assert.equal(1, outside:item())
  end)

  it("never lets a freed tensor stand for a newer one", function()
    local inner
    neap.scope(function() inner = neap.ones(2) end)
    local newer = {}
    for i = 1, 1000 do
      newer[i] = neap.zeros(2)
    end
    assert.is_true(is_freed(inner))
    inner = nil -- luacheck: ignore 311
    collectgarbage()
    for _, x in ipairs(newer) do
      assert.same({ 0, 0 }, x:totable())
    end
  end)

  it("refuses a collected tensor that a finalizer brought back", function()
    local revived
    coroutine.wrap(function()
      local x = neap.ones(2)
      getmetatable(newproxy(true)).__gc = function() revived = x end
    end)()
    for _ = 1, 3 do
      collectgarbage()
    end
    local newer = neap.zeros(2)
    assert.is_true(is_freed(revived))
    assert.same({ 0, 0 }, newer:totable())
  end)

  it("needs a function", function()
    assert.error_matches(function() neap.scope(3) end, "scope: fn must be a function, not 3")
  end)
end)
