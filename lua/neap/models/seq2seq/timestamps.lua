-- Whisper's times: the tokens after `no_timestamps`, which count the encoder's positions from 0. A
-- segment is a time, text and a time, and the next begins with a time of its own.
local timestamps = {}

local NEVER = -math.huge

---Makes the rule that holds a reply to that form, with times that never go back.
---@param zero integer the id of time 0
---@param stop integer the first id that is no text
---@param latest integer? the last time at which a window's first segment may begin
---@return neap.LogitRule
function timestamps.rule(zero, stop, latest)
  return function(logits, ids)
    local vocab, count, last_time = #logits, #ids, nil
    local function ban(first, last)
      if first <= math.min(last, vocab) then
        logits[{ { first, math.min(last, vocab) } }] = NEVER
      end
    end
    for _, id in ipairs(ids) do
      last_time = id >= zero and id or last_time
    end
    ban(count == 0 and 1 or zero - 1, zero - 1)
    if count == 0 then return ban(zero + (latest or vocab) + 1, vocab) end
    local has_ended = ids[count] >= zero and count > 1 and ids[count - 1] < zero
    if ids[count] >= zero and not has_ended then return ban(zero, vocab) end
    if has_ended then ban(1, stop - 1) end
    if last_time then ban(zero, has_ended and last_time - 1 or last_time) end
    if zero > vocab then return end
    -- The chance of a time is spread over many tokens, so their sum is what competes.
    local of_times, of_others = logits[{ { zero, vocab } }], logits[{ { 1, zero - 1 } }]
    if of_times:logsumexp():gt(of_others:max()):item() then ban(1, zero - 1) end
  end
end

---@class neap.TimedSpan
---@field first integer position at which it begins
---@field last number at which it ends
---@field ids integer[] of its text

---@param ids integer[]
---@param from integer
---@param to integer
---@param zero number
---@return integer[] those that are no times
local function text_ids(ids, from, to, zero)
  local text = {}
  for i = from, to do
    text[#text + 1] = ids[i] < zero and ids[i] or nil
  end
  return text
end

---Splits a window's reply. An unfinished last segment is left for the next window to hear whole.
---@param ids integer[]
---@param zero number the id of time 0
---@param length integer of the window, in positions
---@return neap.TimedSpan[]
---@return integer? resume the position at which the next window begins, unless that is this one's end
function timestamps.split(ids, zero, length)
  local spans, from, last_time = {}, 1, zero
  local function add(to)
    local first = math.max(ids[from] - zero, 0)
    spans[#spans + 1] =
      { first = first, last = ids[to] - zero, ids = text_ids(ids, from, to, zero) }
    from = to + 1
  end
  for i, id in ipairs(ids) do
    if id >= zero and (ids[i + 1] or 0) >= zero then add(i) end
    last_time = id >= zero and id or last_time
  end
  if #spans > 0 and ids[#ids] >= zero and ids[#ids - 1] < zero then
    add(#ids)
    return spans
  elseif #spans > 0 and spans[#spans].last > 0 then
    return spans, spans[#spans].last
  end
  local last = last_time > zero and last_time - zero or length
  return { { first = 0, last = last, ids = text_ids(ids, 1, #ids, zero) } }
end

return timestamps
