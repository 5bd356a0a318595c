-- Writes the public interface as one definition file for the Lua language server. The names come
-- from the library itself, and their parameters and descriptions from the reference.
local makers = require "neap.ops.create"
local methods = require "neap.ops.tensor"
local reference = require "neap.tools.help.reference"

local TENSOR, MODULE, OPTIMIZER = "neap.Tensor", "neap.Module", "neap.Optimizer"

local HEAD = [[
---@meta neap
-- Written by `neap annotations`.

---@class neap.Tensor
---@field [integer|table|neap.Tensor] neap.Tensor
---@operator unm: neap.Tensor
---@operator len: integer
]] .. ("add sub mul div mod pow "):gsub(
  "(%a+) ",
  "---@operator %1(neap.Tensor|number): neap.Tensor\n"
)

local FIELDS = {
  shape = "integer[]",
  ndim = "integer",
  dtype = "string",
  device = "string",
  requires_grad = "boolean",
  is_leaf = "boolean",
  grad = "neap.Tensor?",
}

-- The classes of objects, by what the reference calls one.
local CLASSES = {
  model = MODULE,
  opt = OPTIMIZER,
  tok = "neap.Tokenizer",
  session = "neap.Session",
  figure = "neap.Figure",
  log = "neap.Log",
  bar = "neap.Progress",
  event = "neap.Event",
  stream = "neap.Stream",
  tokens = "neap.TokenFile",
}

-- What functions give. An op that is not here gives a tensor.
local RESULTS = {
  allclose = "boolean",
  backward = "nil",
  chunk = "neap.Tensor ...",
  is_contiguous = "boolean",
  item = "any",
  numel = "integer",
  seed = "nil",
  size = "any",
  sort = "neap.Tensor, neap.Tensor",
  split = "neap.Tensor ...",
  progress = CLASSES.bar,
  tensorboard = CLASSES.log,
  topk = "neap.Tensor, neap.Tensor",
  totable = "any",
  unbind = "neap.Tensor[]",
  ["cuda.Stream"] = CLASSES.stream,
  ["cuda.current_stream"] = CLASSES.stream,
  ["cuda.record"] = CLASSES.event,
  ["data.token_file"] = CLASSES.tokens,
  ["models.load"] = MODULE,
  ["model:embed"] = TENSOR,
  ["stream:record"] = CLASSES.event,
  ["model:generate"] = TENSOR,
  ["model:session"] = CLASSES.session,
  ["session:fork"] = CLASSES.session,
  ["model:eval"] = MODULE,
  ["model:parameters"] = "neap.Tensor[]",
  ["model:to"] = MODULE,
  ["model:train"] = MODULE,
  ["nn.module"] = MODULE,
  ["nn.parameter"] = TENSOR,
  ["tok:decode"] = "string",
  ["tok:encode"] = TENSOR,
}

local RESULTS_BY_PATTERN = {
  ["^nn%.%u"] = MODULE,
  ["^models%.%u"] = MODULE,
  ["^optim%.%u"] = OPTIMIZER,
  ["^plot%."] = CLASSES.figure,
  ["^tokenizer%."] = CLASSES.tok,
}

---@param name string
---@return string
local function result_of(name)
  for pattern, class in pairs(RESULTS_BY_PATTERN) do
    if name:find(pattern) then return class end
  end
  return RESULTS[name] or ((methods[name] or makers[name]) and TENSOR) or "any ..."
end

---@param braces string such as "{ keepdim = false }"
---@return string type
local function options_of(braces)
  local fields = {}
  for key in braces:sub(2, -2):gsub("%b{}", ""):gmatch "([%a_][%w_]*) ?=" do
    fields[#fields + 1] = key .. "?: any"
  end
  return "{ " .. table.concat(fields, ", ") .. " }|any"
end

---@param signature string such as "x:sum(dims, { keepdim = false })"
---@return string[] names with the receiver first
---@return string? options their type
local function parameters_of(signature)
  local list, options = signature:match "[({].*" or "", signature:match "%b{}"
  local names = { signature:match "^([%w_]+):" }
  for name in list:gsub("%b{}", ""):gmatch "[%a_][%w_]*" do
    names[#names + 1] = load("local " .. name) and name or name .. "_"
  end
  return names, options and options:find "=" and options_of(options) or nil
end

---@param owner string with its dot or colon
---@param name string as the reference knows it
---@return string
local function define(owner, name)
  local entry = reference.find(name) or { text = "", signature = "" }
  local names, options = parameters_of(entry.signature)
  if owner:find ":$" then table.remove(names, 1) end
  local example = entry.page and reference.example(name, entry.page)
  local text = entry.text:gsub("\n([^|\n])", "  \n%1")
  if example and not example:find "\n" then text = text .. "\n\n```lua\n" .. example .. "\n```" end
  local lines = { "---" .. text:gsub("\n", "\n---") }
  for _, parameter in ipairs(names) do
    lines[#lines + 1] = ("---@param %s? any"):format(parameter)
  end
  if options then
    lines[#lines + 1], names[#names + 1] = "---@param options? " .. options, "options"
  end
  names[#names + 1] = "..." -- a shape may be separate numbers, and a page may give options once
  lines[#lines + 1] = "---@return " .. result_of(name)
  lines[#lines + 1] = ("function %s%s(%s) end\n"):format(
    owner,
    name:match "[%w_]*$",
    table.concat(names, ", ")
  )
  return table.concat(lines, "\n")
end

---@param set table<string, any>
---@return fun(): string
local function sorted(set) return require("neap.base.check").key_list(set):gmatch "[^, ]+" end

---@param parts string[]
local function add_classes(parts)
  for field in sorted(FIELDS) do
    local text = reference.find("x." .. field).text:match "[^\n]*$"
    parts[#parts + 1] = ("---@field %s %s # %s"):format(field, FIELDS[field], text)
  end
  parts[#parts + 1] = "local Tensor = {}\n"
  for name in sorted(methods) do
    parts[#parts + 1] = define("Tensor:", name)
  end
  for object in sorted(CLASSES) do
    parts[#parts + 1] = ("---@class %s\n---@field [any] any"):format(CLASSES[object])
    if object == "model" then parts[#parts + 1] = "---@overload fun(...): any" end
    parts[#parts + 1] = ("local %s = {}\n"):format(object)
    for name in sorted(reference.entries()) do
      if name:find("^" .. object .. ":[%w_]+$") then
        parts[#parts + 1] = define(object .. ":", name)
      end
    end
  end
end

---@return string
return function()
  local parts, declared = { HEAD:sub(1, -2) }, { ["neap."] = true }
  add_classes(parts)
  parts[#parts + 1] = "---@class neap\n---@field version string\nneap = {}\n"
  for name in sorted(reference.public()) do
    local owner = "neap."
    for part in name:gmatch "[^.]+%." do
      owner = owner .. part
      if not declared[owner] then parts[#parts + 1] = owner:sub(1, -2) .. " = {}\n" end
      declared[owner] = true
    end
    parts[#parts + 1] = define(owner, name)
  end
  parts[#parts + 1] = "nn, optim = neap.nn, neap.optim\n\nreturn neap\n"
  return table.concat(parts, "\n")
end
