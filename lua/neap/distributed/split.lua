-- Deals a batch's rows to the ranks.
local check = require "neap.base.check"

local read_options = check.options("split", { uneven = false })

---@param job Job
---@param ... Tensor|{ uneven: boolean? }
---@return any ...
return function(job, ...)
  local parts, count = { ... }, select("#", ...)
  local has_options = type(parts[count]) == "table"
  local options = read_options(has_options and parts[count] or nil)
  count = math.max(has_options and count - 1 or count, 1)
  for i = 1, count do
    local x = check.argument("split", "argument " .. i, "tensor", parts[i])
    if x.ndim == 0 or #x == 0 then check.fail("split", "tensor %d has no rows", i) end
    if #x ~= #parts[1] then
      check.fail("split", "tensor 1 has %d rows and tensor %d has %d", #parts[1], i, #x)
    end
  end
  local rows, rank, size = #parts[1], job.data.rank, job.data.size
  if rows % size ~= 0 and not options.uneven then
    local cure = "give { uneven = true }, and multiply the loss by the weight that it returns"
    check.fail("split", "%d rows do not divide among %d ranks; %s", rows, size, cure)
  end
  local before = math.floor(rows * (rank - 1) / size)
  local own = math.floor(rows * rank / size) - before
  for i = 1, count do -- the mean of no rows is NaN, so a rank that has none borrows one
    parts[i] = parts[i]:narrow(1, before + 1, math.max(own, 1))
  end
  parts[count + 1] = own * size / rows
  return unpack(parts, 1, options.uneven and count + 1 or count)
end
