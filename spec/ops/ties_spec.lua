-- Equal inputs give equal bits, wherever they lie.
local core = require "neap.core"
local neap = require "neap"
local on_devices = require "spec.support.on_devices"

local KINDS = { "float32", "float64", "bfloat16" }

local BINARY = "add sub mul div floor_divide remainder fmod pow atan2 maximum minimum hypot swiglu "
  .. "eq ne lt le gt ge logical_and logical_or logical_xor copysign nextafter ldexp straight_through"

local function arity(name)
  if name == "clamp" or name == "swiglu_backward" then return 3 end
  return ((" " .. BINARY .. " "):find(" " .. name .. " ") or name:find "_backward") and 2 or 1
end

local function takes_integers(name) return name:find "^bitwise" or name == "gcd" or name == "lcm" end

local function assert_same(what, x, y)
  assert(x:eq(y):logical_or(x:isnan():logical_and(y:isnan())):all():item(), what .. " differs")
end

on_devices("equal inputs", function(device)
  local function random(kind, ...) return neap.randn({ ... }, { dtype = kind, device = device }) end

  for _, kind in ipairs(KINDS) do
    it("give each elementwise op one result in " .. kind, function()
      for name in pairs(core.in_place) do
        if name ~= "where" and name ~= "copy" and not takes_integers(name) then
          local op, columns, wide, turned = core.ops[name], {}, {}, {}
          for i = 1, arity(name) do
            columns[i] = random(kind, 67, 1) + (name == "acosh" and 2 or 0.5)
            wide[i] = columns[i]:expand(67, 531):contiguous() -- enough for two threads
            turned[i] = wide[i]:t():contiguous():t()
          end
          local wanted = op(unpack(columns))
          assert_same(name, op(unpack(wide)), wanted)
          assert_same(name .. ", transposed,", op(unpack(turned)), wanted)
          for row = 1, 67, 3 do
            local lone, strided = {}, {}
            for i, x in ipairs(wide) do
              lone[i], strided[i] = columns[i][row], x[{ row, { 1, 37, 2 } }]
            end
            assert_same(name .. ", alone,", op(unpack(lone)), wanted[row])
            assert_same(name .. ", strided,", op(unpack(strided)), wanted[row])
          end
          if device == "cpu" then
            local compiled = neap.compile(op)(unpack(wide))
            assert_same(name .. ", compiled,", compiled, compiled:narrow(2, 1, 1))
          end
        end
      end
    end)
  end

  local ROW_OPS = {
    softmax = neap.softmax,
    log_softmax = neap.log_softmax,
    layer_norm = neap.layer_norm,
    rms_norm = neap.rms_norm,
    logsumexp = function(x) return x:logsumexp(2, { keepdim = true }) end,
    std = function(x) return x:std(2, { keepdim = true }) end,
    norm = function(x) return x:norm(2, { keepdim = true }) end,
    cross_entropy = function(x)
      local targets = neap.ones(#x, { dtype = "int64", device = device })
      return x:cross_entropy(targets, { reduction = "none", smoothing = 0.1 })
    end,
  }

  for name, op in pairs(ROW_OPS) do
    it("stay tied in " .. name .. " and its gradient, within a row and between rows", function()
      local function both(x)
        local y = op(x)
        return y:detach(), neap.gradients(y:sin():sum(), { x })[1]
      end
      for _, run in ipairs { both, neap.compile(both) } do
        for _, kind in ipairs(KINDS) do
          for _, width in ipairs { 5, 43 } do
            for _ = 1, 20 do
              local row = random(kind, width)
              row[width] = row[2]
              local x = row:expand(37, width):clone()
              x.requires_grad = true
              for _, y in ipairs { run(x) } do
                assert_same(kind .. ": a row", y, y[1])
                if y:size(-1) == width then assert_same(kind .. ": a tie", y[1][2], y[1][width]) end
              end
            end
          end
        end
      end
    end)
  end
end)

describe("on the CPU, equal rows", function()
  it("stay equal in products and attention", function()
    if not neap.device_name("cpu"):find "avx" then return pending "BLAS makes no such promise" end
    for _, rows in ipairs { 3, 9, 66 } do
      local x, weight = neap.randn(5000):expand(rows, 5000):clone(), neap.randn(7, 5000)
      local y, mixed = x:linear(weight), neap.attention(x / 50, weight, weight)
      assert_same("a product", y, y[1])
      assert_same("attention", mixed, mixed[1])
    end
  end)

  it("stay equal in sums down columns, and in Adam's steps", function()
    for _, kind in ipairs(KINDS) do
      for _ = 1, 20 do
        local x = neap.randn(150, 1, { dtype = kind }):expand(150, 43):clone()
        for _, y in ipairs { x:sum(1), x:norm(1), x:std(1), x:cumsum(1)[-1] } do
          assert_same(kind .. ": a column", y, y[1])
        end
        local weight = neap.nn.parameter(x[1]:clone())
        local opt = neap.optim.AdamW({ weight }, { lr = 0.1 })
        for i = 2, 5 do
          weight.grad = x[i]
          opt:step()
        end
        assert_same(kind .. ": a weight", weight, weight[1])
      end
    end
  end)
end)
