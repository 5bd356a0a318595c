-- The templates of a device with shaders: one for each kernel that `expand` and `lower` leave.
local check = require "neap.base.check"
local formula = require "neap.compile.ir.formula"
local view = require "neap.compile.ir.view"

---The kernels in each file of this folder. A file gives a table of ShaderTemplates, by kernel.
local FILES = {
  attention = "attention attention_backward attention_squares",
  decoding = "attention_step",
  gemm = "matmul grouped_matmul",
  gemv = "quantized_linear dequantize",
  lines = "scan argsort searchsorted true_places",
  maps = "elementwise ramp reduce is_sound squares sum_squares norm norm_backward cross_entropy adam clip",
  random = "draw dropout check_weights draw_tokens",
  scatter = "scatter embedding embedding_backward",
  windows = "convolution unfold fold max_pool max_pool_backward avg_pool avg_pool_backward",
}

---Adds the steps that do its work to `f`: shaders, or ops that have some.
---@alias ShaderTemplate fun(f: Expansion, s: Step, target: Target)

---@param s Step
---@param target Target
---@return Step[]
return function(s, target)
  local has_work = not s.outputs[1]
  for _, out in ipairs(s.outputs) do
    has_work = has_work or view.count(out) > 0
  end
  if not has_work then return {} end
  for file, kernels in pairs(FILES) do
    if (" " .. kernels .. " "):find(" " .. s.kernel .. " ", 1, true) then
      local steps = {}
      require("neap.compile.shaders." .. file)[s.kernel](formula(steps, s), s, target)
      return steps
    end
  end
  return check.fail(
    s.op,
    "there is no kernel for it on %s; move its tensors to another device",
    s.device
  )
end
