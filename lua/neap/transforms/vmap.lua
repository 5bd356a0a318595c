-- vmap: runs a function once, on tensors that each stand for every example of a batch.
local Batch = require "neap.transforms.batch"
local check = require "neap.base.check"
local core = require "neap.core"
local levels = require "neap.base.levels"
local tree = require "neap.transforms.tree"

local M = {}

local RANDOMNESS = { error = true, different = true, same = true }

core.set_batcher(require "neap.transforms.dispatch")

---@param what "in_dims"|"out_dims"
---@param entry any
---@param ndim integer
---@return integer
local function dimension(what, entry, ndim)
  if type(entry) ~= "number" then
    local format = "%s has %s for a tensor; it needs a dimension, or false"
    check.fail("vmap", format, what, entry == nil and "no entry" or check.describe(entry))
  elseif ndim == 0 then
    check.fail("vmap", "a tensor of 0 dimensions cannot be mapped; give it false in in_dims")
  end
  return check.position("vmap", "dimension", entry, ndim)
end

---@param what "in_dims"|"out_dims"
---@param dims MappedDims
---@param count integer of arguments or results
local function check_entries(what, dims, count)
  if type(dims) == "table" and #dims > count then
    check.fail("vmap", "%s has %d entries, for %d values", what, #dims, count)
  end
end

---@param arguments table
---@param dims MappedDims
---@return integer
local function size_of(arguments, dims)
  local size
  check_entries("in_dims", dims, arguments.n)
  tree.map("vmap", function(x, entry)
    local own = entry ~= false and x:size(dimension("in_dims", entry, x.ndim))
    if own and size and own ~= size then
      check.fail("vmap", "the mapped dimensions have sizes %d and %d; they must agree", size, own)
    end
    size = own or size
    return x
  end, arguments, dims)
  return size or check.fail("vmap", "there is no tensor to map among the arguments")
end

---@param level Level
---@param fn function
---@param options VmapOptions
---@param arguments table
---@return table results
local function run(level, fn, options, arguments)
  local given = tree.map("vmap", function(x, entry)
    if entry == false then return x end
    return Batch.batched(level, Batch.moved(x, dimension("in_dims", entry, x.ndim), 1))
  end, arguments, options.in_dims)
  local results = tree.pack(fn(unpack(given, 1, given.n)))
  check_entries("out_dims", options.out_dims, results.n)
  tree.refuse_sparse("vmap", "a result", results, level.id)
  return tree.map("vmap", function(y, entry)
    if entry ~= false then
      return Batch.moved(levels.examples(level, y), 1, dimension("out_dims", entry, y.ndim + 1))
    elseif core.level(y) == level.id then
      check.fail("vmap", "out_dims has false for a result that differs between the examples")
    end
    return y
  end, results, options.out_dims)
end

---@param fn function
---@param options VmapOptions all of them
---@param ... any
---@return any ...
function M.call(fn, options, ...)
  local arguments = tree.pack(...)
  local level = levels.new("vmap", size_of(arguments, options.in_dims), options.randomness)
  local results = levels.run(level, run, level, fn, options, arguments)
  return unpack(results, 1, results.n)
end

local read = check.signature(
  "vmap",
  "fn:callable",
  { in_dims = { "mapped", 1 }, out_dims = { "mapped", 1 }, randomness = "error" }
)

---@param ... function|VmapOptions
---@return function
function M.vmap(...)
  local fn, options = read(...)
  if not RANDOMNESS[options.randomness] then
    local format = "randomness is '%s'; it must be 'error', 'different' or 'same'"
    check.fail("vmap", format, options.randomness)
  end
  return function(...) return core.spare(core.mark(), M.call(fn, options, ...)) end
end

return M
