-- A corpus of token ids that stays on the disk.
local check = require "neap.base.check"
local core = require "neap.core"
local define = require "neap.define"
local file = require "neap.io.file"
local find_layout = require "neap.data.token_layout"
local iterator = require "neap.data.iterator"
local neap = require "neap"

---@class TokenFile
---@field size integer the number of tokens
local TokenFile = {}
local METATABLE = { __index = TokenFile }

---@type table<TokenFile, { path: string, handle: userdata, size: integer }>
local sources = setmetatable({}, { __mode = "k" })

---@param tokens TokenFile
---@return { path: string, handle: userdata, size: integer }
local function source_of(tokens)
  return sources[tokens] or check.fail("token_file", "call its methods with a colon")
end

---@param tokens TokenFile
---@param starts integer[]
---@param length integer
---@return Tensor runs [#starts, length]
local function read_runs(tokens, starts, length)
  local source = source_of(tokens)
  local runs, cause = core.read_tokens(source.handle, starts, length)
  return runs or check.fail("token_file", "%s: %s", source.path, cause)
end

---@param tokens TokenFile
---@param starts integer[]
---@param length integer
---@param device string
---@return Tensor inputs
---@return Tensor targets
local function read_batch(tokens, starts, length, device)
  local runs = read_runs(tokens, starts, length + 1):to(device)
  return runs:narrow(2, 1, length):clone(), runs:narrow(2, 2, length):clone()
end

---Checks that a window and its last target fit.
---@param tokens TokenFile
---@param length integer
---@return integer places where a window can start
---@return fun(starts: integer[]): integer[] prefetch which returns its argument
local function plan_windows(tokens, length)
  local source = source_of(tokens)
  if source.size <= length then
    check.fail(
      "token_file",
      "%s has %d tokens, and needs over %d",
      source.path,
      source.size,
      length
    )
  end
  return source.size - length,
    function(starts)
      core.prefetch_tokens(source.handle, starts, length + 1)
      return starts
    end
end

---@param state table
---@param own table the same iterator's
local function check_state(state, own)
  check.argument("load_state_dict", "the state", "table", state)
  for _, key in ipairs { "tokens", "count", "length" } do
    if state[key] ~= own[key] then
      local saved = check.describe(state[key])
      check.fail("load_state_dict", "the state has %s = %s, not %d", key, saved, own[key])
    end
  end
end

---`count` ids from position `first`.
---@type fun(self: TokenFile, first: integer, count: integer): Tensor
TokenFile.read = define(
  "read",
  "file:table first:whole count:count",
  {},
  function(self, first, count)
    local source = source_of(self)
    first = check.position("read", "position", first, source.size)
    if count > source.size - first + 1 then
      check.fail("read", "%.14g tokens from %d pass the last, %d", count, first, source.size)
    end
    core.prefetch_tokens(source.handle, { first }, count)
    return read_runs(self, { first }, count):view(count)
  end
)

local SIGNATURE, OPTIONS = "file:table count:size length:size", { device = "cpu" }

---An endless iterator of inputs and targets, both [count, length], from random places.
---@type fun(self: TokenFile, count: integer, length: integer, options: { device: string? }?): DataIterator
TokenFile.windows = define("windows", SIGNATURE, OPTIONS, function(self, count, length, options)
  local places, prefetch = plan_windows(self, length)
  local function draw() return prefetch(neap.randint(1, places, { count }):totable()) end
  local device, starts = core.describe(options.device), draw()
  local function turn()
    local inputs, targets = read_batch(self, starts, length, device)
    starts = draw()
    return inputs, targets
  end
  local function save()
    return {
      tokens = places + length,
      count = count,
      length = length,
      starts = neap.tensor(starts, { dtype = "int64" }),
    }
  end
  local function restore(state)
    check_state(state, save())
    local saved = check.argument("load_state_dict", "starts", "tensor", state.starts)
    if saved.ndim ~= 1 or #saved ~= count then
      check.fail("load_state_dict", "needs %d starts", count)
    end
    starts = prefetch(saved:totable())
  end
  return iterator(function() return core.keep(core.mark(), turn()) end, save, restore)
end)

---One pass in order, in windows that do not overlap. The last batch may have fewer rows.
---@type fun(self: TokenFile, count: integer, length: integer, options: { device: string? }?): DataIterator
TokenFile.batches = define("batches", SIGNATURE, OPTIONS, function(self, count, length, options)
  local places, prefetch = plan_windows(self, length)
  local device, done, starts = core.describe(options.device), 0, {}
  local function move_to(windows)
    done, starts = windows, {}
    for first = done * length + 1, math.min((done + count) * length, places), length do
      starts[#starts + 1] = first
    end
    prefetch(starts)
  end
  local function turn()
    if #starts == 0 then return end
    local inputs, targets = core.keep(core.mark(), read_batch(self, starts, length, device))
    move_to(done + #starts)
    return inputs, targets
  end
  local function save()
    return { tokens = places + length, count = count, length = length, done = done }
  end
  local function restore(state)
    check_state(state, save())
    move_to(check.argument("load_state_dict", "done", "count", state.done))
  end
  move_to(0)
  return iterator(turn, save, restore)
end)

---@param path string
---@param dtype string?
---@return TokenFile
return function(path, dtype)
  return file.read("token_file", path, function(reader)
    local offset, width = find_layout(reader, dtype)
    local size = (reader.size - offset) / width
    local tokens = setmetatable({ size = size }, METATABLE)
    sources[tokens] = { path = path, handle = reader:map_tokens(offset, width), size = size }
    return tokens
  end)
end
