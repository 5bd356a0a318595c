-- A compiled function is right, or it refuses.
local on_devices = require "spec.support.on_devices"
local neap = require "neap"

local nn, optim = neap.nn, neap.optim

local function assert_near(wanted, got, tolerance)
  local off = (got:detach() - wanted:detach()):abs():max():item()
  assert(off <= (tolerance or 1e-5), ("off by %g"):format(off))
end

---Compiles `fn`, and also gives a function that says how often its Lua has run.
local function counted(fn)
  local runs = { 0 }
  local compiled = neap.compile(function(...)
    runs[1] = runs[1] + 1
    return fn(...)
  end)
  return compiled, function() return runs[1] end
end

on_devices("compile", function(device)
  local on = { device = device }
  local function leaf(...)
    local x = neap.randn({ ... }, on)
    x.requires_grad = true
    return x
  end

  it("runs its Lua once, on any values, and keeps every result", function()
    local f, runs = counted(
      function(x, options) return { twice = x * options.factor }, "text", nil end
    )
    local results, rows = {}, neap.arange(1, 15, on):view(5, 3)
    for i = 1, 5 do
      results[i] = f(rows[i], { factor = 2 }).twice
    end
    assert.same((rows * 2):totable(), neap.stack(results):totable())
    assert.equal(1, runs())
    assert.equal(3, select("#", f(rows[1], { factor = 3 })))
    assert.equal(2, runs())
  end)

  it("writes a large result where it stays, with no second place for it", function()
    local f = neap.compile(function(x)
      local doubled = x:cumsum(1) * 2
      return doubled:outer(doubled), doubled
    end)
    local results, x = {}, neap.ones({ 3000 }, on)
    collectgarbage()
    local before = neap.memory(device).live
    for i = 1, 4 do
      results[i] = { f(x * i) }
    end
    assert.is_true(neap.memory(device).live - before < 4.5 * 3000 ^ 2 * 4)
    for i, result in ipairs(results) do
      assert.same({ 24 * i * i, 4 * i }, { result[1]:item(2, 3), result[2]:item(2) })
    end
  end)

  it("writes to its arguments and to tensors that it can reach, once a call", function()
    local total, rows = neap.zeros({ 3 }, on), neap.ones({ 2, 3 }, on)
    local f = neap.compile(function(x)
      total:add_(x:mul_(2))
      return x[2], neap.tensor({ 1, 2 }, on):add_(1)
    end)
    for _ = 1, 3 do
      assert.same({ 2, 3 }, select(2, f(rows[2])):totable())
    end
    f(rows[1]):fill_(9) -- a view of the argument
    assert.same({ { 2, 9, 2 }, { 8, 8, 8 } }, rows:totable())
    assert.same({ 16, 16, 16 }, total:totable())
  end)

  it("sees through arguments that share memory", function()
    local kept = neap.ones({ 2 }, on)
    local f = neap.compile(function(x, y) return x:add_(1) + y + kept end)
    local function ones() return neap.ones({ 2 }, on) end
    assert.same({ 4, 4 }, f(ones(), ones()):totable())
    local both = ones()
    assert.same({ 5, 5 }, f(both, both):totable())
    assert.same({ 5, 5 }, f(kept, ones()):totable())
    assert.same({ 5, 5 }, f(ones(), ones()):totable())
  end)

  it("gives its arguments their gradients, and adds to those that they had", function()
    local f, runs = counted(function(x) x:square():sum():backward() end)
    for _ = 1, 3 do
      local x = leaf(4)
      for times = 1, 3 do
        f(x)
        assert_near(2 * times * x, x.grad)
      end
    end
    assert.equal(2, runs())
  end)

  it("steps a parameter that is also an argument", function()
    local p = leaf(3)
    local before, opt = p:detach():clone(), optim.SGD({ p }, { lr = 0.25 })
    local f = neap.compile(function(x)
      opt:zero_grad()
      x:square():sum():backward()
      opt:step()
    end)
    f(p)
    f(p)
    assert_near(before / 4, p)
  end)

  it("leaves clipped gradients, and does not overwrite one that is kept", function()
    local p, kept = leaf(40), {}
    local opt = optim.AdamW { p }
    local f = neap.compile(function(x)
      opt:zero_grad();
      (p * x):sum():backward()
      optim.clip_grad_norm({ p }, 2)
      opt:step()
    end)
    for i = 1, 4 do
      kept[i] = { x = neap.randn({ 40 }, on) }
      f(kept[i].x)
      kept[i].grad = p.grad
    end
    for _, each in ipairs(kept) do
      assert_near(2 * each.x / each.x:norm(), each.grad)
    end
  end)

  it("follows a module's mode, and a replaced, changed or frozen parameter", function()
    local model = nn.Sequential { nn.Linear(3, 50, on), nn.Dropout(0.5) }
    local x, layer = neap.ones({ 3 }, on), model:modules()[2]
    local f, runs = counted(function(input)
      local y = model(input)
      model:zero_grad()
      y:sum():backward()
      return y
    end)
    assert.is_true(f(x):eq(0):any():item())
    model:eval()
    assert_near(model(x), f(x))
    layer.weight = nn.parameter(neap.randn({ 50, 3 }, on))
    assert_near(model(x), f(x))
    neap.no_grad(neap.mul_, layer.weight, 3)
    assert_near(model(x), f(x))
    assert.equal(3, runs())
    layer.bias.requires_grad = false
    f(x)
    assert.is_nil(layer.bias.grad)
    assert.equal(4, runs())
  end)

  it("follows a replaced tensor in a table", function()
    local weights = { neap.ones({ 2 }, on) }
    local f = neap.compile(function(x) return x * weights[1] end)
    f(weights[1] * 2)
    weights[1] = weights[1] * 5
    assert.same({ 25, 25 }, f(weights[1]:clone()):totable())
  end)

  for name, options in pairs {
    AdamW = {},
    SGD = { momentum = 0.9, dampening = 0.1 },
    RMSprop = {},
    Muon = {},
  } do
    it("follows the rate, options and loaded state of " .. name, function()
      local function train(prepare)
        neap.seed(1)
        local p, x = leaf(4, 6), neap.randn({ 5, 6 }, on)
        local opt, saved = optim[name]({ p }, options), nil
        local step = prepare(function()
          opt:zero_grad()
          neap.autocast("bfloat16", neap.linear, x, p):to("float32"):square():sum():backward()
          opt:step()
        end)
        for i = 1, 9 do
          opt.lr = 0.01 / i
          step()
          saved = saved or opt:state_dict()
          if i == 3 then opt.weight_decay = 0.5 end
          if i == 5 then opt:load_state_dict(saved) end
          if i == 7 then neap.no_grad(neap.neg_, p) end
        end
        return p
      end
      assert_near(train(function(fn) return fn end), train(neap.compile), 2e-4)
    end)
  end

  for _, case in ipairs { { "GPT2", context = 16 }, { "Qwen3", kv_heads = 1, recompute = true } } do
    it(
      ("gives %s's eager losses over 200 steps, with a schedule and dropout"):format(case[1]),
      function()
        local function train(prepare)
          neap.seed(1)
          local config =
            { vocab = 24, layers = 1, width = 32, heads = 2, dropout = 0.1, device = device }
          config.context, config.kv_heads, config.recompute =
            case.context, case.kv_heads, case.recompute
          local model, tokens = neap.models[case[1]](config), neap.arange(1, 500) % 23 + 1
          local opt, rate =
            optim.AdamW(model:parameters()), optim.cosine_schedule(3e-3, 200, { warmup = 20 })
          local step = prepare(function(ids, targets)
            local logits =
              neap.autocast(device == "cpu" and "float32" or "bfloat16", model, ids:to(device))
            local loss = logits:cross_entropy(targets:to(device))
            opt:zero_grad()
            loss:backward()
            optim.clip_grad_norm(model:parameters(), 1)
            opt:step()
            return loss:detach()
          end)
          local losses = {}
          for i = 1, 200 do
            opt.lr = rate(i)
            losses[i] = step(neap.data.windows(tokens, 4, 16))
          end
          return neap.stack(losses)
        end
        local eager = train(function(fn) return fn end)
        assert.is_true(eager[200]:item() < eager[1]:item() / 4)
        assert_near(eager, train(neap.compile), device == "cpu" and 1e-4 or 1e-2)
      end
    )
  end

  it("draws what the eager function would, and seeds where it would", function()
    local function draw() return neap.rand({ 3 }, on) + neap.randn({ 3 }, on) end
    local function seeded()
      local first = draw()
      neap.seed(9)
      return first + draw()
    end
    local function sequence(f, g)
      neap.seed(4)
      return neap.stack { f(), draw(), f(), g(), f(), g(), draw() }
    end
    assert_near(sequence(draw, seeded), sequence(neap.compile(draw), neap.compile(seeded)))
  end)

  it("reports a bad index, and leaves the weights alone", function()
    local p = leaf(5, 2)
    local opt = optim.AdamW { p }
    local f = neap.compile(function(ids)
      opt:zero_grad()
      neap.embedding(ids, p):sum():backward()
      opt:step()
    end)
    local function call(id)
      f(neap.tensor({ id }, { dtype = "int64", device = device }))
      neap.synchronize()
    end
    call(1)
    call(2)
    local before = p:detach():clone()
    assert.error_matches(function() call(6) end, "embedding.*index 6 is outside 1%.%.5")
    assert_near(before, p, 0)
    call(3)
  end)

  it("refuses what a replay would get wrong, and changes nothing", function()
    local p, kept = leaf(3), setmetatable({}, { __mode = "k" })
    local before, opt = p:detach():clone(), optim.AdamW({ p }, { lr = 0.5 })
    local function refuses(pattern, fn) assert.error_matches(neap.compile(fn), pattern) end
    refuses("compile cannot read a value", function()
      p:sum():backward()
      opt:step()
      return p[1]:item()
    end)
    refuses("compile cannot read a value", function() return p[p:gt(0)] end)
    refuses("compile cannot read a value", function()
      opt.lr = 1
      return p:totable()
    end)
    assert.same({ 0.5 }, { opt.lr, p.grad })
    assert_near(before, p, 0)

    collectgarbage "stop"
    local y = neap.compile(function()
      kept[p + 1] = true
      return p * 2
    end)()
    local stale = next(kept) --[[@as Tensor]]
    collectgarbage "restart"
    assert.error_matches(
      function() return stale:totable() end,
      "inside a function given to compile"
    )
    assert.error_matches(
      function() (y + p):sum():backward() end,
      "out of a function given to compile"
    )
    local inner = neap.compile(function(x) x:sum():backward() end)
    assert.error_matches(function() inner(p * 2) end, "out of a function given to compile")
  end)

  it("runs inside another, and under detect_nan", function()
    local root = neap.compile(function(x) return x:sqrt() end)
    assert.same(
      { 3 },
      neap.compile(function(x) return root(x) + 1 end)(neap.full({ 1 }, 4, on)):totable()
    )
    assert.error_matches(function() neap.detect_nan(root, neap.full({ 1 }, -4, on)) end, "sqrt")
  end)

  it("warns once when it keeps recording, and keeps few recordings", function()
    local process = require "spec.support.process"
    local output = process.run {
      "-e",
      ([[
        local neap = require "neap"
        local runs, x = { 0 }, neap.ones({ 1 }, { device = %q })
        local f = neap.compile(function(n) runs[1] = runs[1] + 1; return x:expand(n):sum() end)
        for n = 1, 40 do assert(f(n):item() == n) end
        f(40); f(1); print("runs " .. runs[1])]]):format(device),
    }
    assert.equal(1, select(2, output:gsub("has been recorded", "")), output)
    assert.matches("runs 41", output)
  end)

  it("is profiled by kernel", function()
    local x, lines, real_print = neap.randn({ 32, 16 }, on), {}, _G.print
    local f = neap.compile(function() return x:matmul_bt(x) end)
    _G.print = function(line) lines[#lines + 1] = line end
    local ok, rows = pcall(neap.profile, f)
    _G.print = real_print
    assert(ok, rows)
    table.sort(rows, function(a, b) return a.operations > b.operations end)
    assert.same(
      { 1, 2 * 32 * 16 * 32, 4 * (2 * 32 * 16 + 32 * 32) },
      { rows[1].calls, rows[1].operations, rows[1].bytes }
    )
    assert.matches("GFLOP/s.*linear 32 x 16 x 32", table.concat(lines, "\n"))
  end)
end)
