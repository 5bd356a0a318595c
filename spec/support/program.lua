-- Random programs: written from a seed as Lua source, and run in several ways that must agree.
local Array = require "spec.support.array"
local Draft = require "spec.support.program.draft"
local dtypes = require "spec.support.dtypes"
local judge = require "spec.support.program.judge"
local moves = require "spec.support.program.moves"
local neap = require "neap"
local network = require "spec.support.program.network"
local plain = require "spec.support.program.plain"

local program = {}

local CALLS = 3 -- a compiled function's last call has gradients to add to, and a recording to replay
local MOST_RESULTS = 6

local function moves_named(words)
  local list = {}
  for name in words:gmatch "%S+" do
    list[#list + 1] = assert(moves.views[name] or moves.plain[name] or network[name], name)
  end
  return list
end

local VIEWS = moves_named "transpose slice select expand view"

-- Tiny tensors of every kind, and only ops that have a plain reference.
program.small = {
  most = 200,
  rows = { 1, 2, 2, 3, 3, 4, 5 },
  widths = { 0, 1, 1, 2, 2, 3, 3, 3, 4, 4, 5, 7 },
  ranks = { 0, 1, 2, 2, 2, 3 },
  dtypes = {
    "float64",
    "float32",
    "float32 float64 int64",
    "float32 int32 int16 uint8 bool",
    "float32 bfloat16",
    "float32 float16 int64",
  },
  moves = moves_named [[
    transpose slice slice select expand view smooth unary binary binary binary branch where cast
    cast clone clone reduce along matmul cat ids update update update update_input update_input
    reshape overlap overlap
  ]],
}

local NETWORK = moves_named [[
  transpose slice expand view reshape smooth unary binary binary binary binary binary branch where
  cast clone cat update update update_input overlap activation activation halves permute rearrange
  reduction reduction reduction centre norm written_norm written_norm softmax written_softmax dropout
  rope written_rope linear linear product attention embedding gather scatter loss written_loss head
]]

-- A large eps keeps a step smooth in its gradient.
local OPTIMIZERS = {
  "AdamW(leaves, { lr = 0.25, eps = 1 })",
  "AdamW(leaves, { lr = 0.125, eps = 1, weight_decay = 0.5 })",
  "Adam(leaves, { lr = 0.25, eps = 1 })",
  "SGD(leaves, { lr = 2 ^ -12, momentum = 0.5 })",
  "SGD(leaves, { lr = 2 ^ -10, weight_decay = 8 })",
  "RMSprop(leaves, { lr = 2 ^ -5, eps = 1 })",
}

local WRITTEN_STEP = [[
neap.no_grad(function()
  for _, p in ipairs(leaves) do
    if p.grad then p:mul_(0.875):sub_(p.grad:mul(0.125):tanh():mul(0.125)) end
  end
end)]]

-- Rows, in the chains that get fused.
program.wide = {
  most = 60000,
  rows = { 1, 2, 3, 8, 33, 64 },
  widths = { 8, 8, 32, 64, 96, 96, 100, 33, 128, 1000 },
  ranks = { 2, 2, 2, 3 },
  dtypes = {
    "float32",
    "float32",
    "float32",
    "float64",
    "bfloat16",
    "float32 bfloat16",
    "bfloat16 float32",
    "float32 float16",
    "float16",
    "float32 int64 int32 bool",
  },
  moves = NETWORK,
  optimizers = OPTIMIZERS,
}

-- The same at sizes for a GPU. A share of the programs start as `layers` do, with a large product.
program.large = {
  most = 12e6,
  rows = { 1, 2, 7, 128, 257, 512, 1000, 2048, 2048, 3001, 4096 },
  widths = { 64, 64, 96, 256, 768, 768, 1000, 1024, 1024, 4096, 5003, 20000 },
  ranks = { 2, 2, 2, 3 },
  dtypes = {
    "float32",
    "float32",
    "float64",
    "bfloat16",
    "bfloat16",
    "float32 bfloat16",
    "bfloat16 float32",
    "float32 float16",
    "float32 int64 int32 bool",
  },
  moves = NETWORK,
  optimizers = OPTIMIZERS,
  layers = {
    share = 0.35,
    shapes = { { 2048, 256 }, { 2304, 256 }, { 4, 1024, 256 }, { 2049, 768 }, { 2048, 1024 } },
    moves = moves_named "linear linear head",
  },
}

local function add_lines(draft, choices, count)
  for _ = 1, 20 * count do
    if #draft.lines >= count then break end
    local v = draft:pick()
    draft:one_of(choices)(draft, v, v.tensor)
  end
  local text = table.concat(draft.lines, "\n")
  draft.lines = {}
  return text
end

-- Lines that differentiate the results and may train, unless a tensor that this needs has been overwritten.
local function backward_line(draft, results)
  local terms = {}
  for _, v in ipairs(results) do
    if v.tensor.requires_grad then
      local term = draft:chance(0.7) and "%s:mul(0.25):sin():sum()" or "%s:sum()"
      if v.tensor:numel() > 2 ^ 16 then term = term .. ":mul(2 ^ -8)" end
      terms[#terms + 1] =
        term:format(v.name .. (v.tensor.dtype == "float64" and "" or ":to('float32')"))
    end
  end
  if #terms == 0 then return "" end
  local loss = table.concat(terms, ":add(") .. (")"):rep(#terms - 1)
  draft.attempt = loss
  local ok, message = pcall(neap.backward, draft:evaluate(loss))
  if not ok and not tostring(message):find "in place" then error(message, 0) end
  if not ok then return "" end
  local lines = { ("backward(%s)"):format(loss) }
  if draft.optimizer then
    if draft:chance(0.7) then table.insert(lines, 1, "opt:zero_grad()") end
    if draft:chance(0.5) then table.insert(lines, "neap.optim.clip_grad_norm(leaves, 30)") end
    table.insert(lines, draft:chance(0.2) and WRITTEN_STEP or "opt:step()")
  end
  return table.concat(lines, "\n")
end

local function names_of(variables)
  local names = {}
  for i, v in ipairs(variables) do
    names[i] = v.name
  end
  return table.concat(names, ", ")
end

local function first_shape(draft)
  local rank, shape, count = draft:one_of(draft.profile.ranks), {}, 1
  for d = 1, rank do
    shape[d] = d == rank and draft:width(count)
      or d == rank - 1 and draft:one_of(draft.profile.rows)
      or draft:whole(1, 3)
    count = count * shape[d]
  end
  return shape
end

-- The variables that no line reads, so that most lines count, and at times two others.
local function choose_results(draft)
  local results = { draft:pick(), (draft:pick()) }
  for i = #draft.variables, 1, -1 do
    local v = draft.variables[i]
    local is_loose = not v.is_used and not v.memory.is_input
    if is_loose and #results < MOST_RESULTS then table.insert(results, v) end
  end
  return #results > 2 and draft:chance(0.5) and { unpack(results, 3) } or results
end

local function compose(draft)
  local profile = draft.profile
  local layers = profile.layers and draft:chance(profile.layers.share) and profile.layers
  draft.dtypes = dtypes.list(layers and "bfloat16 float32" or draft:one_of(profile.dtypes))
  draft.optimizer = profile.optimizers and draft:chance(0.4) and draft:one_of(profile.optimizers)
    or nil
  local shape = layers and draft:one_of(layers.shapes) or first_shape(draft)
  draft:input(shape, draft.dtypes[1])
  draft:input(shape, layers and draft.dtypes[1] or draft:one_of(draft.dtypes))
  -- Views made outside let arguments and upvalues share memory.
  local outside = add_lines(draft, VIEWS, layers and 0 or draft:one_of { 0, 1, 2 })
  for _, v in ipairs { unpack(draft.variables, 3) } do
    if v.memory.is_leaf then -- its view has a history, which a backward pass may not leave by
      outside, draft.variables = "", { unpack(draft.variables, 1, 2) }
    end
  end
  local arguments = { unpack(draft.variables, 3) }
  local body = layers and add_lines(draft, layers.moves, 1) .. "\n" or ""
  body = body .. add_lines(draft, profile.moves, draft:whole(layers and 1 or 3, 16))
  local results = choose_results(draft)
  for _, input in ipairs(draft.inputs) do
    if draft:chance(0.5) then
      table.insert(arguments, input.variable)
      input.is_replaced = outside == "" and not input.is_leaf and draft:chance(0.5)
    end
  end
  local ending = backward_line(draft, results)
  if ending:find "opt:" then
    outside = ("%s\nlocal opt = neap.optim.%s"):format(outside, draft.optimizer)
  end
  return ("%s\nreturn function(%s)\n%s\n%s\nreturn %s\nend, { %s }"):format(
    outside,
    names_of(arguments),
    body,
    ending,
    names_of(results),
    names_of(arguments)
  )
end

-- Returns nil for the few seeds whose values grow too large to judge.
function program.write(profile, seed)
  local draft = Draft.new(seed, profile)
  local ok, source = pcall(compose, draft)
  if not ok then
    error(
      ("%s\nin %s, after:\n%s"):format(source, draft.attempt, table.concat(draft.lines, "\n")),
      0
    )
  end
  if draft.is_wild then return end
  return {
    source = source,
    inputs = draft.inputs,
    tolerance = draft.tolerance,
    trains = draft.optimizer ~= nil,
  }
end

local function literal(value)
  if type(value) == "string" then return ("%q"):format(value) end
  return type(value) == "table" and "{ " .. table.concat(value, ", ") .. " }" or tostring(value)
end

-- A script that checks the program again, when run from the root of the checkout.
function program.text(written, device)
  local lines = { 'require("spec.support.program").check({', "  inputs = {" }
  for _, input in ipairs(written.inputs) do
    local fields = {}
    for key in ("name dtype shape seed highest is_leaf is_replaced"):gmatch "%S+" do
      if input[key] then table.insert(fields, key .. " = " .. literal(input[key])) end
    end
    table.insert(lines, ("    { %s },"):format(table.concat(fields, ", ")))
  end
  return ("%s\n  },\n  tolerance = %s,\n  trains = %s,\n  source = [=[\n%s\n]=],\n}, %q)"):format(
    table.concat(lines, "\n"),
    written.tolerance,
    written.trains,
    (written.source:gsub("^\n", ""):gsub("\n\n", "\n")),
    device or "cpu"
  )
end

-- Calls the program several times, and lists all that can be seen after each call. Earlier results
-- are looked at again, since a later call must leave them alone.
local function observe(written, engine)
  local scope, leaves, results = { neap = engine.library, slice = engine.slice }, {}, {}
  local seen = { device = engine.device }
  for _, input in ipairs(written.inputs) do
    scope[input.name] = engine.make(Draft.contents(input, 0, engine.device), input.is_leaf)
    if input.is_leaf then table.insert(leaves, scope[input.name]) end
  end
  scope.leaves, scope.ipairs = leaves, ipairs
  function scope.backward(loss) engine.backward(loss, leaves) end
  local fn, arguments = setfenv(assert(loadstring(written.source)), scope)()
  fn = engine.prepare and engine.prepare(fn) or fn
  for call = 1, CALLS do
    local function see(name, x, subject)
      local what = ("%s after call %d"):format(name, call)
      seen[#seen + 1] = { what = what, subject = subject or name, engine.read(x) }
    end
    for _, input in ipairs(written.inputs) do
      local old = scope[input.name]
      local fresh = engine.make(Draft.contents(input, call, engine.device), false)
      if input.is_replaced then
        for i, argument in ipairs(arguments) do
          if rawequal(argument, old) then arguments[i] = fresh end
        end
        scope[input.name] = fresh
      elseif not (written.trains and input.is_leaf and call % 2 == 0) then
        neap.no_grad(fresh.copy_, old, fresh)
      end
    end
    neap.seed(call)
    for _, result in ipairs { fn(unpack(arguments)) } do
      results[#results + 1] = result
    end
    for i, result in ipairs(results) do
      local count = #results / call
      local subject = "result " .. (i - 1) % count + 1
      see(("%s of call %d"):format(subject, math.ceil(i / count)), result, subject)
    end
    for _, input in ipairs(written.inputs) do
      local x = scope[input.name]
      see(input.name, x)
      if input.is_leaf then
        see("the gradient of " .. input.name, (x.grad or x:detach():mul(0)):to(x.dtype))
      end
    end
  end
  return seen
end

function program.run_plain(written)
  return observe(written, {
    library = plain,
    device = "cpu",
    slice = plain.slice,
    make = function(x) return plain.tensor(Array.from_tensor(x), x.dtype) end,
    backward = function(loss, leaves) loss:backward(leaves) end,
    read = function(x)
      return neap.tensor({ unpack(x:values()) }, { dtype = "float64" }):view(x.shape), x.dtype
    end,
  })
end

-- `prepare` wraps the program's function, as neap.compile does.
function program.run(written, device, prepare)
  return observe(written, {
    library = neap,
    device = device,
    prepare = prepare,
    slice = function(x, ranges) return x[ranges] end,
    make = function(x, is_leaf)
      x.requires_grad = is_leaf or false
      return x
    end,
    backward = function(loss) loss:backward() end,
    read = function(x) return x:detach():clone(), x.dtype end,
  })
end

-- The same program with every float in float64.
local function widened(written)
  local source = written.source:gsub("neap%.autocast%('%w+', neap%.(%w+), ", "neap.%1(")
  local wide = { source = source:gsub("'b?float%d+'", "'float64'"), trains = written.trains }
  wide.inputs = {}
  for i, input in ipairs(written.inputs) do
    local dtype = dtypes.is_float(input.dtype) and "float64" or input.dtype
    wide.inputs[i] = setmetatable({ dtype = dtype }, { __index = input })
  end
  return wide
end

-- Raises unless two runs saw the same.
function program.compare(written, title, got, wanted)
  local problem = judge(
    got,
    wanted,
    written.tolerance,
    function() return program.run(widened(written), wanted.device) end
  )
  if problem then error(title .. ": " .. problem, 0) end
end

-- Raises unless the program does the same when compiled.
function program.check(written, device, compile)
  local eager = program.run(written, device)
  program.compare(written, "compiled", program.run(written, device, compile or neap.compile), eager)
end

return program
