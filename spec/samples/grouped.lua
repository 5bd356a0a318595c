local Array = require "spec.support.array"
local input = require "spec.support.input"
local neap = require "neap"

local x = input.values

local FLIPPED, WIDE = { layout = "transposed" }, { dtype = "float32" }

local function counts(list, dtype) return input.exactly(list, { dtype = dtype or "int64" }) end

local function grouped_matmul(a, weights, sizes)
  local group_of = {}
  for group, size in ipairs(sizes) do
    for _ = 1, size do
      table.insert(group_of, group)
    end
  end
  return Array.build({ a:size(1), weights:size(3) }, function(index)
    local row, column = unpack(index)
    return Array.total(
      a:size(2),
      function(k) return a:at { row, k } * weights:at { group_of[row], k, column } end
    )
  end)
end

local function bincount(ids, classes, options)
  return Array.build({ classes }, function(_, class)
    return Array.total(
      #ids,
      function(i) return ids[i] ~= class and 0 or options and options.weights[i] or 1 end
    )
  end)
end

local many = {}
for i = 1, 300 do
  many[i] = i % 3
end

return {
  grouped_matmul = {
    reference = grouped_matmul,
    samples = {
      { x { 5, 3 }, x { 3, 3, 2 }, counts { 2, 0, 3 } },
      { x { 3, 1 }, x { 3, 1, 1 }, counts({ 1, 2, 0 }, "int32") },
      { x { 2, 2 }, x { 1, 2, 3 }, { 2 } },
      { x { 1, 2 }, x { 2, 2, 3 }, { 0, 1 } },
      { x { 0, 2 }, x { 2, 2, 3 }, { 0, 0 } },
      { x { 2, 0 }, x { 2, 0, 3 }, { 1, 1 } },
    },
    large = {
      { x { 701, 64 }, x { 6, 64, 136 }, counts { 0, 128, 1, 300, 272, 0 } },
      { x { 701, 136 }, x({ 4, 136, 264 }, FLIPPED), counts { 127, 129, 3, 442 } },
      { x { 6000, 328 }, x { 3, 328, 776 }, counts { 3001, 64, 2935 }, dtypes = "bfloat16" },
      { x { 300, 8 }, x { 300, 8, 136 }, counts(many), dtypes = "float16" },
      { x { 900, 67 }, x { 3, 67, 131 }, counts { 5, 800, 95 } },
      { x { 256, 1 }, x { 2, 1, 9 }, counts { 101, 155 } },
      { x { 300, 16 }, x { 300, 16, 8 }, counts(many, "uint8"), layouts = { "padded", "shifted" } },
    },
  },
  ["grouped_matmul under autocast"] = {
    dtypes = "bfloat16 float16",
    call = function(a, ...)
      return neap.autocast(
        a.dtype == "float64" and "float32" or a.dtype,
        neap.grouped_matmul,
        a,
        ...
      )
    end,
    reference = grouped_matmul,
    slack = 2,
    samples = { { x { 3, 3 }, x({ 2, 3, 4 }, WIDE), { 1, 2 } } },
    large = {
      { x { 500, 136 }, x({ 4, 136, 264 }, WIDE), counts { 70, 0, 301, 129 } },
      { x { 200, 67 }, x({ 2, 67, 131 }, WIDE), counts { 199, 1 } },
    },
  },
  bincount = {
    dtypes = "int64",
    derivatives = 0,
    samples = {
      { input.ids({ 9 }, 4), 5 },
      { input.ids({ 2, 3 }, 3, { dtype = "uint8" }), 3 },
      { input.ids({ 0 }, 2), 2 },
    },
    large = { { input.ids({ 70001 }, 8), 8 }, { input.ids({ 300 }, 50000), 50000 } },
    reference = bincount,
  },
  ["bincount with weights"] = {
    call = neap.bincount,
    samples = { { input.ids({ 7 }, 3), 4, { weights = x { 7 } } } },
    reference = bincount,
  },
}
