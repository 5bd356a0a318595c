-- Tensors of more than 2^31 elements are right on their last row.
local expect = require "spec.support.expect"
local gpu = require "spec.support.gpu"
local neap = require "neap"

-- GPT-2's logits for 43,000 tokens. A rehearsal on the CPU has fewer.
local ROWS, WIDTH = gpu.device == "cpu" and 300 or 43000, 50257

describe("past 2^31 elements #cuda #huge", function()
  if not gpu.device then return pending(gpu.absent) end
  local device = gpu.device

  local function random(dtype, ...)
    return neap.randint(-4, 4, { ... }, { dtype = dtype, device = device })
  end

  local function last_row(x) return x:detach()[{ { -1, -1 } }]:to("cpu"):clone() end

  local function case(title, body)
    for _, dtype in ipairs { "float32", "bfloat16" } do
      it(("%s, in %s"):format(title, dtype), function()
        neap.seed(1)
        neap.scope(body, dtype)
        neap.empty_cache(device)
      end)
    end
  end

  -- Holds the last row of fn(x) to the CPU's fn of the last row of x.
  local function by_rows(x, fn)
    neap.scope(function() expect.close(fn(last_row(x)), last_row(fn(x))) end)
  end

  case("elementwise ops and copies", function(dtype)
    local x, bias = random(dtype, ROWS, WIDTH), random(dtype, WIDTH)
    assert.is_true(last_row(x):abs():max():item() == 4)
    by_rows(x, neap.tanh)
    by_rows(x, function(y) return y + bias:to(y.device) end)
    by_rows(x, function(y) return y:gt(0):where(y, 7) end)
    by_rows(x, function(y) return y:to "float16" end)
    by_rows(x, function(y) return y[{ {}, { 2, -1 } }]:clone() end)
    by_rows(x, function(y) return y:t():clone():t() end)
    by_rows(x, function(y) return neap.cat({ y, y[{ {}, { 1, 7 } }] }, 2) end)
    by_rows(x, neap.compile(function(y) return (y * 2 + 1):tanh() end))
  end)

  case("reductions", function(dtype)
    local x = neap.zeros(ROWS, WIDTH, { dtype = dtype, device = device })
    x[-1] = random(dtype, WIDTH)
    x[{ -1, -1 }] = 9
    by_rows(x, function(y) return y:sum(2) end)
    by_rows(x, function(y) return y:argmax(2) end)
    by_rows(x, neap.softmax)
    by_rows(x, function(y) return y:layer_norm() end)
    expect.close(last_row(x)[1], x:sum(1))
    expect.close(last_row(x):sum(), x:sum())
    assert.same({ 9, ROWS * WIDTH }, { x:max():item(), x:argmax():item() })
  end)

  case("products", function(dtype)
    local h, weight = random(dtype, ROWS, 16), random(dtype, WIDTH, 16)
    by_rows(h, function(y) return y:matmul_bt(weight:to(y.device)) end)
    by_rows(random(dtype, ROWS, WIDTH), function(y) return y:matmul(weight:to(y.device)) end)
  end)

  case("embedding and its gradient", function(dtype)
    local weight = random(dtype, ROWS, WIDTH)
    weight.requires_grad = true
    local rows = neap.embedding({ 1, ROWS, ROWS }, weight)
    expect.close(last_row(weight), last_row(rows))
    rows:sum():backward()
    expect.close(neap.full({ 1, WIDTH }, 2), last_row(weight.grad))
    weight.grad = nil
    local small = random(dtype, 5, WIDTH)
    by_rows(
      neap.randint(1, 5, { ROWS }, { device = device }),
      function(ids) return neap.embedding(ids, small:to(ids.device)) end
    )
  end)

  case("cross_entropy and its gradient", function(dtype)
    local function loss_of(logits, labels)
      logits.requires_grad = true
      local losses = neap.cross_entropy(logits, labels, { reduction = "none" })
      losses:sum():backward()
      return last_row(losses), last_row(logits.grad)
    end
    local logits, labels =
      random(dtype, ROWS, WIDTH), neap.randint(1, WIDTH, { ROWS }, { device = device })
    local wanted_loss, wanted_grad = loss_of(last_row(logits), last_row(labels))
    local loss, grad = loss_of(logits, labels)
    expect.close(wanted_loss, loss)
    expect.close(wanted_grad, grad)
  end)
end)
