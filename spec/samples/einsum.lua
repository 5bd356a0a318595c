local Array = require "spec.support.array"
local input = require "spec.support.input"

local x = input.values

-- The specs below that leave something to be inferred, written out in full.
local IN_FULL = {
  ["ij,jk"] = "ij,jk->ik",
  ["ba"] = "ba->ab",
  ["ii"] = "ii->",
  ["...ij, ...jk -> ...ik"] = "abij,bjk->abik",
  ["i...,i"] = "iab,i->ab",
  ["...i->i"] = "abi->i",
}

local function reference(spec, ...)
  local left, output = (IN_FULL[spec] or spec):match "^(.*)%->(.*)$"
  local operands, terms, sizes, letters = { ... }, {}, {}, {}
  for term in (left .. ","):gmatch "(.-)," do
    terms[#terms + 1] = term
    for dim, letter in term:gmatch "()(.)" do
      if not sizes[letter] then letters[#letters + 1] = letter end
      if (sizes[letter] or 1) == 1 then sizes[letter] = operands[#terms].shape[dim] end
    end
  end
  local function pick(term, values)
    local picked = {}
    for letter in term:gmatch "." do
      picked[#picked + 1] = values[letter]
    end
    return picked
  end
  local sums = Array.build(pick(output, sizes), function() return 0 end)
  Array.build(pick(table.concat(letters), sizes), function(index)
    local at, product = {}, 1
    for i, letter in ipairs(letters) do
      at[letter] = index[i]
    end
    for i, term in ipairs(terms) do
      product = product * operands[i]:at(pick(term, at))
    end
    local place = sums:position(pick(output, at))
    sums[place] = sums[place] + product
    return 0
  end)
  return sums
end

local POSITIVE = { low = 0.5, high = 1.5 } -- so that a lone sum does not cancel

return {
  einsum = {
    samples = {
      { "ij,jk", x { 2, 3 }, x { 3, 4 }, dtypes = "float int64" },
      { "bij,bjk->kbi", x { 2, 2, 3 }, x { 2, 3, 2 } },
      { "ba", x { 2, 3 }, {} },
      { "ii", x({ 3, 3 }, POSITIVE) },
      { "iji->ji", x { 2, 3, 2 } },
      { "iii->i", x { 2, 2, 2 } },
      { "i,i->", x({ 5 }, POSITIVE), x({ 5 }, POSITIVE) },
      { "i,J->Ji", x { 2 }, x { 3 } },
      { ",i->i", x {}, x { 3 } },
      { "ij,kl->li", x { 2, 3 }, x { 2, 2 } },
      { "ij,ij->i", x { 3, 1 }, x { 3, 4 } },
      { "ij,jk->ik", x { 2, 0 }, x { 0, 3 } },
      { "bi,ijk,bj->bk", x { 2, 3 }, x { 3, 2, 2 }, x { 2, 2 } },
      { "...ij, ...jk -> ...ik", x { 2, 1, 2, 3 }, x { 2, 3, 2 } },
      { "i...,i", x { 3, 2, 2 }, x { 3 } },
      { "...i->i", x { 2, 2, 3 } },
    },
    large = { { "bhqd,bkhd->bqhk", x { 2, 3, 33, 40 }, x { 2, 65, 3, 40 } } },
    reference = reference,
  },
}
