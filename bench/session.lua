-- A session and the batching engine beside `generate`, greedy, as one line of JSON.
--
--   luajit bench/session.lua MODEL [--history N] [--rows N] [--device NAME]
--
-- Rates are tokens a second, of the quickest round. Each reply follows `history` tokens (1024), and
-- the engine runs `rows` (16) short prompts at once.
local neap = require "neap"

local Engine = require "neap.models.engine"
local flags = require "neap.tools.cli.flags"
local json = require "neap.io.json"

local NEW, TURN, SLICE, ROUNDS = 64, 24, 16, 3

local args = flags.read "<model> [--history N] [--rows N] [--device NAME]"
local history, rows = args.history or 1024, args.rows or 16
local model = neap.models.load(args[1], { device = args.device })
model:eval()
local best = {}

---@param name string
---@param seconds number
local function note(name, seconds) best[name] = math.min(best[name] or math.huge, seconds) end

---@param count integer
---@return Tensor
local function random_ids(count) return neap.randint(1, model.config.vocab, { count }) end

---Times a prompt, which ends at the first token, and the rest of the reply.
---@param name string
---@param writer Module|neap.Conversation
---@param prompt Tensor
local function time(name, writer, prompt)
  local started, times = neap.clock(), {}
  local function on_token() times[#times + 1] = neap.clock() end
  writer:generate(prompt, { max_tokens = NEW, temperature = 0, stop = {}, on_token = on_token })
  note(name .. "_prompt", times[1] - started)
  note(name .. "_token", (times[NEW] - times[2]) / (NEW - 2))
end

local session = model:session { reserve = history + 2 * NEW + TURN }
local engine = Engine.new(model, { rows = rows, capacity = rows * 2 * NEW })
for _ = 1, ROUNDS do
  local prompt = random_ids(history)
  time("generate", model, prompt)
  time("session", session, prompt)
  time("turn", session, neap.cat { session:ids(), random_ids(TURN) })
  best.turn_read = session.read

  session:start(random_ids(history), { max_tokens = 1 })
  local slowest, is_open = 0, true
  while is_open do
    local started = neap.clock()
    is_open = session:step(SLICE)
    slowest = math.max(slowest, neap.clock() - started)
  end
  note("slice", slowest)

  for _ = 1, rows do
    engine:add(random_ids(4), { max_tokens = NEW, temperature = 0, stop = {} })
  end
  local started = neap.clock()
  repeat
  until not engine:step()
  note("batch", (neap.clock() - started) / (rows * NEW))
end

local figures = { turn_read = best.turn_read, engine_rate = 1 / best.batch }
figures.turn_ms, figures.slowest_slice_ms = best.turn_prompt * 1e3, best.slice * 1e3
for _, name in ipairs { "generate", "session" } do
  figures[name .. "_prompt_rate"] = history / best[name .. "_prompt"]
  figures[name .. "_rate"] = 1 / best[name .. "_token"]
end
for name, value in pairs(figures) do
  figures[name] = math.floor(value + 0.5)
end
print((json.encode(figures):gsub("%s+", " ")))
