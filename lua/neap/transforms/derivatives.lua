-- jvp, jacobian and hessian. All come from the gradient rules: a backward pass is linear in its
-- upstream gradient, so a second pass, through the first, multiplies by the Jacobian itself.
local check = require "neap.base.check"
local core = require "neap.core"
local dtype = require "neap.base.dtype"
local levels = require "neap.base.levels"
local tree = require "neap.transforms.tree"
local vmap = require "neap.transforms.vmap"

local ops = core.ops

local M = {}

---@alias MaybeTensors (Tensor|false)[] with false or nil for zeros

---One recorded call of a function.
---@class Evaluation
---@field name string of the transform
---@field sources Tensor[] the inputs that derivatives are taken for
---@field results table as `pack` makes
---@field outputs Tensor[] the tensors among those
---@field keeps_graph boolean whether anything outside may differentiate the derivatives

---@param g Tensor
---@return Tensor
local function pass(g) return g end

---A tensor like `x` at which a backward pass can end, whatever else uses `x`.
---@param x Tensor
---@return Tensor
local function source_of(x) return core.link(x, { x }, pass) end

---@param like Tensor
---@param shape integer[]
---@return Tensor
local function zeros(like, shape) return ops.full(0, like.dtype, like.device, shape) end

---The gradients of the targets, in one pass from all the roots; false where there is none.
---@param roots MaybeTensors
---@param upstreams MaybeTensors
---@param targets Tensor[]
---@param keeps_graph boolean
---@return MaybeTensors
local function pull(roots, upstreams, targets, keeps_graph)
  local joint
  for i, root in ipairs(roots) do
    local upstream = upstreams[i]
    if root and upstream and root.requires_grad then
      joint = joint or ops.full(0, "float32", root.device)
      joint = core.link(joint, { joint, root }, function(g) return g, upstream end)
    end
  end
  return joint and targets[1] and core.backward(joint, nil, true, keeps_graph, targets) or {}
end

---A function that gives the outputs' tangents for those of the sources.
---@param run Evaluation
---@return fun(tangents: MaybeTensors): MaybeTensors
local function linearised(run)
  local upstreams = {}
  for i, y in ipairs(run.outputs) do
    upstreams[i] = source_of(ops.expand(zeros(y, {}), y.shape))
  end
  local grads = levels.run(levels.new "transpose", pull, run.outputs, upstreams, run.sources, true)
  return function(tangents) return pull(grads, tangents, upstreams, run.keeps_graph) end
end

---@param name string
---@param x Tensor
local function check_input(name, x)
  if not dtype.has_gradient(x.dtype) or x.dtype:find "^float8" then
    check.fail(name, "a tensor of %s cannot have a derivative", x.dtype)
  end
end

---Calls `fn`, with a source for each tensor that has an entry in `chosen`, and records it even under
---`no_grad`.
---@param name string
---@param fn function
---@param arguments table
---@param chosen table see `tree.map`
---@param on_source fun(source: Tensor, entry: any)
---@return Evaluation
local function evaluate(name, fn, arguments, chosen, on_source)
  local mark, first, sources, versions = core.mark(), core.leaf_number() + 1, {}, {}
  local given = tree.map(name, function(x, entry)
    if not entry then return x end
    check_input(name, x)
    local source = source_of(x)
    sources[#sources + 1], versions[#sources + 1] = source, core.version(x)
    on_source(source, entry)
    return source
  end, arguments, chosen)
  local recording, autocast, is_float8 = core.modes()
  core.set_modes(true, autocast, is_float8)
  local outcome =
    tree.pack(pcall(levels.run, levels.new "derivative", fn, unpack(given, 1, given.n)))
  core.set_modes(recording, autocast, is_float8)
  local results = tree.pack(core.spare(mark, check.conclude(unpack(outcome, 1, outcome.n))))
  for i, source in ipairs(sources) do
    if core.version(source) ~= versions[i] then
      check.fail(name, "the function changed an input in place; it must clone it first")
    end
  end
  tree.refuse_sparse(name, "a result", results)
  local outputs, keeps_graph = tree.tensors(name, results), false
  if not outputs[1] then check.fail(name, "the function returned no tensor") end
  for _, y in ipairs(outputs) do
    keeps_graph = keeps_graph or recording and select(2, core.ancestry(y, first))
  end
  return {
    name = name,
    sources = sources,
    results = results,
    outputs = outputs,
    keeps_graph = keeps_graph,
  }
end

---@param run Evaluation
---@param list any[] an entry for each output
---@return any ... the results, with those in place of the outputs
local function as_results(run, list)
  return unpack(tree.filled(run.name, run.results, list), 1, run.results.n)
end

---@param x Tensor
---@param tangent any
local function check_tangent(x, tangent)
  local shape = check.shape_text(check.argument("jvp", "a tangent", "tensor", tangent).shape)
  if shape ~= check.shape_text(x.shape) or tangent.device ~= x.device then
    local format = "a tangent is %s on %s, and its input is %s on %s"
    check.fail("jvp", format, shape, tangent.device, check.shape_text(x.shape), x.device)
  elseif dtype.is_complex(tangent.dtype) and not dtype.is_complex(x.dtype) then
    check.fail("jvp", "a tangent is %s, and its input is real", tangent.dtype)
  end
end

---Refuses a tangent that has no tensor to belong to, which would count as zero.
---@param input any
---@param tangent any
local function check_owned(input, tangent)
  if tangent == false or check.is_tensor(input) then return end
  if tree.is_branch(input) then
    for key, entry in pairs(tree.is_branch(tangent) and tangent or {}) do
      check_owned(input[key], entry)
    end
  elseif type(tangent) == "number" or type(tangent) == "table" or check.is_tensor(tangent) then
    local format = "a tangent is given for %s; only tensors have them, so give false"
    check.fail("jvp", format, input == nil and "an input that is missing" or check.describe(input))
  end
end

---The inputs and the tangents as lists of arguments.
---@param inputs any
---@param tangents any
---@return table
---@return table
local function read_lists(inputs, tangents)
  if check.is_tensor(inputs) then return read_lists({ inputs }, { tangents }) end
  local count = tree.is_branch(inputs) and #inputs or 0
  if count == 0 or not tree.is_branch(tangents) then
    check.fail("jvp", "inputs and tangents must be two tensors, or two lists of arguments")
  elseif #tangents ~= count then
    local format = "there are %d inputs and %d tangents; give false for an input that is constant"
    check.fail("jvp", format, count, #tangents)
  end
  tree.map("jvp", function(x, tangent)
    if tangent ~= false then check_tangent(x, tangent) end
    return x
  end, inputs, tangents)
  check_owned(inputs, tangents)
  return { n = count, unpack(inputs, 1, count) }, tangents
end

---@param fn function
---@param inputs TensorTree
---@param tangents TensorTree
---@param ... nil
---@return TensorTree value
---@return TensorTree tangent
function M.jvp(fn, inputs, tangents, ...)
  check.argument("jvp", "fn", "callable", fn)
  if select(1, ...) ~= nil then check.fail("jvp", "argument 4 is one too many") end
  local arguments, chosen = read_lists(inputs, tangents)
  local directions, are_tracked = {}, false
  local run = evaluate("jvp", fn, arguments, chosen, function(_, tangent)
    directions[#directions + 1], are_tracked = tangent, are_tracked or tangent.requires_grad
  end)
  local mark, values, has_history = core.mark(), {}, run.keeps_graph
  run.keeps_graph = has_history or are_tracked and core.modes()
  local found = linearised(run)(directions)
  for i, y in ipairs(run.outputs) do
    values[i], found[i] = has_history and y or y:detach(), found[i] or zeros(y, y.shape)
    if not run.keeps_graph then found[i] = found[i]:detach() end
  end
  core.keep(mark, values, found)
  if run.results.n == 1 then return as_results(run, values), (as_results(run, found)) end
  return { as_results(run, values) }, { as_results(run, found) }
end

local EACH = { in_dims = 1, out_dims = 1, randomness = "same" }

---What `fn` gives for each tensor like `x` that has a single 1, along a new first dimension.
---@param x Tensor
---@param fn fun(unit: Tensor): MaybeTensors
---@return MaybeTensors
local function over_basis(x, fn)
  local count = x:numel()
  if count == 0 then return {} end
  if count == 1 then return fn(ops.full(1, x.dtype, x.device, x.shape)) end
  local places = ops.ramp(1, 1, "int64", x.device, count)
  return vmap.call(
    fn,
    EACH,
    places:unsqueeze(2):eq(places):to(x.dtype):view(count, unpack(x.shape))
  )
end

---For each mode, the blocks of the Jacobian by output and by source, as matrices.
---@type table<string, fun(run: Evaluation): MaybeTensors[]>
local MODES = {}

function MODES.reverse(run)
  local blocks = {}
  for i, y in ipairs(run.outputs) do
    local function rows(unit) return pull({ y }, { unit }, run.sources, run.keeps_graph) end
    blocks[i] = y.requires_grad and over_basis(y, rows) or {}
  end
  return blocks
end

function MODES.forward(run)
  local blocks, push = {}, linearised(run)
  for j, x in ipairs(run.sources) do
    local columns = over_basis(x, function(unit) return push { [j] = unit } end)
    for i, y in ipairs(run.outputs) do
      blocks[i] = blocks[i] or {}
      blocks[i][j] = columns[i]
        and columns[i]:reshape(x:numel(), y:numel()):t():to(x.dtype, x.device)
    end
  end
  return blocks
end

---A complex function has one Jacobian only if it is holomorphic.
---@param name string
---@param tensors Tensor[]
local function check_real(name, tensors)
  for _, x in ipairs(tensors) do
    if dtype.is_complex(x.dtype) then
      check.fail(name, "got %s; have the function take and give view_as_real of it", x.dtype)
    end
  end
end

---@param name string
---@param fn function
---@param options JacobianOptions
---@param ... any
---@return any ...
local function jacobian_at(name, fn, options, ...)
  local arguments, argnums, chosen, picked = tree.pack(...), options.argnums, {}, {}
  for i = 1, arguments.n do
    chosen[i] = false
  end
  for i, at in ipairs(type(argnums) == "table" and argnums or { argnums }) do
    at = check.position(name, "argument", at, arguments.n)
    if chosen[at] then check.fail(name, "argument %d is listed twice", at) end
    tree.refuse_sparse(name, "an input", arguments[at])
    if not tree.tensors(name, arguments[at])[1] then
      check.fail(name, "argument %d is %s, and holds no tensor", at, check.describe(arguments[at]))
    end
    chosen[at], picked[i] = true, at
  end
  local given
  local run = evaluate(name, function(...)
    given = tree.pack(...)
    return fn(...)
  end, arguments, chosen, pass)
  check_real(name, run.sources)
  check_real(name, run.outputs)
  local mark, made, places, inputs = core.mark(), {}, {}, {}
  for j, source in ipairs(run.sources) do
    places[source] = j
  end
  for i, at in ipairs(picked) do
    inputs[i] = given[at]
  end
  local blocks = MODES[options.mode](run)
  for i, y in ipairs(run.outputs) do
    local row = blocks[i]
    blocks[i] = tree.map(name, function(x)
      local block = row[places[x]]
      local shape = table.move(x.shape, 1, x.ndim, y.ndim + 1, y.shape)
      block = block and block:reshape(shape) or zeros(x, shape)
      made[#made + 1] = run.keeps_graph and block or block:detach()
      return made[#made]
    end, type(argnums) == "table" and inputs or inputs[1])
  end
  core.keep(mark, made)
  return as_results(run, blocks)
end

---@param name string
---@return fun(...): function, JacobianOptions
local function reader(name)
  local read = check.signature(name, "fn:callable", { argnums = { "wholes", 1 }, mode = "reverse" })
  return function(...)
    local fn, options = read(...)
    if not MODES[options.mode] then
      check.fail(name, "mode is '%s'; it must be 'reverse' or 'forward'", options.mode)
    end
    return fn, options
  end
end

local read_jacobian, read_hessian = reader "jacobian", reader "hessian"

---@param ... function|JacobianOptions
---@return function
function M.jacobian(...)
  local fn, options = read_jacobian(...)
  return function(...) return jacobian_at("jacobian", fn, options, ...) end
end

---@param ... function|JacobianOptions
---@return function
function M.hessian(...)
  local fn, options = read_hessian(...)
  local inner = { argnums = options.argnums, mode = "reverse" }
  local function gradient(...) return jacobian_at("hessian", fn, inner, ...) end
  return function(...) return jacobian_at("hessian", gradient, options, ...) end
end

return M
