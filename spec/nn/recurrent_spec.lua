local compare = require "spec.support.compare"
local neap = require "neap"
local on_devices = require "spec.support.on_devices"

local nn = neap.nn

local function sigmoid(x) return 1 / (1 + math.exp(-x)) end

local function affine(weight, bias, x)
  local y = bias:totable()
  for i, row in ipairs(weight:totable()) do
    for j, value in ipairs(row) do
      y[i] = y[i] + value * x[j]
    end
  end
  return y
end

-- Unit i's next h and c, from the input's share of each gate and the state's.
local UNITS = {
  LSTM = function(a, b, _, c)
    c = sigmoid(a(2) + b(2)) * c + sigmoid(a(1) + b(1)) * math.tanh(a(3) + b(3))
    return sigmoid(a(4) + b(4)) * math.tanh(c), c
  end,
  GRU = function(a, b, h)
    local update = sigmoid(a(2) + b(2))
    return (1 - update) * math.tanh(a(3) + sigmoid(a(1) + b(1)) * b(3)) + update * h
  end,
}

-- Two bidirectional layers over one sequence, in plain Lua. Leaves the last states in `h` and `c`.
local function reference(net, steps, h, c)
  for depth = 0, 1 do
    local outputs = {}
    for direction, ending in ipairs { "", "_reverse" } do
      local name, pass = "_l" .. depth .. ending, 2 * depth + direction
      for n = 1, #steps do
        local t = direction == 1 and n or #steps + 1 - n
        local a = affine(net["weight_ih" .. name], net["bias_ih" .. name], steps[t])
        local b = affine(net["weight_hh" .. name], net["bias_hh" .. name], h[pass])
        outputs[t] = outputs[t] or {}
        for i = 1, net.hidden_size do
          local function gate_of(list)
            return function(gate) return list[(gate - 1) * net.hidden_size + i] end
          end
          h[pass][i], c[pass][i] =
            UNITS[tostring(net):match "%w+"](gate_of(a), gate_of(b), h[pass][i], c[pass][i])
          table.insert(outputs[t], h[pass][i])
        end
      end
    end
    steps = outputs
  end
  return steps
end

for _, kind in ipairs { "LSTM", "GRU" } do
  on_devices(kind, function(device)
    local wide = { dtype = "float64", device = device }
    local function make(options) return nn[kind](3, 2, options):to(device, "float64") end
    local function state_of(h, c) return kind == "LSTM" and { h, c } or h end
    local function h_of(state) return kind == "LSTM" and state[1] or state end
    local function check(got, wanted) compare.tensors("it", got, neap.tensor(wanted, wide)) end

    it("follows its equations through layers and directions", function()
      local net = make { num_layers = 2, bidirectional = true }
      local x, h, c =
        neap.randn({ 4, 2, 3 }, wide), neap.randn({ 4, 2, 2 }, wide), neap.randn({ 4, 2, 2 }, wide)
      local y, last = net(x, state_of(h, c))
      for n = 1, 2 do
        local plain_h, plain_c = h:select(2, n):totable(), c:select(2, n):totable()
        check(y:select(2, n), reference(net, x:select(2, n):totable(), plain_h, plain_c))
        check(h_of(last):select(2, n), plain_h)
        if kind == "LSTM" then check(last[2]:select(2, n), plain_c) end
      end
    end)

    it("gives the same batch first, for a lone sequence, and in two pieces", function()
      local net, x = make { num_layers = 2, bias = false }, neap.randn({ 70, 2, 3 }, wide)
      local swapped = make { num_layers = 2, bias = false, batch_first = true }
      local y = net(x)
      swapped:load_state_dict(net:state_dict())
      compare.tensors("batch first", swapped(x:transpose(1, 2)):transpose(1, 2), y)
      local head, tail = x:select(2, 2):split { 3, 67 }
      local _, state = net(head)
      assert.same({ 2, 2 }, h_of(state).shape)
      compare.tensors("the rest", net(tail, state), y[{ { 4, 70 }, 2 }])
    end)

    it("has the gradients of finite differences", function()
      local net = make { bidirectional = true }
      local inputs =
        { neap.randn({ 3, 2, 3 }, wide), neap.randn({ 2, 2, 2 }, wide), net.weight_hh_l0:detach() }
      assert.is_true(neap.gradcheck(function(x, h, weight)
        net.weight_hh_l0 = weight
        local y, last = net(x, state_of(h, 2 * h))
        return y + h_of(last):sum()
      end, inputs))
    end)

    it("drops between layers only while training", function()
      local net, x = make { num_layers = 2, dropout = 0.5 }, neap.randn({ 9, 4, 3 }, wide)
      assert.are_not.same(net(x):totable(), net(x):totable())
      assert.same(net:eval()(x):totable(), net(x):totable())
    end)

    it("runs under autocast", function()
      local net, x =
        nn[kind](3, 8, { device = device }), neap.randn({ 5, 2, 3 }, { device = device })
      local y = neap.autocast("bfloat16", net, x)
      compare.tensors("y", y, (net(x)), 2 ^ -5)
      local wanted = neap.gradients(net(x):sum(), { net.weight_hh_l0 })[1]
      compare.tensors(
        "the gradient",
        neap.gradients(y:sum(), { net.weight_hh_l0 })[1],
        wanted,
        2 ^ -4
      )
    end)

    it("refuses an input or a state of the wrong shape", function()
      local net, x, h = make(), neap.ones({ 4, 2, 3 }, wide), neap.ones({ 1, 1, 2 }, wide)
      assert.error_matches(
        function() net(x:narrow(3, 1, 2)) end,
        kind .. ": x has shape %[4, 2, 2%]"
      )
      assert.error_matches(function() net(x:narrow(1, 1, 0)) end, "T above 0")
      assert.error_matches(function() net(x, state_of(h, h)) end, "it must be %[1, 2, 2%]")
      assert.error_matches(
        function() net(x, kind == "LSTM" and h or { h }) end,
        "the state must be"
      )
    end)
  end)
end
