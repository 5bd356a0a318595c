-- A compiled function follows the Lua state that it reads, and leaves what it assigns.
local neap = require "neap"
local on_devices = require "spec.support.on_devices"
local process = require "spec.support.process"
local replays = require "spec.support.replays"

local nn, optim = neap.nn, neap.optim
local compare, quietly = replays.compare, replays.quietly

on_devices("compile and Lua's state", function(device)
  local on = { device = device }
  local function ramp(kind) return neap.arange(1, 6, on):to(kind or "float32") end

  describe("records again after a change to", function()
    -- Each gives a function of x, and a change.
    local cases = {}
    cases["an upvalue behind a field, a metatable and two closures"] = function()
      local name = "tanh"
      local function inner(x) return x[name](x) end
      local object = setmetatable({}, { __index = { parts = { function(x) return inner(x) end } } })
      return function(x) return object.parts[1](x) end, function() name = "exp" end
    end
    cases["a global"] = function()
      local globals = { factor = 2 }
      return setfenv(assert(loadstring "return ... * factor"), globals),
        function() globals.factor = 3 end
    end
    cases["a key that was absent"] = function()
      local config = { nested = {} }
      return function(x) return x + (config.nested.shift or 0) end, function()
        config.nested.shift = 1
      end
    end
    cases["the keys of a table"] = function()
      local terms = { a = 1 }
      return function(x)
        for _, term in pairs(terms) do
          x = x + term
        end
        return x
      end, function() terms.b = 2 end
    end
    cases["a list that an op reads"] = function()
      local parts, shape = { ramp() }, { -1, 2 }
      return function(x) return neap.cat(parts, 1):reshape(shape) * x[2] end, function()
        parts[2], shape[2] = ramp(), 3
      end
    end
    cases["a metatable"] = function()
      local object = setmetatable({}, { __call = function(_, x) return x + 1 end })
      return function(x) return object(x) end, function()
        setmetatable(object, { __call = function(_, x) return x * 5 end })
      end
    end
    cases["a class's method"] = function()
      local Layer = nn.module "Layer"
      function Layer.forward(_, x) return x + 1 end
      return Layer(), function()
        function Layer.forward(_, x) return x * 4 end
      end
    end
    cases["one layer's forward"] = function()
      local model = nn.Sequential { nn.Tanh(), nn.ReLU() }
      return model, function()
        model[2].forward = function(_, x) return -x end
      end
    end
    for name, change in pairs {
      appended = function(model) model[4] = nn.Tanh() end,
      removed = function(model) table.remove(model) end,
      swapped = function(model)
        model[1], model[3] = model[3], model[1]
      end,
      ["given another weight"] = function(model) model[1].weight = nn.parameter(neap.eye(6, on)) end,
      ["left without a bias"] = function(model) model[3].bias = nil end,
      ["given another eps"] = function(model) model[2].eps = 3 end,
    } do
      cases["a layer that is " .. name] = function()
        local model = nn.Sequential { nn.Linear(6, 6, on), nn.RMSNorm(6, on), nn.Linear(6, 6, on) }
        return model, function() change(model) end
      end
    end
    cases["the parameters of a module"] = function()
      local model, spare = nn.Sequential { nn.Linear(2, 2, on) }, nn.Linear(2, 3, on)
      model.adapters = {}
      return function(x)
        for _, parameter in ipairs(model:parameters()) do
          x = x + parameter:sum()
        end
        return x
      end, function() model.adapters[1] = spare end
    end
    cases["what a custom op and a recomputation read"] = function()
      local config, w = { forward = 2, backward = 3 }, nn.parameter(ramp())
      local op = neap.custom {
        forward = function(x) return x * config.forward end,
        backward = function(g) return g * config.backward end,
      }
      return function(x)
        w.grad = nil
        neap.recompute(function() return op(w * x):square() end):sum():backward()
        return w.grad
      end, function() config.backward = 7 end
    end
    cases["what another compiled function reads"] = function()
      local factor = 2
      local inner = neap.compile(function(x) return x * factor end)
      return function(x) return inner(x) + 1 end, function() factor = 5 end
    end
    cases["an element of an FFI array"] = function()
      local array = require("ffi").new("double[2]", 1, 2)
      return function(x) return x * array[1] end, function() array[1] = 9 end
    end
    for name, case in pairs(cases) do
      it(name, function()
        local runs = compare(6, function()
          local fn, change = case()
          return fn,
            function(i)
              if i == 4 then change() end
              return ramp() * i
            end
        end)
        assert.equal(2, runs)
      end)
    end
  end)

  it("does not record for what it can reach and does not read", function()
    local runs = compare(8, function()
      local model = nn.Sequential { nn.Linear(6, 2, on) }
      local run = { model = model, step = 0, log = {}, opt = optim.SGD(model:parameters()) }
      model.history = {}
      return function(x)
        run.model:zero_grad()
        local loss = run.model(x):exp():sum():log()
        loss:backward()
        run.opt:step()
        return loss
      end, function(i)
        run.step, run.log[i], model.history[i], model.note = i, i, { loss = ramp() }, "at " .. i
        collectgarbage()
        return ramp()
      end
    end)
    assert.equal(1, runs)
  end)

  describe("makes an input of a number that changes", function()
    for name, formula in pairs {
      arithmetic = function(x, n) return x * n + (1 - n) / x - n ^ x % 3 end,
      ["math's functions"] = function(x, n) return x * math.min(1, math.cos(n) ^ 2) end,
      comparisons = function(x, n) return x:gt(n):where(x, n) + x:ge(n + 0.6) end,
      ["a mask"] = function(x, n) return x:gt(2) * n end,
      ["a range"] = function(x, n)
        return x + neap.arange(math.floor(2 * n), math.floor(2 * n) + 5, on)
      end,
      bounds = function(x, n) return x:clamp(n, n + 1):maximum(n + 0.5) end,
      ["a tensor of no dimensions"] = function(x, n) return x[2] * n end,
      ["writes in place"] = function(x, n) return x:clone():mul_(n):masked_fill_(x:gt(4), n) end,
      ["new tensors"] = function(x, n)
        return x:full_like(n + 9) + neap.tensor({ 1, n }, on):sum() + neap.tensor(n, on)
      end,
    } do
      for _, kind in ipairs { "float32", "bfloat16", "float64", "int32" } do
        if kind ~= "int32" or name == "comparisons" or name:find "math" or name:find "no dim" then
          it(("in %s, beside %s"):format(name, kind), function()
            local runs = compare(8, function()
              local config = {}
              return function(x) return formula(x, config.n) end, function(i)
                config.n = i * 0.5 - 0.2
                return ramp(kind)
              end
            end)
            assert.equal(2, runs)
          end)
        end
      end
    end

    it("and keeps integers whole", function()
      local runs = compare(9, function()
        return function(n) return ramp "int32" * n + ramp("int32")[1] * n end, function(i)
          return i < 7 and i or i + 0.5
        end
      end)
      assert.equal(3, runs)
    end)

    it("through gradients, dropout and rope", function()
      local runs = compare(8, function()
        local w, drop, step = nn.parameter(neap.randn({ 5, 6 }, on)), nn.Dropout(), 0
        return function()
          w.grad = nil
          local y = drop(w / (1 + step)):rope { offset = step }
          y:square():sum():backward()
          return w.grad + y
        end, function(i)
          step, drop.p = i, i / 10
        end
      end)
      assert.equal(2, runs)
    end)

    it("in the position of a slice, and the length of a cache", function()
      local runs = compare(7, function()
        local tokens, keys, at = neap.randn({ 8, 4 }, on), neap.randn({ 8, 4 }, on), 0
        return function()
          local q = tokens:narrow(1, at, 1) + tokens[at + 1]
          return neap.attention(q, keys, keys, { length = at })
        end, function(i) at = i end
      end)
      assert.equal(2, runs)
    end)

    it("and writes through such a slice", function()
      compare(6, function()
        local rows = neap.zeros({ 6, 2 }, on)
        return function(i)
          rows[i] = i
          return rows * 2
        end, function(i) return i end
      end)
    end)

    it("in a key", function()
      local runs = compare(8, function()
        local data, at = {}, 0
        for i = 1, 8 do
          data[i] = { x = ramp() + i, weight = 1 / i }
        end
        return function() return data[at].x * data[at].weight end, function(i) at = i end
      end)
      assert.equal(2, runs)
    end)

    it("and records once for each branch and shape that it decides", function()
      local runs = compare(20, function()
        local step = 0
        return function(x)
          x = x:narrow(1, 1, 2 + math.floor(step / 11))
          return step < 6 and x * (step / 6) or x + step
        end, function(i)
          step = i
          return ramp()
        end
      end)
      assert.equal(4, runs)
    end)

    for name, schedule in pairs {
      SGD = function(opt, t) opt.momentum = 0.5 + t end,
      Muon = function(opt, t) opt.groups[1].momentum = 0.5 + t end,
      RMSprop = function(opt, t) opt.alpha = 0.5 + t end,
      Adam = function(opt, t) opt.weight_decay = t end,
      AdamW = function(opt, t)
        opt.betas, opt.weight_decay = { 0.5 + t, 0.99 }, t
      end,
    } do
      it("in the options of " .. name, function()
        local runs = compare(10, function()
          local w = nn.parameter(neap.randn({ 3, 6 }, { device = device, dtype = "float64" }))
          local opt = optim[name] { w }
          return function(limit)
            opt:zero_grad()
            w:sin():sum():backward()
            optim.clip_grad_norm({ w }, limit)
            opt:step()
            return w
          end, function(i)
            opt.lr = 0.1 / i
            schedule(opt, i / 40)
            return i / 2
          end
        end)
        assert.is_true(runs <= 3, runs)
      end)
    end

    it("and still checks it", function()
      local w = nn.parameter(ramp())
      local opt = optim.SGD { w }
      local step = neap.compile(function()
        w:sum():backward()
        opt:step()
      end)
      step()
      step()
      opt.lr = -1
      assert.matches(
        "state_spec.lua:%d+: SGD: lr must be a number, 0 or more",
        select(2, pcall(step))
      )
    end)
  end)

  describe("leaves", function()
    it("tensors in fields, upvalues, new tables and the tables that it is given", function()
      local runs = compare(8, function()
        local total, model, given = ramp(), nn.Identity(), { mean = ramp() }
        model.state = { ramp(), ramp() }
        return function(state)
          local h, c = unpack(model.state)
          model.state, total = { (h + c):tanh(), h }, total + c
          state.mean = state.mean * 0.5 + total
          return state.mean + model.state[1]
        end, function(i)
          if i == 5 then total = total * 2 + given.mean end
          return given
        end
      end)
      assert.equal(1, runs)
    end)

    it("a tensor for each call in a list", function()
      local losses, runs = {}, 0
      local f = neap.compile(function(x)
        runs = runs + 1
        losses[#losses + 1] = x:sum()
        table.insert(losses, x:max())
      end)
      for i = 1, 3 do
        quietly(f, ramp() * i)
      end
      assert.same({ 21, 6, 42, 12, 63, 18 }, neap.stack(losses):totable())
      assert.equal(1, runs)
    end)

    it("the numbers that it counts and uses", function()
      local runs = compare(8, function()
        local w, t = nn.parameter(ramp()), 0
        local opt = optim.SGD { w }
        return function()
          t = t + 1
          opt.lr = 0.1 / t
          opt:zero_grad()
          w:square():sum():backward()
          opt:step()
          return w / (1 - 0.9 ^ t)
        end, function(i)
          if i == 5 then t = 1 end
        end
      end)
      assert.equal(1, runs)
    end)

    it("a module's count, and a setting", function()
      local model, config = nn.Identity(), {}
      model.calls = 0
      local f = neap.compile(function(x)
        model.calls, config.mode = model.calls + 1, "seen"
        return x + 1
      end)
      for i = 1, 4 do
        config.mode = nil
        f(ramp())
        assert.same({ i, "seen" }, { model.calls, config.mode })
      end
    end)

    it("a count that only another compiled function uses", function()
      local steps = 0
      local count = neap.compile(function() steps = steps + 1 end)
      local use = neap.compile(function(x) return x * steps end)
      for i = 1, 4 do
        for _ = 1, 3 do
          quietly(count)
        end
        assert.equal(3 * i, use(ramp()):item(1))
      end
    end)

    it("nothing, if it fails", function()
      local state = { x = ramp(), n = 1 }
      local x = state.x
      local f = neap.compile(function()
        state.x, state.n, state.new = state.x + 1, 2, true
        return state.missing.field
      end)
      assert.matches("state_spec.lua:%d+: attempt to index field 'missing'", select(2, pcall(f)))
      assert.same({ x = x, n = 1 }, state)
    end)
  end)

  describe("runs for real, and says so once, if it", function()
    local cases = {}
    cases["writes in place to a tensor that lasts"] = function()
      local w, state = nn.parameter(ramp()), neap.zeros({ 2, 6 }, on)
      return function(i)
        w.grad = nil
        state[1]:copy_(state[1] * 0.5 + w * i)
        state:sum():backward(nil, { retain_graph = true })
        return w.grad
      end, function(i) return i end
    end
    cases["stores a tensor that requires a gradient"] = function()
      local w, state = nn.parameter(ramp() / 9), ramp()
      return function()
        w.grad, state = nil, (state * w):tanh()
        state:sum():backward(nil, { retain_graph = true })
        return w.grad
      end
    end
    cases["calls math.random"] = function()
      math.randomseed(1)
      return function() return ramp() * math.random() end
    end
    cases["resumes a coroutine"] = function()
      local batches = coroutine.wrap(function()
        for i = 1, 9 do
          coroutine.yield(ramp() * i)
        end
      end)
      return function() return batches() + 1 end
    end
    for reason, case in pairs(cases) do
      it(reason, function()
        local _, warning = compare(5, case)
        assert.equal(1, select(2, warning:gsub("runs without compiling, as it", "")))
      end)
    end
  end)

  it("builds a layer in its first call, and is compiled from the second", function()
    local runs = compare(6, function()
      local layer
      return function()
        layer = layer or nn.Linear(6, 2, on)
        return nn.Tanh()(layer(ramp()))
      end
    end)
    assert.is_true(runs <= 3, runs)
  end)

  it("tells apart tables that are one from those that are alike", function()
    compare(6, function()
      local kept = { x = ramp() }
      return function(a, b)
        a.x = a.x + 1
        return b.x + kept.x
      end, function(i)
        local new = { x = ramp() }
        return i % 3 == 0 and kept or new, i % 2 == 0 and new or { x = ramp() }
      end
    end)
  end)

  it("lets go of a replaced weight", function()
    local output = process.run {
      "-e",
      ([[
        local neap = require "neap"
        local on = { device = %q }
        local layer, x = neap.nn.Linear(512, 512, on), neap.ones({ 512 }, on)
        local f = neap.compile(layer)
        for _ = 1, 8 do
          layer.weight = neap.nn.parameter(neap.zeros({ 512, 512 }, on))
          f(x)
        end
        for _ = 1, 3 do collectgarbage() end
        print(math.floor(neap.memory(on.device).live / 2 ^ 20) .. " MiB", f(x):numel())]]):format(
        device
      ),
    }
    assert.matches("^[123] MiB", output) -- the code that LuaJIT has compiled may hold one or two
  end)
end)
