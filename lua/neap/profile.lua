-- neap.profile: the time of each kind of kernel, beside what the device can do at best.
local check = require "neap.base.check"
local core = require "neap.core"

---@class ProfileRow
---@field name string
---@field device string
---@field lines string of the user's code, for a compiled function's kernels
---@field calls integer
---@field seconds number
---@field bytes number each operand counted once
---@field operations number of matrix products and attention

---@param row ProfileRow
---@param is_half boolean
---@return string
local function rate_text(row, is_half)
  local computes = row.operations > 0
  local rate = (computes and row.operations or row.bytes) / row.seconds
  local ok, best = pcall(
    require "neap.ops.ceiling",
    row.device,
    computes and (is_half and "bfloat16" or "float32") or nil
  )
  local unit = computes and "GFLOP/s" or "GB/s   "
  return ("%9.0f %s %4s"):format(
    rate / 1e9,
    unit,
    ok and ("%.0f%%"):format(100 * rate / best) or ""
  )
end

---Calls `fn(...)` once, and prints the time of each kind of kernel. Returns the rows.
---@param fn function
---@param ... any
---@return ProfileRow[]
return function(fn, ...)
  check.argument("profile", "fn", "callable", fn)
  local arguments, count = { ... }, select("#", ...)
  local rows, by_key, is_half, total = {}, {}, {}, 0
  for _, launch in ipairs(core.profile(function() fn(unpack(arguments, 1, count)) end)) do
    local key = launch.name
      .. launch.lines
      .. launch.device
      .. tostring(launch.operations > 0 and launch.is_half)
    if not by_key[key] then
      by_key[key] = {
        name = launch.name,
        device = launch.device,
        lines = launch.lines,
        calls = 0,
        seconds = 0,
        bytes = 0,
        operations = 0,
      }
      rows[#rows + 1], is_half[by_key[key]] = by_key[key], launch.is_half
    end
    local row = by_key[key]
    row.calls, row.seconds, total =
      row.calls + 1, row.seconds + launch.seconds, total + launch.seconds
    row.bytes, row.operations = row.bytes + launch.bytes, row.operations + launch.operations
  end
  table.sort(rows, function(a, b) return a.seconds > b.seconds end)
  print "       ms share  calls      rate      of best  kernel"
  for _, row in ipairs(rows) do
    local time = ("%9.3f %4.0f%% %6d"):format(
      row.seconds * 1e3,
      100 * row.seconds / total,
      row.calls
    )
    local where = row.lines == "" and "" or "  " .. row.lines
    print(
      ("%s %s  %s (%s)%s"):format(time, rate_text(row, is_half[row]), row.name, row.device, where)
    )
  end
  print(("%9.3f in all"):format(total * 1e3))
  return rows
end
