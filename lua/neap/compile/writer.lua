-- Gathers the text and the arguments of a fused kernel, whose parts are in kernels/cuda/fused.cuh.
local launch = require "neap.cuda.launch"
local view = require "neap.compile.ir.view"

local TYPES = { float32 = "float32", bfloat16 = "bfloat16", float16 = "float16", bool = "boolean" }

---@class Writer
---@field layout Layout
---@field bands integer of rows, each of which leaves its own sums
---@field is_needed fun(v: View): boolean
---@field guard string the condition on which a thread stores
---@field parameters string[]
---@field arguments LaunchArgument[]
---@field parts table<string, string[]>
---@field values table<Buffer, table<string, string>> the variable that holds each operand
---@field partials { from: View, to: View }[]
---@field names integer
local Writer = {}
Writer.__index = Writer

---Starts the text of another chain, which shares only the parameters.
---@param layout Layout
---@param bands integer
function Writer:start_chain(layout, bands)
  self.layout, self.bands, self.values, self.parts = layout, bands, {}, {}
  for part in ("FIELDS FETCHES EARLY BEFORE BODY BATCH AFTER"):gmatch "%u+" do
    self.parts[part] = {}
  end
end

---@param part string
---@param format string
---@param ... any
function Writer:put(part, format, ...) table.insert(self.parts[part], format:format(...)) end

---@return string
function Writer:name()
  self.names = self.names + 1
  return "v" .. self.names
end

---@param c_type string
---@param kind string see `LaunchArgument`
---@param value View|number
---@return string
function Writer:parameter(c_type, kind, value)
  local name = self:name()
  table.insert(self.parameters, c_type .. " " .. name)
  table.insert(self.arguments, { kind = kind, value = value })
  return name
end

---Where an operand's element lies, and whether that depends on the row.
---@param operand Term
---@return string
---@return boolean
function Writer:place(operand)
  local walk, width, terms, below = operand.walk, self.layout.width, {}, 1
  local is_small = operand.view and operand.view.buffer.count < 2 ^ 31
  local suffix = is_small and "U" or "LL"
  for d = #walk, 1, -1 do
    local size, stride = walk[d].size, walk[d].stride
    if d == #walk then
      size, stride = size / width, stride * width
    end
    if size > 1 and stride > 0 then
      local wrap = d > 1 and " % " .. size or ""
      terms[#terms + 1] = ("(row / %d%s) * %d%s"):format(below, wrap, stride, suffix)
    end
    below = below * size
  end
  local varies = #terms > 0
  terms[#terms + 1] = walk[#walk].stride == 1 and "column" or "0"
  return table.concat(terms, " + "), varies
end

---@param v View
---@param count integer|string
---@param place string
---@param varies boolean
---@param pointer string?
---@return string variable
---@return string pointer
function Writer:load(v, count, place, varies, pointer)
  local name, c_type = self:name(), ("Stored<%s, %s>"):format(TYPES[v.dtype], count)
  pointer = pointer or self:parameter("const char *", "read", v)
  if varies then
    self:put("FIELDS", "%s %s;", c_type, name)
    self:put("FETCHES", "in.%s.load(%s, %s);", name, pointer, place)
    return "in." .. name, pointer
  end
  self:put(
    v.buffer.is_fixed and "EARLY" or "BEFORE",
    "%s %s; if (column < %d) %s.load(%s, %s);",
    c_type,
    name,
    self.layout.width,
    name,
    pointer,
    place
  )
  return name, pointer
end

---The variable that holds an operand's pack as it is stored.
---@param operand Term
---@return string
function Writer:stored(operand)
  local v, walk = operand.view, operand.walk
  local known = self.values[v.buffer] or {}
  self.values[v.buffer] = known
  known[operand.key] = known[operand.key]
    or self:load(v, walk[#walk].stride == 1 and "N" or 1, self:place(operand))
  return known[operand.key]
end

---An expression for element `i` of an operand's pack.
---@param operand Term?
---@param otherwise string? if there is no operand
---@return string
function Writer:read(operand, otherwise)
  return operand and self:stored(operand) .. "[i]" or otherwise or ""
end

---A new pack of floats.
---@param expression string of `i`
---@return string
function Writer:pack(expression)
  local name = self:name()
  self:put("BODY", "Pack<N> %s; EACH %s[i] = %s;", name, name, expression)
  return name
end

---Rounds a pack to an operand's dtype, as a step of its own would, and stores it if it is needed.
---@param operand Term
---@param pack string
function Writer:write(operand, pack)
  local v, name = operand.view, self:name()
  self:put("BODY", "const Stored<%s, N> %s(%s);", TYPES[v.dtype], name, pack)
  self.values[v.buffer] = self.values[v.buffer] or {}
  self.values[v.buffer][operand.key] = name
  if not self.is_needed(v) then return end
  self:put(
    "BODY",
    "if (%s) %s.store(%s, %s);",
    self.guard,
    name,
    self:parameter("char *", "written", v),
    (self:place(operand))
  )
end

---Adds up `expression` down the columns. Each band leaves a row, which a later step adds into `to`.
---@param expression string
---@param to View
function Writer:sum(expression, to)
  if not self.is_needed(to) then return end
  local name, width = self:name(), self.layout.width
  local partial = view.new(to.buffer.device, "float32", { self.bands, width })
  table.insert(self.partials, { from = partial, to = to })
  self:put("BEFORE", "Pack<N> %s = {};", name)
  self:put("BODY", "EACH %s[i] += is_inside ? %s : 0;", name, expression)
  local pointer = self:parameter("float *", "written", partial)
  self:put(
    "AFTER",
    "team.write_sums(%s, %s + band * %dLL + left, %d - left);",
    name,
    pointer,
    width,
    width
  )
end

---@param partial { from: View, to: View }
---@return Step
local function final_sum(partial)
  return {
    op = "sum",
    kernel = "reduce",
    device = partial.to.buffer.device,
    compute = "float32",
    inputs = { view.copy(partial.from) },
    outputs = { partial.to },
    attrs = { 0, 0, 1 },
    numbers = {},
  }
end

---Fills in a kernel's skeleton. Each $WORD is a part, one of `words`, or a field of the layout.
---@param skeleton string
---@param words table<string, any>
---@return string
function Writer:source(skeleton, words)
  words.PARAMETERS = table.concat(self.parameters, ", ")
  return (
    skeleton:gsub("%$(%u+)", function(word)
      if self.parts[word] then return table.concat(self.parts[word], "\n    ") end
      local value = words[word] or self.layout[word:lower()]
      return type(value) == "number" and ("%d"):format(value) or tostring(value)
    end)
  )
end

---The launch, whose function is yet to be compiled, and the steps that finish its sums.
---@param kernel { name: string, device: string, header: string, source: string, grid: Grid }
---@return Step[]
function Writer:steps(kernel)
  kernel.grid.starts_early = true
  local inputs, attrs, is_written = launch.encode(0, kernel.grid, self.arguments)
  for i, v in ipairs(inputs) do
    inputs[i] = view.copy(v)
    inputs[i].is_written = is_written[i]
  end
  local steps = {
    {
      op = "launch",
      kernel = "launch",
      name = kernel.name,
      device = kernel.device,
      header = kernel.header,
      source = kernel.source,
      compute = "float32",
      inputs = inputs,
      outputs = {},
      attrs = attrs,
      numbers = {},
    },
  }
  for i, partial in ipairs(self.partials) do
    steps[i + 1] = final_sum(partial)
  end
  return steps
end

---@param layout Layout
---@param bands integer
---@param is_needed fun(v: View): boolean whether anything outside the kernel can see it
---@return Writer
return function(layout, bands, is_needed)
  local self = setmetatable({ is_needed = is_needed, guard = "is_inside", names = 0 }, Writer)
  self.parameters, self.arguments, self.partials = {}, {}, {}
  self:start_chain(layout, bands)
  return self
end
