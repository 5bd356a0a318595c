-- What goes wrong with a request, as the status and the error object of OpenAI's API.
local check = require "neap.base.check"
local json = require "neap.io.json"
local utf8 = require "neap.base.utf8"

local problem = {}

---@class neap.Problem
---@field status integer
---@field code string
---@field param string? the field at fault
---@field message string
local Problem = {}

local MOST_BYTES = 1000

-- The status of each code that is not 400.
local STATUSES = {
  invalid_api_key = 401,
  origin_not_allowed = 403,
  model_not_found = 404,
  model_not_supported = 404,
  unknown_url = 404,
  method_not_allowed = 405,
  request_too_large = 413,
  queue_full = 429,
  internal_error = 500,
  shutting_down = 503,
}

---A client's text, cut short and fit for one line of a log or a message.
---@param text string
---@return string
function problem.printable(text) return utf8.printable(text:sub(1, MOST_BYTES)) end

---@param code string
---@param param string?
---@param format string
---@param ... any
---@return neap.Problem
function problem.new(code, param, format, ...)
  return setmetatable({
    status = STATUSES[code] or 400,
    code = code,
    param = param and problem.printable(param),
    message = problem.printable(format:format(...)),
  }, Problem)
end

---@param code string
---@param param string?
---@param format string
---@param ... any
---@return any never
function problem.raise(code, param, format, ...) error(problem.new(code, param, format, ...)) end

---@param value any
---@return boolean
function problem.is(value) return getmetatable(value) == Problem end

---Calls a function of neap's whose errors can only be the fault of one field.
---@param param string?
---@param fn function
---@param ... any
---@return any
function problem.blaming(param, fn, ...)
  local ok, result = pcall(fn, ...)
  if ok then return result end
  local message = check.cause(result)
  return problem.raise("invalid_value", param, "%s", message)
end

---@param found neap.Problem
---@return string
function problem.encode(found)
  local status = found.status
  return json.encode {
    error = {
      message = found.message,
      type = status >= 500 and "server_error"
        or status == 429 and "rate_limit_error"
        or "invalid_request_error",
      param = found.param or json.null,
      code = found.code,
    },
  }
end

return problem
