-- A progress bar. Off a terminal it prints a plain line now and then.
local check = require "neap.check"
local core = require "neap.core"

---@class Progress
---@field total integer
---@field skipped integer steps that were finished before it started
---@field started number
---@field shown number when it was last drawn
---@field is_live boolean whether it redraws one line
local Progress = {}
Progress.__index = Progress

local WIDTH, REDRAW_SECONDS, PLAIN_LINES = 20, 0.1, 20
local CLEAR = "\r\27[K"

---Shows that `done` steps are finished. `describe` gives the rest of the line; it is called only
---when the line is drawn, so it may wait for the GPU.
---@param done integer
---@param describe (fun(): string)?
function Progress:update(done, describe)
  local is_due = done % math.ceil(self.total / PLAIN_LINES) == 0
  if self.is_live then is_due = core.clock() - self.shown >= REDRAW_SECONDS end
  if not is_due and done < self.total then return end
  local note = describe and describe() or ""
  self.shown = core.clock()
  local left = math.ceil(
    (self.shown - self.started) * math.max(self.total - done, 0) / math.max(done - self.skipped, 1)
  )
  local filled = math.min(WIDTH, math.floor(WIDTH * done / self.total))
  io.write(
    self.is_live and CLEAR or "",
    ("[%s%s] %d/%d  %d:%02d left  %s"):format(
      ("#"):rep(filled),
      ("."):rep(WIDTH - filled),
      done,
      self.total,
      math.floor(left / 60),
      left % 60,
      note
    ),
    (done >= self.total or not self.is_live) and "\n" or ""
  )
  io.flush()
end

---Prints a line that stays, above the bar.
---@param line string
function Progress:print(line)
  io.write(self.is_live and CLEAR or "", line, "\n")
  io.flush()
  self.shown = 0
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
  }, Progress)
end
