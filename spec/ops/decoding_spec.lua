-- The two primitives of a decoding step.
local compare = require "spec.support.compare"
local core = require "neap.core"
local expect = require "spec.support.expect"
local interpret = require "spec.support.interpret"
local neap = require "neap"
local on_devices = require "spec.support.on_devices"

local function integers(list, device) return neap.tensor(list, { dtype = "int64", device = device }) end

local function tickets_on(device) return neap.zeros({ 1024 }, { dtype = "int32", device = device }) end

-- A cache whose unused places hold NaN, and what appending to it must give.
local function new_case(c)
  local function random(...) return neap.randn(...):to(c.dtype) end
  local rows, most = #c.lengths, math.ceil(math.max(unpack(c.lengths)) / 32) + 1
  local case = { q = random(rows, c.heads, 1, c.width), wanted = {} }
  case.k, case.v = random(rows, c.shared, 1, c.width), random(rows, c.shared, 1, c.width)
  local shape =
    { c.is_paged and 1 or rows, c.shared, (c.is_paged and rows or 1) * most * 32, c.width }
  local pages = neap.randperm(rows * most):view(most, rows):t()
  case.keys, case.values = neap.full(shape, 0 / 0):to(c.dtype), neap.full(shape, 0 / 0):to(c.dtype)
  case.keys_after, case.values_after = case.keys:clone(), case.values:clone()
  case.mask = c.masked and neap.rand(rows, c.masked, 1, most * 32):lt(0.6) or nil
  for row, length in ipairs(c.lengths) do
    local places, own = neap.arange(1, length), {}
    if c.is_paged then
      places = ((pages[row]:unsqueeze(2) - 1) * 32 + neap.arange(1, 32))
        :view(-1)
        :narrow(1, 1, length)
    end
    for name, new in pairs { keys = case.k, values = case.v } do
      local old, at = random(c.shared, length - 1, c.width), c.is_paged and 1 or row
      own[name] = neap.cat({ old, new[row] }, 2)
      case[name][at]:index_copy_(2, places:narrow(1, 1, length - 1), old)
      case[name .. "_after"][at]:index_copy_(2, places, own[name])
    end
    local mask = case.mask and case.mask[row]:narrow(3, 1, length)
    local options = { window = c.window, softcap = c.softcap, mask = mask }
    case.wanted[row] = neap.attention(
      case.q[row]:to "float64",
      own.keys:to "float64",
      own.values:to "float64",
      options
    )
  end
  case.wanted, case.pages = neap.stack(case.wanted), c.is_paged and pages or nil
  case.lengths = integers(c.is_paged and c.lengths or { c.lengths[1] })
  return case
end

local function check_append(c, device, wrap)
  local case, on, tickets = new_case(c), {}, tickets_on(device)
  for name, x in pairs(case) do
    on[name] = x:to(device)
  end
  local mask = on.mask and on.mask:expand(#on.q, c.heads, 1, on.keys:size(3))
  local scale, window, cap = 1 / math.sqrt(c.width), c.window or 0, c.softcap or 0
  local step = wrap(function()
    local q, k = -on.q:neg(), on.k * 1 -- for a compiled step to make
    local where = { on.lengths, mask, on.pages, k, on.v, tickets, scale, window, cap }
    return core.ops.attention_append(q, on.keys, on.values, unpack(where, 1, 9))
  end)
  for _ = 1, 3 do
    expect.close(case.wanted, step():to "cpu")
  end
  compare.tensors("the keys", on.keys:to "cpu", case.keys_after, 0)
  compare.tensors("the values", on.values:to "cpu", case.values_after, 0)
  assert.equal(0, tickets:abs():max():item())
end

local function as_it_is(fn) return fn end

-- stylua: ignore
local SMALL = {
  { lengths = { 70, 32, 1 }, is_paged = true, heads = 6, shared = 2, width = 24, dtype = "float32" },
  { lengths = { 70, 33 }, is_paged = true, heads = 2, shared = 2, width = 8, dtype = "bfloat16", window = 38, softcap = 1.5 },
  { lengths = { 45, 45 }, heads = 4, shared = 1, width = 64, dtype = "float16", masked = 1, window = 5 },
  { lengths = { 9 }, heads = 4, shared = 2, width = 16, dtype = "float32", masked = 4 },
}
-- stylua: ignore
local LARGE = {
  { lengths = { 300 }, heads = 16, shared = 8, width = 128, dtype = "bfloat16" },
  { lengths = { 5000 }, heads = 8, shared = 2, width = 128, dtype = "float32" },
  { lengths = { 4500, 40, 2049 }, is_paged = true, heads = 7, shared = 1, width = 64, dtype = "bfloat16" },
  { lengths = { 3000, 1100 }, is_paged = true, heads = 4, shared = 1, width = 256, dtype = "float16", window = 1500, softcap = 3 },
  { lengths = neap.full({ 40 }, 600):totable(), heads = 8, shared = 2, width = 96, dtype = "bfloat16", masked = 1 },
}

on_devices("attention_append", function(device)
  for _, cases in ipairs { SMALL, device ~= "cpu" and LARGE or nil } do
    for _, c in ipairs(cases) do
      it(
        ("stores and attends, with %d keys of %d in %s"):format(c.lengths[1], c.width, c.dtype),
        function()
          check_append(c, device, as_it_is)
          check_append(c, device, neap.compile)
        end
      )
    end
  end

  it("refuses a page or a length outside the cache", function()
    local q, k =
      neap.zeros({ 1, 1, 1, 8 }, { device = device }),
      neap.zeros({ 1, 1, 64, 8 }, { device = device })
    local function call(length, pages)
      local where = { integers({ length }, device), nil, integers({ pages }, device), q, q }
      where[6], where[7], where[8], where[9] = tickets_on(device), 1, 0, 0
      return function() core.ops.attention_append(q, k, k, unpack(where, 1, 9)):totable() end
    end
    expect.error(call(33, { 1, 3 }), "3 is outside 1..2")
    expect.error(call(33, { 1 }), "33 is outside 1..32")
    expect.error(call(0, { 1 }), " 0 ")
  end)
end)

describe("a plan for a GPU", function()
  it("gives attention_append's results", function()
    for _, c in ipairs(SMALL) do
      check_append(c, "cpu", interpret)
    end
  end)

  it("has a step of attention make its heads, in either cache", function()
    for _, class in ipairs { "Qwen3", "Llama" } do
      local model = require "spec.support.small_model"(class, { layers = 1, head_dim = 32 }):eval()
      local paged = require("neap.models.paged_cache").new(model, 4)
      local whole =
        require("neap.models.cache").new(model, { rows = 2, capacity = 8, device = "cpu" })
      neap.no_grad(function()
        paged:fill({ ids = {}, pages = { 1 } }, { 1 }, 1)
        whole:start({ integers { 1 }, integers { 2 } }, 1)
        paged.can = {}
        for _, step in ipairs {
          function() return whole:advance(integers { { 1 }, { 2 } }) end,
          paged:step_for(8, 1).run,
        } do
          local names = {}
          for i, launch in ipairs(neap.explain(step, {}, { target = "sm_90" })) do
            names[i] = launch.name:match ".*rope.*" or ""
          end
          assert.matches("^[%w_+]*rope[%w_+]*attention_append$", table.concat(names))
        end
      end)
    end
  end)
end)

-- The draw by a sort, and whether rounding could not change it.
local function draw_of(logits, settings)
  local heat, top_k, top_p, min_p, uniform = unpack(settings)
  local values, order = logits:to("float64"):sort { descending = true }
  if heat == 0 then return order:item(1), true end
  local weights = ((values - values[1]) / heat):exp()
  if top_k > 0 then weights[{ { top_k + 1, #weights } }] = 0 end
  local margins = (weights:cumsum(1) - weights) / weights:sum() - top_p
  weights = weights * margins:lt(0) * weights:ge(min_p)
  local shares = neap.zeros_like(weights):index_copy(1, order, weights):cumsum(1) / weights:sum()
  local is_clear = (shares - uniform):abs():min():item() > 5e-7
    and (top_p == 1 or margins:abs():min():item() > 5e-7)
  return shares:le(uniform):sum():item() + 1, is_clear
end

on_devices("draw_tokens", function(device)
  local FILTERS =
    { { 0, 0, 1, 0 }, { 0.7, 0, 1, 0 }, { 1, 0, 0.9, 0 }, { 1.3, 0, 0.11, 0 }, { 1, 7, 1, 0 } }
  FILTERS[6], FILTERS[7], FILTERS[8] = { 2, 40, 0.83, 0 }, { 1, 0, 0.95, 0.1 }, { 1e37, 3, 1, 0 }
  local sizes = device == "cpu" and { { 16, 1000 } }
    or { { 8, 151936 }, { 40, 50257 }, { 160, 43 } }

  for _, kind in ipairs { "float64", "float32", "bfloat16", "float16" } do
    it("draws what a sort would from " .. kind, function()
      for _, size in ipairs(sizes) do
        local logits, settings, clear = neap.randn(size), {}, 0
        for row = 1, #logits do
          logits[row]:mul_(({ 0.5, 4, 2 })[row % 3 + 1])
          if row % 3 == 2 then logits[row] = logits[row]:round() end
          if row % 5 == 0 then logits[{ row, { 2, -1, 3 } }] = -math.huge end
          settings[row] = { unpack(FILTERS[row % #FILTERS + 1]) }
          settings[row][5] = neap.rand({}):item()
        end
        logits = logits:to(kind)
        local given = neap.tensor(settings, { dtype = "float64", device = device })
        local ids, outcomes = core.ops.draw_tokens(logits:to(device), given)
        assert.same(outcomes:totable(), ids:view(-1):totable())
        for row, id in ipairs(outcomes:totable()) do
          local wanted, is_clear = draw_of(logits[row], settings[row])
          if is_clear then assert.equal(wanted, id, "row " .. row) end
          clear = clear + (is_clear and 1 or 0)
          local alone =
            core.ops.draw_tokens(logits:narrow(1, row, 1):to(device), given:narrow(1, row, 1))
          assert.equal(id, alone:item())
        end
        assert.is_true(clear > 0.6 * #logits)
      end
    end)
  end

  it("marks the rows that have no draw", function()
    local huge = math.huge
    local logits =
      neap.tensor({ { 1, 0 / 0 }, { -huge, -huge }, { 0, huge }, { -0.0, 0 } }):to(device)
    local ids, outcomes = core.ops.draw_tokens(logits)
    assert.same(
      { { 1, 1, 2, 1 }, { -2, -1, 2, 1 } },
      { ids:view(-1):totable(), outcomes:totable() }
    )
    local settings = neap.tensor(
      { 1, 0, 1, 0, 1 - 2 ^ -53 },
      { dtype = "float64", device = device }
    )
    assert.same(
      { -2, -1, -2, 2 },
      select(2, core.ops.draw_tokens(logits, settings:expand(4, 5))):totable()
    )
  end)
end)
