-- Runs ONNX's own test cases: folders of a model.onnx, with inputs and outputs as protocol buffers.
local file = require "neap.io.file"
local files = require "spec.support.files"
local lfs = require "lfs"
local neap = require "neap"
local protobuf = require "neap.onnx.protobuf"
local tensors = require "neap.onnx.tensors"
local write = require "spec.onnx.write"

local cases = {}

local SCHEMA = protobuf.schema {
  Sequence = "3:tensors:Tensor*",
  Optional = "3:tensor:Tensor 5:sequence:Sequence",
}
for name, fields in pairs(require("neap.onnx.schema").fields) do
  SCHEMA.fields[name] = fields
end

local function read_value(path, declared)
  local message = declared.optional and "Optional" or declared.sequence and "Sequence" or "Tensor"
  return file.read("case", path, function(reader)
    return protobuf.read(reader, SCHEMA, message, function(proto)
      if declared.optional then proto = proto.tensor or proto.sequence end
      if not (proto and proto.tensors) then return proto and tensors.read(reader, proto) end
      local list = {}
      for i, each in ipairs(proto.tensors) do
        list[i] = tensors.read(reader, each)
      end
      return list
    end)
  end)
end

local LIMITS = { rtol = 1e-3, atol = 1e-7, equal_nan = true } -- those of ONNX's runner
local ROUNDING = { float64 = 2 ^ -51, float32 = 2 ^ -22, float16 = 2 ^ -9, bfloat16 = 2 ^ -6 }

local function layout(x) return x.dtype .. " [" .. table.concat(x.shape, ", ") .. "]" end

-- How a value differs, if it does, and whether that is only in the last two bits of 1 or its largest.
local function difference(wanted, got)
  if not (neap.is_tensor(wanted) and neap.is_tensor(got)) then
    if type(wanted) ~= type(got) or wanted and #wanted ~= #got then
      return "another kind of value"
    end
    for i, x in ipairs(wanted or {}) do
      local problem = difference(x, got[i])
      if problem then return problem end
    end
    return nil
  end
  if layout(wanted) ~= layout(got) then return layout(got) .. ", not " .. layout(wanted) end
  if not wanted.dtype:find "float" then
    return wanted:ne(got):any():item() and "other integers" or nil
  end
  if got:detach():to("float64"):allclose(wanted:to "float64", LIMITS) then return nil end
  local gap = (got:to "float64" - wanted):abs():max():item()
  local scale = math.max(wanted:abs():max():item(), 1)
  return ("off by %g"):format(gap), scale < math.huge and gap <= ROUNDING[wanted.dtype] * scale
end

-- A test of these holds NumPy's draws, so only the shape, the dtype and the range can agree.
local function is_random(path)
  local bytes = files.read(path)
  for name in
    ("Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike"):gmatch "%S+"
  do
    if bytes:find(write.field(4, name), 1, true) then return true end -- a node's op_type
  end
end

-- Draws within the whole numbers round those that are wanted are taken for those.
local function forgiven(wanted, got)
  if layout(wanted) ~= layout(got) then return got end
  local wide, drawn = wanted:to "float64", got:to "float64"
  local is_inside = drawn:ge(wide:min():floor()):logical_and(drawn:le(wide:max():ceil()))
  return neap.where(is_inside, wanted, got)
end

local function run(folder, wrap)
  local model, slight = neap.onnx.load(folder .. "/model.onnx"), nil
  local is_drawn = is_random(folder .. "/model.onnx")
  for name in lfs.dir(folder) do
    if name:find "^test_data_set" then
      local prefix, inputs = folder .. "/" .. name, {}
      for i, entry in ipairs(model.inputs) do
        inputs[entry.name] = read_value(("%s/input_%d.pb"):format(prefix, i - 1), entry)
      end
      local outputs = wrap(model)(inputs)
      for i, entry in ipairs(model.outputs) do
        local wanted = read_value(("%s/output_%d.pb"):format(prefix, i - 1), entry)
        local got = outputs[entry.name]
        local problem, is_slight = difference(wanted, is_drawn and forgiven(wanted, got) or got)
        if problem and not is_slight then return "wrong", entry.name .. " is " .. problem end
        slight = slight or problem
      end
    end
  end
  return is_drawn and "random" or slight and "near" or "passed", slight
end

-- "passed", "near", "random", "refused" if an error names what is not supported, or else "wrong"; and why.
-- `wrap` may give a function to call in place of the model.
function cases.judge(folder, wrap)
  local ok, verdict, reason = pcall(run, folder, wrap or function(model) return model end)
  if ok then return verdict, reason end
  local is_named = verdict:find "not supported" or wrap and verdict:find "given to compile"
  return is_named and "refused" or "wrong", verdict
end

-- For each verdict, a line on each case in a folder of them.
function cases.judge_all(top, wrap)
  local lines = { passed = {}, near = {}, random = {}, refused = {}, wrong = {} }
  for name in lfs.dir(top) do
    if lfs.attributes(("%s/%s/model.onnx"):format(top, name)) then
      local verdict, reason = cases.judge(top .. "/" .. name, wrap)
      table.insert(lines[verdict], name .. ": " .. (reason or ""))
    end
  end
  return lines
end

return cases
