-- Choosing among a detector's boxes, on the host.
local common = require "neap.onnx.operators.common"
local neap = require "neap.ops"

---@param a number[] the two low edges, then the two high ones
---@param b number[]
---@return number intersection over union
local function overlap(a, b)
  local height = math.min(a[3], b[3]) - math.max(a[1], b[1])
  local width = math.min(a[4], b[4]) - math.max(a[2], b[2])
  if height <= 0 or width <= 0 then return 0 end
  local areas = (a[3] - a[1]) * (a[4] - a[2]) + (b[3] - b[1]) * (b[4] - b[2])
  return height * width / (areas - height * width)
end

---@param boxes number[][]
---@param scores Tensor one for each box
---@param most integer
---@param widest number the overlap that a box may have with a better one
---@param lowest number? the score that it must pass
---@return integer[] from 1
local function choose(boxes, scores, most, widest, lowest)
  local sorted, order = scores:sort(1, { descending = true })
  local chosen, count = {}, lowest and sorted:gt(lowest):sum():item() or #sorted
  for _, i in ipairs(order:narrow(1, 1, count):totable()) do
    if #chosen >= most then break end
    local is_apart = true
    for _, j in ipairs(chosen) do
      is_apart = is_apart and overlap(boxes[i], boxes[j]) <= widest
    end
    if is_apart then chosen[#chosen + 1] = i end
  end
  return chosen
end

local SIGNATURE = "boxes scores most:number? overlap:number? lowest:number?"
common.op(
  "NonMaxSuppression",
  10,
  SIGNATURE,
  { center_point_box = { 0, 1 } },
  function(a, boxes, scores, most, widest, lowest)
    local u, v = boxes:split(2, 3)
    if a.center_point_box == 1 then
      u, v = u - v / 2, u + v / 2
    end
    local rows = {}
    for batch, edges in ipairs(neap.cat({ u:minimum(v), u:maximum(v) }, 3):totable()) do
      for class, row in ipairs(scores[batch]:unbind(1)) do
        for _, box in ipairs(choose(edges, row, most or 0, widest or 0, lowest)) do
          rows[#rows + 1] = { batch - 1, class - 1, box - 1 }
        end
      end
    end
    return neap.tensor(rows, common.beside(boxes, "int64")):reshape(#rows, 3)
  end
)
