-- Every public function, given arguments at random, returns or raises an error that blames its caller.
local each_seed = require "spec.support.seeds"
local neap = require "neap"

-- These reach files, the network or the terminal, or leave their mark on the process.
local LEFT_OUT = [[
  save load checkpoint data.read_text data.read_jsonl data.token_file models.load models.save
  tokenizer.load tensorboard plot progress profile serve set_memory_limit empty_cache deterministic
  to_dlpack free distributed.print distributed.set_timeout
  image.load image.save image.folder image.preprocessor audio.load audio.save audio.preprocessor
  onnx.load
]]

local function public_functions(owner, prefix, list)
  for name, value in pairs(owner) do
    local is_wanted = not LEFT_OUT:find("%s" .. prefix .. name .. "%s")
    if is_wanted and (type(value) == "function" or (getmetatable(value) or {}).__call) then
      list[#list + 1] = { name = prefix .. name, call = value }
    elseif is_wanted and type(value) == "table" then
      public_functions(value, prefix .. name .. ".", list)
    end
  end
  table.sort(list, function(a, b) return a.name < b.name end)
  return list
end

local function tensors()
  local freed, cycle = neap.ones(2), {}
  freed:free()
  return {
    neap.ones(2, 3),
    neap.ones(2, 3),
    neap.ones(3, 3):t(),
    neap.ones(3),
    neap.ones {},
    neap.ones(0),
    neap.ones(2, 0),
    neap.ones(1, 2, 3, 4),
    neap.ones(1, 1, 1, 1, 1, 1, 1, 1),
    neap.ones(1):expand(2, 3),
    neap.ones(2, 3, { requires_grad = true }),
    neap.ones(2, 3, { dtype = "bool" }),
    neap.ones(2, 3, { dtype = "bfloat16" }),
    neap.ones(2, 3):to "float8_e4m3",
    neap.tensor({ 1, 2 }, { dtype = "int64" }),
    neap.tensor({ 0, -7, 2 ^ 31 - 1 }, { dtype = "int32" }),
    neap.tensor { 0 / 0, 1 / 0, -1 / 0 },
    freed,
  },
    cycle
end

local NUMBERS = { 0, 1, 1, 2, 3, -1, -9, 0.5, 2 ^ 53, -2 ^ 63, 1e300, 1 / 0, 0 / 0 }

local function others(x, cycle)
  cycle[1] = cycle
  return {
    true,
    false,
    "",
    "float32",
    "cpu",
    "ij->ji",
    "%s\0",
    io.stdout,
    coroutine.create(print),
    function() end,
    {},
    { 1, 2 },
    { 2, 3 },
    { 0 },
    { -1, -1 },
    { 2 ^ 53, 2 ^ 53 },
    { 0 / 0 },
    { "a" },
    { { 1 }, 2 },
    { [2] = 1 },
    { x },
    { x, 1 },
    cycle,
    { wrong = 1 },
    { dtype = "int8" },
    { dtype = "none" },
    { device = 3 },
    { keepdim = true },
  }
end

local function describe_value(value)
  if not neap.is_tensor(value) then return require("pl.pretty").write(value, "") end
  local is_live, shape = pcall(neap.size, value)
  return is_live and ("%s[%s]"):format(value.dtype, table.concat(shape, ", ")) or "a freed tensor"
end

local function try(entry, arguments, count)
  local ok, message = pcall(function() return (entry.call(unpack(arguments, 1, count))) end)
  if ok or tostring(message):find "arguments_spec%.lua:%d+: [%w_.]+: " then return end
  local words = {}
  for i = 1, count do
    words[i] = describe_value(arguments[i])
  end
  return ("%s(%s): %s"):format(entry.name, table.concat(words, ", "), tostring(message))
end

describe("random arguments", function()
  it("never crash a public function, or raise from inside it", function()
    local functions = public_functions(neap, "", {})
    assert.is_true(#functions > 250)
    each_seed(4, function(seed)
      local faults = {}
      math.randomseed(seed)
      for _, entry in ipairs(functions) do
        local some, cycle = tensors()
        local pools, fault = { some, some, NUMBERS, NUMBERS, others(some[1], cycle) }, nil
        for _ = 1, 40 do
          local arguments, count = {}, math.random(0, 4)
          for i = 1, count do
            local pool = i == 1 and math.random() < 0.5 and some or pools[math.random(#pools)]
            arguments[i] = pool[math.random(#pool + 1)]
          end
          fault = fault or try(entry, arguments, count)
        end
        faults[#faults + 1] = fault
      end
      if #faults > 0 then error(table.concat(faults, "\n"), 0) end
    end)
  end)
end)
