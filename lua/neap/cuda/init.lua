-- neap.cuda: which GPUs there are, and how they work.
local check = require "neap.base.check"
local core = require "neap.core"
local streams = require "neap.cuda.streams"

---@class neap.cuda
local M = { Stream = streams.Stream, current_stream = streams.current, record = streams.record }

---@param definition { source: string, name: string }
---@return function
function M.kernel(definition) return require "neap.cuda.kernel"(definition) end

---Whether there is a GPU to use, and if not, why.
---@return boolean
---@return string? reason
function M.available()
  local count, reason = core.gpus()
  if count > 0 then return true end
  return false, reason
end

---@return integer
function M.device_count() return (core.gpus()) end

---@alias MatmulSettings { kernel: "cublas"|"neap"?, tf32: boolean? }

local ALLOW_TF32, OWN_GEMM = 1, 2 -- see src/core/backend.h

local read_settings =
  check.signature("set_matmul", "", { kernel = { "string" }, tf32 = { "boolean" } })

---Changes how GPUs multiply matrices, and returns the settings as they were.
---@param ... MatmulSettings
---@return MatmulSettings
function M.set_matmul(...)
  local wanted = read_settings(...)
  local flags = core.matmul_mode()
  local tf32 = bit.band(flags, ALLOW_TF32) ~= 0
  local before = { kernel = bit.band(flags, OWN_GEMM) ~= 0 and "neap" or "cublas", tf32 = tf32 }
  local kernel = wanted.kernel or before.kernel
  if kernel ~= "cublas" and kernel ~= "neap" then
    check.fail("set_matmul", "kernel must be 'cublas' or 'neap', not %s", check.describe(kernel))
  end
  if wanted.tf32 ~= nil then tf32 = wanted.tf32 end
  core.matmul_mode((tf32 and ALLOW_TF32 or 0) + (kernel == "neap" and OWN_GEMM or 0))
  return before
end

return M
