local neap = require "neap"
local on_devices = require "spec.support.on_devices"

local batches = neap.data.batches

on_devices("data.batches", function(device)
  local function pass(rows, size, options)
    local ids, seen = neap.arange(1, rows), {}
    local pairs_of = neap.stack({ ids, -ids }, 2):to(device)
    for x, id in batches({ pairs_of, ids }, size, options) do
      assert.same({ device, "cpu" }, { x.device, id.device })
      assert.same((-id):totable(), x:select(2, 2):totable())
      seen[#seen + 1] = id:totable()
    end
    return seen
  end

  it("goes in order when told to, and keeps or drops the short batch", function()
    assert.same({ { 1, 2 }, { 3, 4 }, { 5 } }, pass(5, 2, { shuffle = false }))
    assert.same({ { 1, 2 }, { 3, 4 } }, pass(5, 2, { shuffle = false, drop_last = true }))
    assert.same({}, pass(0, 2))
  end)

  it("visits every row once, in an order that the seed decides", function()
    neap.seed(7)
    local first, second = pass(30, 10), pass(30, 10)
    neap.seed(7)
    assert.same(first, pass(30, 10))
    assert.are_not.same(first, second)
    assert.same(neap.arange(1, 30):totable(), neap.tensor(first):flatten():sort():totable())
  end)

  it("gives copies", function()
    local x = neap.ones({ 2 }, { device = device })
    batches({ x }, 2, { shuffle = false })():zero_()
    assert.same({ 1, 1 }, x:totable())
  end)

  it("refuses tensors whose rows do not pair up", function()
    local x = neap.ones({ 3 }, { device = device })
    assert.error_matches(function() batches({ x, x:narrow(1, 1, 2) }, 2) end, "tensor 2 has 2")
    assert.error_matches(function() batches({ x[1] }, 2) end, "0 dimensions")
    assert.error_matches(function() batches({}, 2) end, "at least one tensor")
    assert.error_matches(function() batches({ x }, 0) end, "batches: size must be")
  end)
end)
