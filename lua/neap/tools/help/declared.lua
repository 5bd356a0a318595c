-- Reads the LuaLS annotations in neap's own source, which `make lint` holds to the code.
local disk = require "neap.io.disk"
local system = require "neap.base.system"

local declared = {}

---@class neap.DeclaredParameter
---@field name string
---@field type string
---@field is_optional boolean?

---@class neap.DeclaredFunction
---@field parameters neap.DeclaredParameter[]
---@field results string[]

---@class neap.DeclaredClass
---@field parents string[]
---@field members table<string, string> their types
---@field forms string[][] its `@overload` and `@operator` tags

---@class neap.DeclaredFile
---@field members table<string, string> the types of what it puts in its tables
---@field locals table<string, string> and of its local functions
---@field functions { first: integer, last: integer, type: string }[] with their lines

---@type table<string, neap.DeclaredClass>
declared.classes = {}
---@type table<string, string>
declared.aliases = {}
---@type table<string, neap.DeclaredFile> by the name of a module
declared.files = {}

---The text with what lies in brackets and quotes blanked, and so of the same length.
---@param text string
---@return string
local function outline(text)
  for _, group in ipairs { '%b""', "%b()", "%b{}", "%b[]", "%b<>" } do
    text = text:gsub(group, function(inside) return ("#"):rep(#inside) end)
  end
  return text
end

---The type that a tag's text starts with, without the words after it.
---@param text string
---@return string
local function leading_type(text)
  local ending = text:find "fun%(" and "[^:,] " or "[^:] "
  return (text:sub(1, (outline(text) .. " "):find(ending) or #text):gsub(",$", ""))
end

---@param text string
---@return string[]
local function split(text)
  local parts = {}
  for first, last in outline(text):gmatch "()[^, ][^,]*()" do
    parts[#parts + 1] = text:sub(first --[[@as integer]], last - 1)
  end
  return parts
end

---The parts of a function's type, or of an alias for one.
---@param text string?
---@return neap.DeclaredFunction?
function declared.parse(text)
  local list, results = (declared.aliases[text] or text or ""):match "^fun(%b()):? ?(.*)"
  if not list then return nil end
  local parameters = {}
  for i, part in ipairs(split(list:sub(2, -2))) do
    local name, mark, kind = part:match "^([%w_.]+)(%??):? ?(.*)"
    local bare = kind:gsub("%?$", "")
    parameters[i] =
      { name = name, type = bare == "" and "any" or bare, is_optional = mark ~= "" or bare ~= kind }
  end
  return { parameters = parameters, results = results:find "^fun" and { results } or split(results) }
end

---The type that `@param` and `@return` give a function.
---@param comment string
---@param is_method boolean
---@return string
local function function_type(comment, is_method)
  local parameters, results = { is_method and "self" or nil }, {}
  local function enclosed(kind) return kind:find "^fun.*," and "(" .. kind .. ")" or kind end
  for name, text in comment:gmatch "@param (%S+) ([^\n]*)" do
    parameters[#parameters + 1] = name .. ": " .. enclosed(leading_type(text))
  end
  for text in comment:gmatch "@return ([^\n]*)" do
    local kind = leading_type(text)
    results[#results + 1] = text:sub(#kind + 1):find "^ %.%.%." and "..." .. kind or kind
  end
  local kind = "fun(" .. table.concat(parameters, ", ") .. ")"
  if results[1] then kind = kind .. ": " .. table.concat(results, ", ") end
  for name, bound in comment:gmatch "@generic (%w+): (%S+)" do
    kind = kind:gsub("%f[%w]" .. name .. "%f[%W]", bound)
  end
  return kind
end

---@param comment string
---@return neap.DeclaredClass? the last that it declares
local function read_types(comment)
  local class
  for tag, text in comment:gsub("\n%-%-%-| ?(%S+)[^\n]*", "|%1"):gmatch "@(%a+) ([^\n]*)" do
    local name, rest = text:gsub("^%(exact%) ", ""):match "^([^%s:|]+):?[ |]*(.*)"
    if tag == "alias" then
      declared.aliases[name] = leading_type(rest)
    elseif tag == "class" then
      class = declared.classes[name] or { members = {}, forms = {} }
      class.parents = text:find(name .. ":", 1, true) and split(rest) or {}
      declared.classes[name] = class
    elseif (tag == "overload" or tag == "operator") and class then
      table.insert(class.forms, { tag, leading_type(text) })
    elseif tag == "field" and class and name ~= "package" and name ~= "private" then
      local key, kind = name:gsub("%?$", ""), leading_type(rest)
      class.members[key] = key ~= name and "(" .. kind .. ")?" or kind
    end
  end
  return class
end

---The types that `@type` gives the names of an assignment. A lone one is that of them all.
---@param comment string
---@return string[]
local function assigned_types(comment)
  local kinds = {}
  for text in comment:gmatch "@type ([^\n]*)" do
    for _, kind in ipairs(text:find "^fun" and { text } or split(text)) do
      kinds[#kinds + 1] = leading_type(kind)
    end
  end
  return kinds
end

---@param text string
---@return neap.DeclaredFile
local function read_file(text)
  local file = { members = {}, locals = {}, functions = {} }
  local classes, comment, number = {}, "", 0
  local function put(owner, key, kind)
    file.members[key] = kind
    if classes[owner] then classes[owner].members[key] = kind end
  end
  for line in text:gmatch "([^\n]*)\n" do
    number = number + 1
    local latest = file.functions[#file.functions]
    if line == "end" and latest and not latest.last then latest.last = number end
    if line:find "^%-%-%-" then
      comment = comment .. line .. "\n"
    elseif comment ~= "" then
      local class, kinds = read_types(comment), assigned_types(comment)
      classes[line:match "^local ([%w_]+)" or ""] = class
      if line:find "^%l* ?function" then
        local owner, mark, key = line:match "^function ([%w_]+)([.:])([%w_]+)"
        local kind = kinds[1] or function_type(comment, mark == ":")
        local last = line:find " end$" and number or nil
        table.insert(file.functions, { first = number, last = last, type = kind })
        file.locals[line:match "^local function ([%w_]+)" or ""] = kind
        if owner then put(owner, key, kind) end
      elseif kinds[1] then
        for i, target in ipairs(split(line:match "^[%w_., ]+ =" or "")) do
          local owner, key = target:match "^([%w_]+)%.([%w_]+)"
          if owner then put(owner, key, kinds[i] or kinds[1]) end
        end
      end
      comment = ""
    end
  end
  return file
end

---@param path string of a source file
---@return string
local function module_of(path)
  return "neap." .. path:sub(#system.root):gsub("%.lua$", ""):gsub("/init$", ""):gsub("/", ".")
end

---@param folder string
local function read_folder(folder)
  for _, name in ipairs(disk.list(folder)) do
    if name:find "%.lua$" then
      declared.files[module_of(folder .. name)] = read_file(assert(system.read(folder .. name)))
    elseif not name:find "%." then
      read_folder(folder .. name .. "/")
    end
  end
end

read_folder(system.root:sub(2))
declared.files.neap = declared.files["neap.init"]

---The type of a member of a class, or of one of its parents.
---@param name string? of the class
---@param key string
---@return string?
function declared.member(name, key)
  local class = declared.classes[name] or { members = {}, parents = {} }
  local kind = class.members[key]
  for _, parent in ipairs(class.parents) do
    kind = kind or declared.member(parent, key)
  end
  return kind
end

---The type of a function by its place: its own, or what the function that made it says it gives.
---@param fn function
---@return string?
function declared.at(fn)
  local info = debug.getinfo(fn, "S")
  local file = declared.files[module_of(info.source:sub(2))]
  for _, outer in ipairs(file and file.functions or {}) do
    if outer.first == info.linedefined then return outer.type end
    if outer.first < info.linedefined and info.linedefined <= (outer.last or 0) then
      local maker = declared.parse(outer.type)
      return maker and maker.results[1]
    end
  end
end

return declared
