-- Random programs: written from a seed as Lua source, and run in several ways that must agree.
local Array = require "spec.support.array"
local Draft = require "spec.support.program.draft"
local dtypes = require "spec.support.dtypes"
local moves = require "spec.support.program.moves"
local neap = require "neap"
local plain = require "spec.support.program.plain"

local program = {}

local CALLS = 3 -- a compiled function's last call has gradients to add to, and a recording to replay

local function moves_named(words)
  local list = {}
  for name in words:gmatch "%S+" do
    list[#list + 1] = assert(moves.views[name] or moves.plain[name] or moves.network[name])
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
  ]],
}

-- Rows of floats, in the chains that get fused.
program.wide = {
  most = 60000,
  rows = { 1, 3, 8, 33, 64 },
  widths = { 8, 8, 32, 64, 96, 96, 100, 33, 128 },
  ranks = { 2, 2, 2, 3 },
  dtypes = { "float32", "float32", "float32", "bfloat16", "float32 bfloat16", "float32 float16" },
  moves = moves_named [[
    transpose slice expand view smooth unary binary binary binary binary binary branch where cast
    clone reduce cat update update activation norm norm dropout rope column_sum linear linear
    embedding loss
  ]],
  -- A large eps keeps a step smooth in its gradient.
  optimizers = {
    "AdamW(leaves, { lr = 0.25, eps = 1 })",
    "Adam(leaves, { lr = 0.25, eps = 1 })",
    "SGD(leaves, { lr = 2 ^ -12, momentum = 0.5 })",
    "RMSprop(leaves, { lr = 2 ^ -5, eps = 1 })",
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
    table.insert(lines, "opt:step()")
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

local function compose(draft)
  local profile, shape = draft.profile, {}
  draft.dtypes = dtypes.list(draft:one_of(profile.dtypes))
  draft.optimizer = profile.optimizers and draft:chance(0.4) and draft:one_of(profile.optimizers)
    or nil
  for d = 1, draft:one_of(profile.ranks) do
    table.insert(
      shape,
      1,
      d == 3 and draft:whole(1, 3) or draft:one_of(d == 1 and profile.widths or profile.rows)
    )
  end
  draft:input(shape, draft.dtypes[1])
  draft:input(shape, draft:one_of(draft.dtypes))
  -- Views made outside let arguments and upvalues share memory.
  local outside = add_lines(draft, VIEWS, draft:one_of { 0, 1, 2 })
  for _, v in ipairs { unpack(draft.variables, 3) } do
    if v.memory.is_leaf then -- its view has a history, which a backward pass may not leave by
      outside, draft.variables = "", { unpack(draft.variables, 1, 2) }
    end
  end
  local arguments = { unpack(draft.variables, 3) }
  local body = add_lines(draft, profile.moves, draft:whole(3, 16))
  local results = { draft.variables[#draft.variables], draft:pick(), draft:pick() }
  for _, input in ipairs(draft.inputs) do
    if draft:chance(0.5) then table.insert(arguments, input.variable) end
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

function program.text(written)
  local lines = {}
  for i, input in ipairs(written.inputs) do
    local shape, leaf = table.concat(input.shape, ", "), input.is_leaf and " leaf" or ""
    lines[i] = ("-- %s is %s [%s]%s"):format(input.variable.name, input.dtype, shape, leaf)
  end
  return table.concat(lines, "\n") .. "\n" .. written.source
end

-- Calls the program several times, and lists all that can be seen after each call. Earlier results
-- are looked at again, since a later call must leave them alone.
local function observe(written, engine)
  local scope, leaves, seen, results = { neap = engine.library, slice = engine.slice }, {}, {}, {}
  for _, input in ipairs(written.inputs) do
    scope[input.variable.name] = engine.make(Draft.contents(input, 0), input.is_leaf)
    if input.is_leaf then table.insert(leaves, scope[input.variable.name]) end
  end
  scope.leaves = leaves
  function scope.backward(loss) engine.backward(loss, leaves) end
  local fn, arguments = setfenv(assert(loadstring(written.source)), scope)()
  fn = engine.wrap and engine.wrap(fn) or fn
  for call = 1, CALLS do
    local function see(what, x)
      seen[#seen + 1] = { what = ("%s after call %d"):format(what, call), engine.read(x) }
    end
    for _, input in ipairs(written.inputs) do
      local fresh = engine.make(Draft.contents(input, call), false)
      local is_kept = written.trains and input.is_leaf and call % 2 == 0
      if not is_kept then neap.no_grad(fresh.copy_, scope[input.variable.name], fresh) end
    end
    neap.seed(call)
    for _, result in ipairs { fn(unpack(arguments)) } do
      results[#results + 1] = result
    end
    for i, result in ipairs(results) do
      see("result " .. i, result)
    end
    for _, input in ipairs(written.inputs) do
      local name = input.variable.name
      local x = scope[name]
      see(name, x)
      if input.is_leaf then
        see("the gradient of " .. name, (x.grad or x:detach():mul(0)):to(x.dtype))
      end
    end
  end
  return seen
end

function program.run_plain(written)
  return observe(written, {
    library = plain,
    slice = plain.slice,
    make = function(x) return plain.tensor(Array.from_tensor(x), x.dtype) end,
    backward = function(loss, leaves) loss:backward(leaves) end,
    read = function(x)
      return neap.tensor({ unpack(x:values()) }, { dtype = "float64" }):view(x.shape), x.dtype
    end,
  })
end

-- `wrap` may be neap.compile.
function program.run(written, device, wrap)
  return observe(written, {
    library = neap,
    wrap = wrap,
    slice = function(x, ranges) return x[ranges] end,
    make = function(x, is_leaf)
      x = x:to(device)
      x.requires_grad = is_leaf
      return x
    end,
    backward = function(loss) loss:backward() end,
    read = function(x) return x:detach():to("cpu", "float64"):clone(), x.dtype end,
  })
end

-- Raises unless two runs saw the same. Errors are measured against the largest value, or 1, since
-- the terms of a sum may have cancelled.
function program.compare(written, title, got, wanted)
  for i, each in ipairs(wanted) do
    local a, b, what = got[i][1], each[1], title .. ": " .. each.what
    local function kind(x, dtype) return ("%s [%s]"):format(dtype, table.concat(x.shape, ", ")) end
    if kind(unpack(got[i])) ~= kind(unpack(each)) then
      error(("%s is %s, not %s"):format(what, kind(unpack(got[i])), kind(unpack(each))), 0)
    end
    if a:numel() > 0 then
      local gap, scale = (a - b):abs():max():item(), math.max(b:abs():max():item(), 1)
      local allowed = dtypes.is_float(each[2]) and 8 * written.tolerance * scale or 0
      if gap > allowed or gap ~= gap then
        error(("%s is off by %g among values up to %g"):format(what, gap, scale), 0)
      end
    end
  end
end

return program
