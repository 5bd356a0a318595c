-- Sums of products in Einstein's notation, done as matrix products from left to right.
local check = require "neap.base.check"
local core = require "neap.core"

---@class neap.einsum
local M = {}

---A tensor whose dimensions are named, each by one character of `labels`. Those that "..." stands
---for are named by digits, counting down to 1 so that they broadcast.
---@class Term
---@field tensor Tensor
---@field labels string

local DIGITS = "87654321"

---@param format string
---@param ... any
local function fail(format, ...) check.fail("einsum", format, ...) end

---The characters of `labels` that are in `set`.
---@param labels string
---@param set string
---@return string
local function among(labels, set)
  return (labels:gsub(".", function(label) return not set:find(label) and "" end))
end

---The characters of `labels` that are not in `set`.
---@param labels string
---@param set string
---@return string
local function outside(labels, set)
  return (labels:gsub(".", function(label) return set:find(label) and "" end))
end

---@param text string letters, with "..." at most once
---@param count integer how many dimensions that stands for
---@return string
local function read_labels(text, count)
  local labels = text:gsub("%.%.%.", DIGITS:sub(#DIGITS + 1 - math.max(count, 0)), 1)
  if text:find "%d" or labels:find "[^%w]" then
    fail("'%s' must be letters, with '...' at most once", text)
  end
  return labels
end

---Takes the diagonal over each label that a term repeats.
---@param term Term
local function take_diagonals(term)
  while true do
    local first, second, label = term.labels:find "(.).-%1"
    if not first then return end
    local x, order = term.tensor, {}
    local size = x:size(first)
    if x:size(second) ~= size then
      fail("'%s' is both %d and %d in one operand", label, size, x:size(second))
    end
    local rest = term.labels:gsub("()(.)", function(dim)
      if dim == first or dim == second then return "" end
      order[#order + 1] = dim
    end)
    order[#order + 1], order[#order + 2] = first, second
    term.tensor = core.ops.narrow(x:permute(order):flatten(-2), -1, 1, size, size + 1)
    term.labels = rest .. label
  end
end

---Finds each label's size, and drops the dimensions of size 1 that broadcast to another.
---@param terms Term[]
---@return table<string, integer>
local function settle_sizes(terms)
  local sizes = {}
  for _, term in ipairs(terms) do
    for dim, size in ipairs(term.tensor.shape) do
      local label = term.labels:sub(dim, dim)
      local known = sizes[label] or 1
      if size ~= known and size ~= 1 and known ~= 1 then
        fail("'%s' is %d in one operand and %d in another", label:gsub("%d", "..."), known, size)
      end
      sizes[label] = known == 1 and size or known
    end
  end
  for _, term in ipairs(terms) do
    local shape, kept = term.tensor.shape, {}
    term.labels = term.labels:gsub("()(.)", function(dim, label)
      if shape[dim] ~= sizes[label] then return "" end
      kept[#kept + 1] = shape[dim]
    end)
    term.tensor = term.tensor:view(kept)
  end
  return sizes
end

---@param text string? what follows the arrow
---@param all string the labels of every operand, as written
---@return string
local function read_output(text, all)
  local spread = among(DIGITS, all)
  if not text then
    local lone = {}
    for label in all:gmatch "%a" do
      if #among(all, label) == 1 then lone[#lone + 1] = label end
    end
    table.sort(lone)
    return spread .. table.concat(lone)
  end
  local labels = read_labels(text, #spread)
  local unknown, repeated = outside(labels, all), labels:match "(.).-%1"
  if unknown ~= "" then fail("the result has '%s', which no operand has", unknown) end
  if repeated then fail("the result has '%s' twice", repeated) end
  return labels
end

---@param spec string
---@param operands Tensor[]
---@return Term[]
---@return string output the result's labels
local function parse(spec, operands)
  spec = spec:gsub("%s", "")
  local left, right = spec:match "^(.-)%->(.*)$"
  local texts, terms, all = {}, {}, ""
  for text in ((left or spec) .. ","):gmatch "(.-)," do
    texts[#texts + 1] = text
  end
  if #texts ~= #operands then
    fail("'%s' names %d operands, but got %d", spec, #texts, #operands)
  end
  for i, x in ipairs(operands) do
    local labels = read_labels(texts[i], x.ndim - #read_labels(texts[i], 0))
    if #labels ~= x.ndim then
      fail("'%s' does not fit operand %d, of shape %s", texts[i], i, check.shape_text(x.shape))
    end
    terms[i], all = { tensor = x, labels = labels }, all .. labels
  end
  return terms, read_output(right, all)
end

---A term's tensor with only these labels, in this order: the others are summed over.
---@param term Term
---@param labels string
---@param dtype string? of the sum
---@return Tensor
local function arrange(term, labels, dtype)
  local x, left, summed, order = term.tensor, among(term.labels, labels), {}, {}
  for label in outside(term.labels, labels):gmatch "." do
    summed[#summed + 1] = term.labels:find(label)
  end
  for label in labels:gmatch "." do
    order[#order + 1] = left:find(label)
  end
  return (#summed > 0 and x:sum(summed, { dtype = dtype }) or x):permute(order)
end

---Multiplies two terms, and sums over the labels that are not `needed` later.
---@param a Term
---@param b Term
---@param needed string
---@param sizes table<string, integer>
---@return Term
local function contract(a, b, needed, sizes)
  local shared = among(a.labels, b.labels)
  local batch, inner = among(shared, needed), outside(shared, needed)
  local rows = among(outside(a.labels, shared), needed)
  local columns = among(outside(b.labels, shared), needed)
  local function as_matrices(term, ...)
    local x, counts = term.tensor, { 1, 1, 1 }
    for i, labels in ipairs { ... } do
      for label in labels:gmatch "." do
        counts[i] = counts[i] * sizes[label]
      end
    end
    return arrange(term, table.concat { ... }, x.dtype):reshape(counts)
  end
  local left, right = as_matrices(a, batch, rows, inner), as_matrices(b, batch, inner, columns)
  local labels, shape = batch .. rows .. columns, {}
  for label in labels:gmatch "." do
    shape[#shape + 1] = sizes[label]
  end
  local product = inner == "" and left * right or left:matmul(right)
  return { tensor = product:reshape(shape), labels = labels }
end

---@param spec string
---@param ... Tensor
---@return Tensor
local function evaluate(spec, ...)
  check.argument("einsum", "the spec", "string", spec)
  local operands = { ... }
  local count = table.maxn(operands)
  if type(operands[count]) == "table" and next(operands[count]) == nil then -- no options
    operands[count], count = nil, count - 1
  end
  for i = 1, count do
    check.argument("einsum", "operand " .. i, "tensor", operands[i])
  end
  local terms, output = parse(spec, operands)
  for _, term in ipairs(terms) do
    take_diagonals(term)
  end
  local sizes, result = settle_sizes(terms), terms[1]
  for i = 2, #terms do
    local needed = output
    for later = i + 1, #terms do
      needed = needed .. terms[later].labels
    end
    result = contract(result, terms[i], needed, sizes)
  end
  return arrange(result, output)
end

---Multiplies the operands, and sums over the labels that the result lacks: "ij,jk->ik" is the
---matrix product.
---@param spec string
---@param ... Tensor
---@return Tensor
function M.einsum(spec, ...)
  local mark = core.mark()
  return core.keep(mark, evaluate(spec, ...))
end

core.name_function(M.einsum, "einsum")

return M
