-- A progress bar. Off a terminal it prints a plain line now and then.
local check = require "neap.base.check"
local core = require "neap.core"

---@class Progress
---@field total integer
---@field skipped integer steps that were finished before it started
---@field started number
---@field shown number when it was last drawn
---@field is_live boolean whether it redraws one line
---@field steps integer[] at which a loss was given
---@field losses number[]
local Progress = {}
Progress.__index = Progress

local WIDTH, REDRAW_SECONDS, PLAIN_LINES, PLAIN_SECONDS = 20, 0.1, 20, 60
local CLEAR = "\r\27[K"
local UNWRAPPED, WRAPPED = "\27[?7l", "\27[?7h" -- a line that wraps cannot be redrawn
local MOST_LOSSES, LEVELS = 1000, { "▁", "▂", "▃", "▄", "▅", "▆", "▇", "█" }

---The filled part of the bar, where each cell's height is the mean loss of its steps.
---@param bar Progress
---@param filled integer
---@return string
local function sparkline(bar, filled)
  local means, counts, low, high = {}, {}, math.huge, -math.huge
  for i, loss in ipairs(bar.losses) do
    local cell = math.ceil(WIDTH * bar.steps[i] / bar.total)
    counts[cell] = (counts[cell] or 0) + 1
    means[cell] = (means[cell] or 0) + (loss - (means[cell] or 0)) / counts[cell]
  end
  for _, mean in pairs(means) do
    low, high = math.min(low, mean), math.max(high, mean)
  end
  local cells = {}
  for cell = 1, filled do
    local share = means[cell] and high > low and (means[cell] - low) / (high - low)
    cells[cell] = share and LEVELS[math.floor(share * (#LEVELS - 1) + 1.5)]
      or cells[cell - 1]
      or "█"
  end
  return table.concat(cells)
end

---Keeps a finite loss, if its step is far enough from the last one's.
---@param bar Progress
---@param step integer
---@param loss number
local function record(bar, step, loss)
  local last = bar.steps[#bar.steps] or -math.huge
  if math.abs(loss) < 1e300 and step - last >= bar.total / MOST_LOSSES then
    bar.steps[#bar.steps + 1], bar.losses[#bar.steps + 1] = step, loss
  end
end

---@param seconds integer
---@return string such as "4:05" or "2:04:05"
local function duration(seconds)
  local hours, minutes = math.floor(seconds / 3600), math.floor(seconds / 60) % 60
  local start = hours > 0 and ("%d:%02d"):format(hours, minutes) or minutes
  return ("%s:%02d"):format(start, seconds % 60)
end

---Shows that `done` steps are finished. `describe` gives the rest of the line, and may give the
---loss for the curve; it is called only when the line is drawn, so it may wait for the GPU.
---@param done integer
---@param describe (fun(): string, number?)?
function Progress:update(done, describe)
  local is_due = done % math.ceil(self.total / PLAIN_LINES) == 0
    or core.clock() - math.max(self.shown, self.started) >= PLAIN_SECONDS
  if self.is_live then is_due = core.clock() - self.shown >= REDRAW_SECONDS end
  if not is_due and done < self.total then return end
  local note, loss = "", nil
  if describe then
    note, loss = describe()
  end
  if self.is_live and type(loss) == "number" then record(self, done, loss) end
  self.shown = core.clock()
  local left = math.ceil(
    (self.shown - self.started) * math.max(self.total - done, 0) / math.max(done - self.skipped, 1)
  )
  local filled = math.min(WIDTH, math.floor(WIDTH * done / self.total))
  io.write(
    self.is_live and CLEAR .. UNWRAPPED or "",
    ("[%s%s] %d/%d  %s left  %s"):format(
      #self.losses > 0 and sparkline(self, filled) or ("#"):rep(filled),
      ("."):rep(WIDTH - filled),
      done,
      self.total,
      duration(left),
      note or ""
    ),
    self.is_live and WRAPPED or "",
    (done >= self.total or not self.is_live) and "\n" or ""
  )
  if done >= self.total and #self.losses > 1 then
    io.write(tostring(require("neap.tools.plot").line(self.losses, { x = self.steps })), "\n")
    self.steps, self.losses = {}, {}
  end
  io.flush()
end

---Prints a line that stays, above the bar.
---@param line string
function Progress:print(line)
  io.write(self.is_live and CLEAR or "", line, "\n")
  io.flush()
  if self.is_live then self.shown = 0 end
end

local read_options = check.options("progress", { done = { "count", 0 } })

---@param total integer how many steps there are
---@param options { done: integer? }? how many are finished already
---@return Progress
return function(total, options)
  check.argument("progress", "the total", "size", total)
  local is_live = core.is_terminal(1) and os.getenv "TERM" ~= "dumb"
  return setmetatable({
    total = total,
    skipped = read_options(options).done,
    started = core.clock(),
    shown = 0,
    is_live = is_live,
    steps = {},
    losses = {},
  }, Progress)
end
