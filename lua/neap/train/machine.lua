-- What a job takes from the machine when its user does not say.
local capabilities = require "neap.base.capabilities"
local ceiling = require "neap.ops.ceiling"
local check = require "neap.base.check"
local core = require "neap.core"
local devices = require "neap.base.devices"
local distributed = require "neap.distributed"

local machine = {}

-- NVIDIA's dense bfloat16 TFLOP/s, by a piece of the card's name. The first that fits counts.
local PEAKS = {
  { "H100 PCIe", 756 },
  { "H100 NVL", 835 },
  { "H200 NVL", 835 },
  { "H100", 989 },
  { "H200", 989 },
  { "A100", 312 },
}

---@param given string?
---@return string device where "cuda" is this rank's GPU
function machine.device(given)
  local device = core.describe(given or distributed.device())
  return given == "cuda" and distributed.device() or device
end

---@param device string
---@param given string?
---@return string dtype for `autocast`
function machine.precision(device, given)
  if given and not (" float32 bfloat16 float8 "):find(" " .. given .. " ", 1, true) then
    check.fail(
      "train",
      "the precision is %s; it must be float32, bfloat16 or float8",
      check.describe(given)
    )
  end
  return given or capabilities(device).has_fast_half and "bfloat16" or "float32"
end

---@param device string
---@param precision string
---@return number operations a second: a known card's published peak, or else a large GEMM's rate
function machine.peak(device, precision)
  local _, name = core.describe(device)
  for _, card in ipairs(precision == "float32" and {} or PEAKS) do
    if name:find(card[1], 1, true) and not name:find "MIG" then return card[2] * 1e12 end
  end
  return ceiling(device, precision == "float32" and precision or "bfloat16")
end

---How many tokens one forward and backward pass should take. More would not fit, or be no faster.
---@param device string
---@param precision string
---@param config { layers: integer, width: integer, vocab: integer }
---@param parameters integer
---@return number
function machine.tokens_a_pass(device, precision, config, parameters)
  local element = precision == "float32" and 4 or 2
  local bytes = element * (24 * config.layers * config.width + 3 * config.vocab)
  if capabilities(device).has_host_memory then return math.min(2 ^ 11, 2 ^ 31 / bytes) end
  local _, _, _, memory = core.describe(device)
  return math.min(2 ^ 15, (0.7 * memory - 20 * parameters) / bytes)
end

---@param steps integer of a run
---@return integer steps between its validations
function machine.validate_steps(steps) return math.min(500, 50 * math.ceil(steps / 500)) end

---The line with which a job begins.
---@param model Module
---@param data string a few words on it
---@param device string
---@return string
function machine.describe(model, data, device)
  local count, ranks = 0, distributed.size()
  for _, parameter in ipairs(model:parameters()) do
    count = count + (parameter.requires_grad and parameter:numel() or 0)
  end
  local amount = count < 1e5 and count or ("%.2fM"):format(count / 1e6)
  local where = (ranks > 1 and ranks .. " ranks of " or "") .. devices.device_name(device)
  return ("%s parameters, %s, on %s"):format(amount, data, where)
end

return machine
