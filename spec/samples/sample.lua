local Array = require "spec.support.array"
local assert = require "luassert"
local input = require "spec.support.input"

local exactly = input.exactly

local REPLACING = { replacement = true }
local SPARSE = exactly { { 0, 1, 0, 2, 3, 0 }, { 4, 0, 1, 1, 0, 0 } }

local function weights(shape) return input.values(shape, { low = 0.1, high = 2 }) end

return {
  multinomial = {
    result = "int64",
    derivatives = 0,
    samples = {
      { weights { 5 }, 1 },
      { weights { 5 }, 5 },
      { weights { 2, 3, 4 }, 2 },
      { weights { 0, 4 }, 2 },
      { SPARSE, 3 },
      { SPARSE, 50, REPLACING },
    },
    large = {
      { weights { 3, 50257 }, 1 },
      { weights { 3, 5001 }, 40 },
      { weights { 9 }, 5001, REPLACING },
    },
    verify = function(results, chances, count, options)
      local ids, shape, seen = results[1], { unpack(chances.shape) }, {}
      shape[#shape] = count
      assert.same(shape, ids.shape)
      Array.build(shape, function(index, i)
        assert.is_true(ids[i] >= 1 and ids[i] <= chances:size(-1))
        index[#index] = ids[i]
        local place = chances:position(index)
        assert.is_true(chances[place] > 0, "a class of weight 0 was drawn")
        assert.is_true(options ~= nil or not seen[place], "a class was drawn twice")
        seen[place] = true
        return 0
      end)
    end,
  },
  randperm = {
    dtypes = "number",
    derivatives = 0,
    samples = { { 0, input.options() }, { 1, input.options() }, { 100, input.options() } },
    large = { { 70001, input.options(), dtypes = "int64" } },
    verify = function(results, n)
      local values = { unpack(results[1]) }
      table.sort(values)
      assert.same({ n }, results[1].shape)
      for i = 1, n do
        assert.equal(i, values[i])
      end
    end,
  },
}
