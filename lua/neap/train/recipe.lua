-- The settings of a pretraining run, all from one dial, `depth`, and from how much data there is.
local capabilities = require "neap.base.capabilities"
local check = require "neap.base.check"

local HEAD_WIDTH = 64
local TOKENS_A_PARAMETER = 20 -- Chinchilla's ratio
local MOST_PASSES = 4 -- beyond which repeated data stops helping
local LEAST_STEPS = 100

-- The default depths, and the operations after which a default run ends.
local GPU = { least = 4, most = 12, operations = math.huge }
local CPU = { least = 2, most = 4, operations = 1e14 }

---@class neap.Recipe
---@field depth integer
---@field vocab integer
---@field context integer
---@field batch integer rows in a step, over all ranks
---@field steps integer
---@field config table<string, any> for `models.Qwen3`
---@field parameters integer
---@field operations number for each token of a step

---@param x number
---@param least number
---@param most number
---@return integer the nearest power of two in that range
local function power_of_two(x, least, most)
  return math.max(least, math.min(most, 2 ^ math.floor(math.log(x, 2) + 0.5)))
end

---@param x number
---@param multiple integer
---@return integer
local function round_up(x, multiple) return math.ceil(x / multiple) * multiple end

---The part of a recipe that describes the model.
---@param depth integer
---@param given table<string, any>
---@return table<string, any>
local function sized(depth, given)
  local width = HEAD_WIDTH * depth
  -- The head then does a third of the blocks' work, unless there is too little text to learn its tokens.
  local vocab = given.vocab
    or power_of_two(math.min(math.max(width ^ 2 / 16, 2048), given.tokens / 100), 512, 65536)
  local context = given.context
    or power_of_two(math.min(math.max(width, 128), given.tokens / 64), 8, 2048)
  local config = {
    layers = depth,
    width = width,
    heads = depth,
    hidden = round_up(8 * width / 3, 128),
    vocab = round_up(vocab, 64),
    context = context,
    rope_base = 1e4,
  }
  local parameters = width * (config.vocab + depth * (4 * width + 3 * config.hidden))
  return {
    depth = depth,
    vocab = vocab,
    context = context,
    config = config,
    parameters = parameters,
    operations = 6 * (parameters + depth * width * context), -- causal attention skips half its scores
  }
end

---@param given table<string, any> see `train.recipe`
---@return neap.Recipe
return function(given)
  if (given.depth or 0) > 256 then
    check.fail("train", "the depth is %.14g; the most is 256", given.depth)
  end
  local machine = capabilities(given.device).has_host_memory and CPU or GPU
  local supply = MOST_PASSES * given.tokens
  local recipe = sized(given.depth or machine.least, given)
  for depth = machine.least + 1, given.depth and 0 or machine.most do
    local larger = sized(depth, given)
    if TOKENS_A_PARAMETER * larger.parameters <= supply then recipe = larger end
  end
  local budget =
    math.min(TOKENS_A_PARAMETER * recipe.parameters, supply, machine.operations / recipe.operations)
  -- A longer run bears a larger batch: this gives 2^19 tokens for a 124M model's.
  local tokens = power_of_two(0.2 * budget ^ (2 / 3), math.min(1024, 8 * recipe.context), 2 ^ 20)
  recipe.batch = given.batch or math.ceil(tokens / recipe.context)
  recipe.steps = given.steps
    or math.max(LEAST_STEPS, math.ceil(budget / (recipe.batch * recipe.context)))
  return recipe
end
