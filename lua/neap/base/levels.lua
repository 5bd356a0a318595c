-- The transforms that are running in this coroutine, and what the ops must know of them.
-- See src/ops/batch.h.
local check = require "neap.base.check"
local core = require "neap.core"
local dtype = require "neap.base.dtype"

local ops = core.ops

local levels = {}

---One call of a transform.
---@class Level
---@field id integer larger than that of any level round it
---@field parent Level?
---@field kind "vmap"|"derivative"|"transpose" the last while a backward pass is recorded for a jvp
---@field size integer? of a vmap: how many examples
---@field randomness string? of a vmap
---@field has_summed boolean? `backward` has been called in it

local MAIN, MOST_IDS = {}, 2 ^ 31

---@type table<thread|table, Level>
local current_of = setmetatable({}, { __mode = "k" })

local last_id = 0

---@return Level?
local function current() return current_of[coroutine.running() or MAIN] end

---@param level Level?
---@return Level? before
local function enter(level)
  local before = current()
  current_of[coroutine.running() or MAIN] = level
  return before
end

---@param before Level?
---@param ... any
---@return any ...
local function leave(before, ...)
  enter(before)
  return check.conclude(...)
end

---A level within the current one.
---@param kind "vmap"|"derivative"|"transpose"
---@param size integer?
---@param randomness string?
---@return Level
function levels.new(kind, size, randomness)
  last_id = last_id >= MOST_IDS and not next(current_of) and 1 or last_id + 1
  return { id = last_id, parent = current(), kind = kind, size = size, randomness = randomness }
end

---A vmap that has ended, to be run again within the current level.
---@param level Level
---@return Level
function levels.again(level)
  return {
    id = level.id,
    parent = current(),
    kind = "vmap",
    size = level.size,
    randomness = level.randomness,
  }
end

---Calls `fn(...)` in a level, or in none.
---@param level Level?
---@param fn function
---@param ... any
---@return any ...
function levels.run(level, fn, ...) return leave(enter(level), pcall(fn, ...)) end

---@param field string
---@param value any
---@return Level? the innermost that has this value
local function find(field, value)
  local level = current()
  while level and level[field] ~= value do
    level = level.parent
  end
  return level
end

---Whether a transform of this kind is running, or with none given, any.
---@param kind string?
---@return boolean
function levels.are_open(kind)
  if kind then return find("kind", kind) ~= nil end
  return current() ~= nil
end

---@return boolean
function levels.have_summed() return find("has_summed", true) ~= nil end

---@param id integer of a batched tensor's level
---@return Level
function levels.by_id(id)
  return find("id", id)
    or check.fail(
      "vmap",
      "this tensor was batched by a vmap that has ended, or that runs in another coroutine; return it to keep it"
    )
end

---All the examples of `x`, along a new first dimension. If it is the same in each, they share memory.
---@param level Level
---@param x Tensor
---@return Tensor
function levels.examples(level, x)
  if core.level(x) == level.id then return core.examples(x) end
  return ops.expand(x, level.size, unpack(core.shape(x)))
end

---@param like Tensor
---@return Tensor a `true` that is batched as `like` is
local function marker(like)
  local id = core.level(like)
  if id == 0 then return ops.full(true, "bool", like.device) end
  local examples = core.examples(like)
  return core.batch(ops.expand(marker(examples), #examples), id)
end

---A tensor with the values of `x`, which is new, into which those of `source` can be written.
---It is `x` itself unless `source` is batched.
---@param x Tensor
---@param source any
---@return Tensor
function levels.fit_for(x, source)
  if core.level(source) == 0 then return x end
  return ops.where(marker(source):to(x.device), x, x)
end

---The generator's key, batched by each vmap whose examples are to draw different numbers.
---@param key Tensor
---@param level Level?
---@return Tensor
local function key_for(key, level)
  if not level then return key end
  if level.randomness == "error" then
    local advice = 'give it { randomness = "different" } or "same", or call model:eval()'
    check.fail("vmap", "random numbers are drawn under vmap; %s", advice)
  end
  key = key_for(key, level.parent)
  if level.randomness ~= "different" then return key end
  return core.batch(levels.examples(level, key), level.id)
end

---@param key Tensor
---@return Tensor
function levels.key(key) return key_for(key, current()) end

---Calls `pass(y, upstream, ...)` outside every level, as one backward pass for all the examples.
---@param pass function
---@param y Tensor
---@param upstream Tensor?
---@param ... any
function levels.backward(pass, y, upstream, ...)
  local level = current()
  if not level then return pass(y, upstream, ...) end
  level.has_summed = true
  if level.size and (upstream or core.numel(y) == 1 and dtype.is_float(y.dtype)) then
    upstream = levels.examples(level, upstream or ops.full(1, y.dtype, y.device, y.shape))
    if core.level(y) ~= level.id then upstream = upstream:sum(1) end
  end
  if core.level(y) == level.id then y = core.examples(y) end
  return levels.run(level.parent, levels.backward, pass, y, upstream, ...)
end

return levels
