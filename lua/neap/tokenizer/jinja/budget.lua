-- What one rendering may spend, and how it fails. Whatever takes time or memory is paid for in steps.
local budget = {}

local MOST_STEPS, MOST_BYTES, BYTES_A_STEP = 2 ^ 25, 2 ^ 24, 8

local left = math.huge

---Raises a bare message.
---@param format string
---@param ... any
---@return any ... never
function budget.fail(format, ...) error(format:format(...), 0) end

---For what Jinja would do, and neap does not.
---@param format string
---@param ... any
---@return any ... never
function budget.refuse(format, ...) budget.fail(format .. " is not supported", ...) end

function budget.reset() left = MOST_STEPS end

---@param steps number
function budget.spend(steps)
  left = left - steps
  if left < 0 then budget.fail "it is over the limit of 2^25 steps" end
end

---@param size number of a string, in bytes
function budget.check(size)
  if size > MOST_BYTES then budget.fail "a text is over the limit of 16 MiB" end
end

---Pays for a string that is about to be made or read.
---@param count number
function budget.bytes(count)
  budget.check(count)
  budget.spend(count / BYTES_A_STEP)
end

return budget
