-- Writes the public interface as one definition file for the Lua language server. The names come
-- from the library itself, their types from its source, and their descriptions from the reference.
local check = require "neap.base.check"
local declared = require "neap.tools.help.declared"
local methods = require "neap.ops.tensor"
local neap = require "neap"
local reference = require "neap.tools.help.reference"
local signatures = require "neap.tools.help.signatures"

local HEAD = [[
---@meta neap
-- Written by `neap annotations`.

---@class neap.Tensor
---@field [integer|table|neap.Tensor] neap.Tensor|any # a tensor, but a number may be assigned
---@operator unm: neap.Tensor
---@operator len: integer
]] .. ("add sub mul div mod pow "):gsub("(%a+) ", "---@operator %1(neap.Operand): neap.Tensor\n")

-- The classes of objects, by what the reference calls one: the name in the source, then for users.
local OBJECTS = {
  bar = { "Progress" },
  corpus = { "Corpus" },
  d = { "Distribution" },
  event = { "Event" },
  figure = { "neap.Figure" },
  log = { "neap.Log" },
  model = { "neap.Model", "neap.Module", also = "layer" },
  opt = { "Optimizer" },
  server = { "neap.Server" },
  session = { "neap.Conversation", "neap.Session" },
  stream = { "Stream" },
  tok = { "BPE", "neap.Tokenizer" },
  tokens = { "TokenFile" },
}

-- Where a function's options are checked, if that is not in the function itself.
local generating = require("neap.models.replies").reader {}
local CHECKERS = {
  ["model:generate"] = generating,
  ["session:generate"] = generating,
  ["session:start"] = generating,
  serve = require "neap.serve",
}

local BUILT_IN = " any boolean false fun function integer lightuserdata nil number string table "
  .. "self thread true userdata ffi.cdata* "

local parts, names, taken, waiting ---@type string[], table<string, string>, table, string[]

---A type of the source's as the definitions write it. What it refers to joins the queue.
---@param kind string
---@return string
local function public_type(kind)
  return (
    kind:gsub("()([%a_][%w_.*-]*)(%??:?)", function(at, name, after)
      local is_quoted = select(2, kind:sub(1, at --[[@as integer]]):gsub('"', "")) % 2 == 1
      if is_quoted or after:find ":" or BUILT_IN:find(" " .. name .. " ", 1, true) then return end
      if not (declared.classes[name] or declared.aliases[name]) then return "any" .. after end
      if not names[name] then
        local own = "neap." .. name:gsub("^neap%.", "")
        names[name] = taken[own] and own .. "_" or own
        taken[own], waiting[#waiting + 1] = true, name
      end
      return names[name] .. after
    end)
  )
end

---Where the arguments decide between a tensor and something else, the result may be used as either.
---@param kind string that ends in a result
---@return string
local function either(kind)
  local result = kind:match "[^ )}]*$"
  return result:find "Tensor" and result:find "|" and kind .. "|any" or kind
end

---The lines that say how an object of a class is called, and what operators it has.
---@param class string
---@return string
local function forms_of(class)
  local text = ""
  for _, form in ipairs(declared.classes[class].forms) do
    local word, rest = form[2]:match "^(%a+)(.*)"
    text = ("%s---@%s %s%s\n"):format(text, form[1], word, public_type(either(rest)))
  end
  return text
end

---Declares an alias or a class that a public type refers to.
---@param name string
local function add_type(name)
  local class = declared.classes[name]
  if not class then
    local kind = public_type(declared.aliases[name])
    parts[#parts + 1] = ("---@alias %s %s\n"):format(names[name], kind)
    return
  end
  local parents = public_type(table.concat(class.parents, ", "))
  local lines = { "---@class " .. names[name] .. (parents == "" and "" or ": " .. parents) }
  for _, key in ipairs(check.sorted_keys(class.members)) do
    lines[#lines + 1] = ("---@field %s %s"):format(key, public_type(either(class.members[key])))
  end
  local text = table.concat(lines, "\n") .. "\n"
  -- An object may have more methods than it annotates.
  if text:find "@field %S+ fun" then text = text .. "---@field [any] any\n" end
  parts[#parts + 1] = text .. forms_of(name)
end

---Declares the options of a function, once.
---@param name string of the function
---@param options table<string, string>
---@return string class
local function add_options(name, options)
  local class = "neap." .. name:gsub(":", ".") .. ".options"
  if taken[class] then return class end
  local lines = { "---@class " .. class }
  for _, key in ipairs(check.sorted_keys(options)) do
    lines[#lines + 1] = ("---@field %s? %s"):format(key, public_type(options[key]))
  end
  taken[class], parts[#parts + 1] = true, table.concat(lines, "\n") .. "\n"
  return class
end

---The parameters of a function that declares none. An op that is bound straight to C is elementwise,
---and the reference names its operands.
---@param fn any
---@param signature string such as "add(a, b)"
---@return neap.DeclaredParameter[]
local function undeclared_parameters(fn, signature)
  if type(fn) ~= "function" or debug.getinfo(fn, "S").what ~= "C" then
    return { { name = "self", type = "any" }, { name = "...", type = "any" } }
  end
  local parameters = { signature:find "^[%w_]+:" and { name = "x" } or nil }
  for name in signature:match("%b()"):gmatch "[%w_]+" do
    parameters[#parameters + 1] = { name = name }
  end
  for _, parameter in ipairs(parameters) do
    parameter.type = #parameters == 1 and "Tensor" or "Operand"
  end
  return parameters
end

---The op that a layer of its name applies, with the arguments that the layer was made with.
---@param layer string such as "LeakyReLU"
---@return string?
local function op_of(layer)
  for name in pairs(methods) do
    if name:gsub("_(.)", "%1") == layer:lower() then return name end
  end
end

---@param name string
---@param fn any
---@param results string[]? as the source declares them
---@return string[]
local function results_of(name, fn, results)
  if type(fn) == "table" or (results and results[1] == "self") then return { "Module" } end
  if not results then
    return { (methods[name] or name:find "^special%.") and "Tensor" or "...any" }
  end
  -- An annotation lists four tensors for any number of them.
  if table.concat(results, " "):find "^Tensor Tensor Tensor Tensor" then return { "...Tensor" } end
  return results
end

---@param entry neap.Entry?
---@param name string
---@return string
local function description(entry, name)
  if not entry then return "---" end
  local text, example = entry.text:gsub("\n([^|\n])", "  \n%1"), reference.example(name, entry)
  if example and not example:find "\n" then text = text .. "\n\n```lua\n" .. example .. "\n```" end
  return "---" .. text:gsub("\n", "\n---")
end

---@param owner string with its dot or colon
---@param name string as the reference knows it
---@param class string that has it in the source
---@param fn any
local function add_function(owner, name, class, fn)
  local key, entry = name:match "[%w_]*$", reference.find(name)
  local found = signatures.find(class, key, CHECKERS[name] or fn)
  local op = not found.parameters and class == "neap.nn" and op_of(key)
  if op then found = signatures.find("neap", op, methods[op]) end
  local parameters = found.parameters
    or undeclared_parameters(
      methods[op] or fn,
      (reference.find(op or name) or {}).signature or "()"
    )
  local options = found.options and add_options(name, found.options)
  local first = parameters[1] or {}
  if op or owner:find ":$" or first.name == "self" then table.remove(parameters, 1) end
  local lines, list = { description(entry, name) }, {}
  for i, parameter in ipairs(parameters) do
    local kind = public_type(parameter.type == "function" and "function|Module" or parameter.type)
    -- The options may follow directly where optional arguments are left out.
    if options and parameter.is_optional then kind = kind .. "|" .. options end
    list[i] = parameter.name
    if not load("return function(" .. list[i] .. ") end") then list[i] = list[i] .. "_" end
    local mark = parameter.is_optional and list[i] ~= "..." and "?" or ""
    lines[#lines + 1] = ("---@param %s%s %s"):format(list[i], mark, kind)
  end
  if options and list[#list] ~= "..." then
    lines[#lines + 1], list[#list + 1] = "---@param options? " .. options, "options"
  end
  for i, result in ipairs(results_of(name, fn, found.results)) do
    -- The caller's own arguments decide whether a later result is there.
    local kind = i > 1 and result:gsub("%?$", "") or result
    lines[#lines + 1] = "---@return " .. public_type((either(kind):gsub("^%.%.%.(.*)", "%1 ...")))
  end
  lines[#lines + 1] = ("function %s%s(%s) end\n"):format(owner, key, table.concat(list, ", "))
  parts[#parts + 1] = table.concat(lines, "\n")
end

---The lines for those fields of an object that have both a type and an entry.
---@param object string
---@param class string
---@return string
local function fields_of(object, class)
  local text, members = "", declared.classes[class].members
  for _, key in ipairs(check.sorted_keys(members)) do
    local entry = reference.entries()[object .. "." .. key]
    if entry then
      local format = "%s---@field %s %s # %s\n"
      text = format:format(text, key, public_type(members[key]), entry.text:match "[^\n]*$")
    end
  end
  return text
end

---@param object string
local function add_object(object)
  local class, also = OBJECTS[object][1], OBJECTS[object].also
  parts[#parts + 1] = ("---@class %s\n%s---@field [any] any\n%slocal %s = {}\n"):format(
    names[class],
    fields_of(object, class),
    forms_of(declared.classes[class].parents[1] or class),
    object
  )
  for _, name in ipairs(check.sorted_keys(reference.entries())) do
    local receiver, key = name:match "^([%w_]+):([%w_]+)$"
    -- A module's class writes its own `forward`.
    if key and key ~= "forward" and (receiver == object or receiver == also) then
      add_function(object .. ":", name, class)
    end
  end
end

local function add_library()
  local public, tables = reference.public(), { ["neap."] = true }
  parts[#parts + 1] = "---@class neap\n---@field version string\nneap = {}\n"
  for name in pairs(reference.entries()) do
    local family = name:match "^models%.(%u%w*)$" -- most are read on first use, so are in no table
    public[name] = family and neap.models[family] or public[name]
  end
  for _, name in ipairs(check.sorted_keys(public)) do
    local owner = "neap."
    for part in name:gmatch "[^.]+%." do
      owner = owner .. part
      if not tables[owner] then
        parts[#parts + 1] = owner:gsub("(.*)%.", "---@class %1\n%1 = {}\n")
      end
      tables[owner] = true
    end
    add_function(owner, name, owner:sub(1, -2), public[name])
  end
end

---@return string
return function()
  parts, taken, waiting = {}, {}, {}
  names = { Module = "neap.Module", Tensor = "neap.Tensor", Tokenizer = "neap.Tokenizer" }
  for _, class in pairs(OBJECTS) do
    names[class[1]] = class[2] or ("neap." .. class[1]:gsub("^neap%.", ""))
    taken[names[class[1]]] = true
  end
  parts[1] = HEAD .. fields_of("x", "Tensor") .. "local Tensor = {}\n"
  for _, object in ipairs(check.sorted_keys(OBJECTS)) do
    add_object(object)
  end
  add_library()
  -- Methods share the functions' text, since the language server skips a file of over 500 KB.
  for _, name in ipairs(check.sorted_keys(methods)) do
    parts[#parts + 1] = ("Tensor.%s = neap.%s"):format(name, name)
  end
  parts[#parts + 1] = ""
  for _, name in ipairs(waiting) do
    add_type(name)
  end
  parts[#parts + 1] = "nn, optim = neap.nn, neap.optim\n\nreturn neap\n"
  return table.concat(parts, "\n")
end
