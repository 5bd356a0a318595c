-- The hub's environment variables, read as Python's huggingface_hub reads them.
local system = require "neap.base.system"

---@param name string
---@return string?
local function setting(name)
  local value = os.getenv(name)
  return value ~= "" and value or nil
end

---@param name string
---@return string? path with ~ and variables expanded
local function path_in(name)
  local value = setting(name)
  if not value then return nil end
  if value == "~" or value:find "^~/" then value = "${HOME}" .. value:sub(2) end
  local function expand(word) return os.getenv(word:match "^{([%w_]+)}$" or word) end
  return (value:gsub("%$({?[%w_]+}?)", expand))
end

---@param name string
---@return boolean
local function is_on(name)
  local value = (setting(name) or ""):lower()
  return value == "1" or value == "on" or value == "yes" or value == "true"
end

---@param name string
---@param default number
---@return number
local function seconds_in(name, default)
  local seconds = tonumber(setting(name))
  return seconds and seconds > 0 and seconds or default
end

---@param home string
---@return string?
local function find_token(home)
  local function clean(text) return text and text:match "[^%c ]+" end
  return clean(setting "HF_TOKEN" or setting "HUGGING_FACE_HUB_TOKEN")
    or clean((system.read(path_in "HF_TOKEN_PATH" or home .. "/token")))
end

---@class neap.HubSettings: neap.Server
---@field cache string
---@field offline string? why the hub is not being asked
---@field token_advice string for a model that is refused
---@field is_quiet boolean

---@return neap.HubSettings
return function()
  local home = path_in "HF_HOME"
    or (path_in "XDG_CACHE_HOME" or (setting "HOME" or ".") .. "/.cache") .. "/huggingface"
  local switch = setting "HF_HUB_OFFLINE" and "HF_HUB_OFFLINE" or "TRANSFORMERS_OFFLINE"
  local is_anonymous = is_on "HF_HUB_DISABLE_IMPLICIT_TOKEN"
  return {
    cache = path_in "HF_HUB_CACHE" or path_in "HUGGINGFACE_HUB_CACHE" or home .. "/hub",
    endpoint = (setting "HF_ENDPOINT" or "https://huggingface.co"):gsub("/+$", ""),
    token = not is_anonymous and find_token(home) or nil,
    token_advice = is_anonymous and "unset HF_HUB_DISABLE_IMPLICIT_TOKEN" or "set HF_TOKEN",
    offline = is_on(switch) and switch .. " is set" or nil,
    head_seconds = seconds_in("HF_HUB_ETAG_TIMEOUT", 10),
    get_seconds = seconds_in("HF_HUB_DOWNLOAD_TIMEOUT", 30),
    is_quiet = is_on "HF_HUB_DISABLE_PROGRESS_BARS",
  }
end
