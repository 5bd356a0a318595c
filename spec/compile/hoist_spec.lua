-- The pieces of a long stack are stored by the kernels that make them.
local expect = require "spec.support.expect"
local interpret = require "spec.support.interpret"
local neap = require "neap"

local function states(x, weight)
  local h, all = x[1], {}
  for t, share in ipairs(x:unbind()) do
    h = (neap.linear(h, weight) + share):tanh()
    all[t] = h
  end
  return all
end

describe("a long stack", function()
  for _, case in ipairs { { 9, 1 }, { 70, 2 }, { 131, 3 } } do
    local length, dim = unpack(case)
    it(("of %d along dimension %d has the eager values and gradients"):format(length, dim), function()
      local function run(x, weight, scale)
        local y = neap.stack(states(x, weight), dim) * scale
        return { y, unpack(neap.gradients(y:square():sum(), { x, weight })) }
      end
      local x, weight = neap.randn(length, 3, 8), neap.randn(8, 8) / 4
      x.requires_grad, weight.requires_grad = true, true
      local scale = neap.rand(neap.stack(x:unbind(), dim).shape)
      local wanted = run(x, weight, scale)
      for _, compile in ipairs { neap.compile, interpret } do
        for i, got in ipairs(compile(run)(x, weight, scale)) do
          expect.close(wanted[i], got, 1e-4)
        end
      end
    end)
  end

  it("has a piece as it was when it was stacked, and keeps a later write", function()
    local function run(x)
      local pieces = {}
      for i = 1, 10 do
        pieces[i] = x * i
      end
      pieces[3]:add_(pieces[9])
      local all = neap.stack(pieces)
      pieces[4]:mul_(2)
      all[5]:copy_(pieces[4])
      return all + 1
    end
    local x = neap.randn(4, 5)
    expect.close(run(x), interpret(run)(x))
  end)

  it("takes no launch of its own", function()
    local function run(x, weight) return neap.stack(states(x, weight)):sum() end
    local inputs = { neap.randn(100, 20, 8), neap.randn(8, 8) }
    for _, row in ipairs(neap.explain(run, inputs, { target = "sm_90" })) do
      assert.is_true(not row.name:find "copy" or row.name:find "tanh" and row.bytes < 4096, row.name)
    end
  end)
end)
