-- The random state: a seed, and a count of the draws made with it. See src/core/philox.h.
local core = require "neap.core"
local levels = require "neap.base.levels"

local generator = { lane = 0 } -- the rank from 0, under data parallelism

---@class GeneratorState
---@field seed integer
---@field draws integer
---@field keys table<string, Tensor> the seed, on each device that has drawn

---@type GeneratorState
local state = { seed = 0, draws = 0, keys = {} }

---@param seed integer
function generator.seed(seed) state = { seed = seed, draws = 0, keys = {} } end

---Takes the next draw.
---@param device string
---@return Tensor key
---@return integer draw
function generator.next(device)
  local key = state.keys[device]
  if not key then
    key = core.untraced(
      function() return core.from_table({ state.seed, 0 }, "int64"):to(device) end
    )
    state.keys[device] = core.pin(key)
  end
  key = levels.key(key)
  state.draws = state.draws + 1
  return key, state.draws
end

---The same for dropout, whose draws differ between ranks although their states do not.
---@param device string
---@return Tensor key
---@return integer draw
function generator.next_in_lane(device)
  local key, draw = generator.next(device)
  return key, draw + generator.lane * 2 ^ 36
end

---@return GeneratorState
function generator.save() return { seed = state.seed, draws = state.draws, keys = state.keys } end

---@param saved GeneratorState
function generator.restore(saved)
  state = { seed = saved.seed, draws = saved.draws, keys = saved.keys }
end

return generator
