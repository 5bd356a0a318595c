-- Finds the assistant's replies in a rendered chat.
--
-- A template with generation tags says where they are. In any other, a *turn* is what a loop writes
-- while its item is an assistant's message. A reply is a turn less its header, up to its end-of-turn
-- token. Both are learnt from small chats, by what the generation prompt shares with a turn.
local inputs = require "neap.tokenizer.chat.inputs"
local text = require "neap.tokenizer.jinja.text"
local values = require "neap.tokenizer.jinja.values"

local replies = {}

local QUESTION, ANSWER =
  { role = "user", content = "Question" }, { role = "assistant", content = "Answer" }
local SAMPLES = {
  { QUESTION, ANSWER },
  { QUESTION, ANSWER, QUESTION, ANSWER },
  { QUESTION, { role = "assistant", content = "Answer", reasoning_content = "Thought" } },
}

---@class neap.Span
---@field first integer
---@field last integer

---@class neap.Turn: neap.Span
---@field starts_saying integer? the first byte that the assistant gave
---@field said integer? and the last
---@field other integer? the first that anyone else gave

---@param format string
---@param ... any
---@return any ... never
local function give_up(format, ...)
  local cure = "; put {%% generation %%} and {%% endgeneration %%} round them in the template"
  error(("cannot tell where the replies are, since " .. format .. cure):format(...), 0)
end

---Numbers the replies in the marks of a rendering, from 1 to 63 and round again.
---@param template neap.JinjaNode
---@return neap.JinjaObserver
function replies.observer(template)
  local count = 0
  local function number(is_reply)
    count = count + (is_reply and 1 or 0)
    local added = is_reply and 4 * (count % 63 + 1) or 0
    return function(mark) return mark % 4 + added end
  end
  if template.has_generation then return { generation = function() return number(true) end } end
  return {
    iteration = function(item)
      local role = values.kind(item) == "dict" and item.at.role
      return role and number(values.equal(role, "assistant")) or nil
    end,
  }
end

---The parts that the observer numbered.
---@param rendered neap.Rendered
---@param keeps_blank boolean?
---@return neap.Turn[]
local function numbered(rendered, keeps_blank)
  local all, kept, previous = {}, {}, 0
  for first, last, mark in text.runs(rendered.marks) do
    local number, giver = math.floor(mark / 4), mark % 4
    if number > 0 then
      if number ~= previous then all[#all + 1] = { first = first } end
      local turn = all[#all]
      turn.last = last
      if giver == inputs.GIVEN then turn.other = turn.other or first end
      if giver == inputs.REPLIED then
        turn.said, turn.starts_saying = last, turn.starts_saying or first
      end
    end
    previous = number
  end
  for _, turn in ipairs(all) do
    if keeps_blank or rendered.bytes:sub(turn.first, turn.last):find "%S" then
      kept[#kept + 1] = turn
    end
  end
  return kept
end

---@param rendered neap.Rendered
---@param first integer
---@param last integer
---@return { first: integer, last: integer, token: neap.AddedToken }[] specials that start in this range
local function specials_in(rendered, first, last)
  local all, low, high, found = rendered.specials, 1, #rendered.specials + 1, {}
  while low < high do
    local middle = math.floor((low + high) / 2)
    if all[middle].first < first then
      low = middle + 1
    else
      high = middle
    end
  end
  while all[low] and all[low].first <= last do
    found[#found + 1], low = all[low], low + 1
  end
  return found
end

---@param prompt string what the generation prompt puts where a turn would be
---@param lead string what a turn has before the assistant's words
---@return string
local function header_of(prompt, lead)
  local size = 0
  while size < #lead and lead:byte(size + 1) == prompt:byte(size + 1) do
    size = size + 1
  end
  while (lead:byte(size + 1) or 0) >= 128 and lead:byte(size + 1) < 192 do
    size = size - 1 -- to the start of a character
  end
  local shared = lead:sub(1, size):gsub("<[^<>%s]*$", "") -- tags that differ may start alike
  local is_header = shared:find "%w" and not lead:sub(size + 1):lower():find "assistant"
  return is_header and shared or lead
end

---The last special token of a sample's turn, short of the next user's header if the turn has that.
---@param rendered neap.Rendered
---@param turn neap.Turn
---@return string? content
local function ending_of(rendered, turn)
  local bytes, last = rendered.bytes, turn.last
  local at = (rendered.marks:find "[^%z]" or 1) - 1 -- the end of the first user's header
  while at > 0 and bytes:byte(at) == bytes:byte(last) do
    at, last = at - 1, last - 1
  end
  local special = table.remove(specials_in(rendered, turn.said + 1, last))
    or specials_in(rendered, turn.said + 1, turn.last)[1]
  return special and special.token.content
end

---@class neap.TurnForm
---@field headers string[] longest first
---@field is_end table<string, boolean> the special tokens that end a plain reply
---@field prompt string what the generation prompt puts where a turn would be

---@param render fun(messages: table[], add_generation_prompt: boolean): neap.Rendered
---@return neap.TurnForm
function replies.learn(render)
  local form, asked = { headers = {}, is_end = {} }, render({ QUESTION }, true).bytes
  for _, messages in ipairs(SAMPLES) do
    local rendered = render(messages, false)
    local turn = numbered(rendered)[1]
    if not (turn and turn.said) then give_up "no loop over the messages writes them" end
    local before = rendered.bytes:sub(1, turn.first - 1)
    if not form.prompt then
      if asked:sub(1, #before):gsub("%s+$", "") ~= before:gsub("%s+$", "") then
        give_up "a reply changes the text before it"
      end
      form.prompt = asked:sub(turn.first)
    end
    local header = header_of(form.prompt, rendered.bytes:sub(turn.first, turn.starts_saying - 1))
    table.insert(form.headers, header)
    local ending = ending_of(rendered, turn)
    if ending then form.is_end[ending] = true end
  end
  if form.prompt:find "%w" then table.insert(form.headers, form.prompt) end
  table.sort(form.headers, function(a, b) return #a > #b end)
  return form
end

---@param rendered neap.Rendered
---@param first integer the first byte after the assistant's words
---@param last integer of the turn
---@param form neap.TurnForm
---@param eos string?
---@return integer? last byte of the reply
local function find_end(rendered, first, last, form, eos)
  local specials, usual = specials_in(rendered, first, last), nil
  for _, special in ipairs(specials) do
    if special.token.content == eos then return special.last end
    if form.is_end[special.token.content] then usual = special.last end
  end
  if usual then return usual end
  for i = #specials, 1, -1 do -- a turn may end with the generation prompt
    local is_prompt = last == #rendered.bytes
      and form.prompt:find(specials[i].token.content, 1, true)
    if not is_prompt then return specials[i].last end
  end
  local following = specials_in(rendered, last + 1, last + 1)[1]
  if following and following.token.content == eos then return following.last end
  return not following and not next(form.is_end) and last or nil
end

---@param rendered neap.Rendered of a template with generation tags
---@return neap.Span[]
function replies.tagged(rendered) return numbered(rendered, true) end

---@param rendered neap.Rendered
---@param messages table[]
---@param form neap.TurnForm
---@param eos string?
---@return neap.Span[]
function replies.find(rendered, messages, form, eos)
  local turns, places = numbered(rendered), {}
  for i, message in ipairs(messages) do
    if message.role == "assistant" then places[#places + 1] = i end
  end
  if #turns ~= #places then give_up("the template writes %d turns for %d", #turns, #places) end
  for i, turn in ipairs(turns) do
    local first
    for _, header in ipairs(form.headers) do
      local after = turn.first + #header
      if not first and rendered.bytes:sub(turn.first, after - 1) == header then first = after end
    end
    if not first then give_up("message %d lacks the usual header", places[i]) end
    turn.first = first
    turn.last = find_end(rendered, math.max(first, (turn.said or 0) + 1), turn.last, form, eos)
      or give_up("message %d has no end-of-turn token", places[i])
    if turn.other and turn.other <= turn.last then
      give_up("the turn of message %d holds text that is not the assistant's", places[i])
    end
  end
  return turns
end

return replies
