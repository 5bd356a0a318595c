-- Which pages of a cache hold which sequence's tokens. A full page can be found by its tokens and all
-- those before them, so equal prefixes share it, and it stays to be found until its place is needed.
local SIZE = 32 -- tokens in a page; see src/ops/attention.h

---The tokens of one sequence that are in the cache.
---@class neap.History
---@field ids integer[]
---@field kind integer from 0; equal tokens give equal keys only within one
---@field pages integer[] that hold them, in order. Those that they fill can all be found.
---@field ahead integer? its row in a step that has read its next token; see `Reader:run_ahead`

---@class neap.Pages
---@field count integer
---@field free integer how many have no user
---@field users integer[] of each page
---@field by_key table<string, integer>
---@field keys table<integer, string> of the pages that can be found
---@field serials table<integer, integer> of the same, which stand for their keys in the next page's
---@field serial integer the latest
---@field after table<integer, integer> a ring through 0 of the free pages, in the order of reuse
---@field before table<integer, integer>
---@field histories table<neap.History, boolean>
local Pages = { SIZE = SIZE }
Pages.__index = Pages

---@param tokens integer
---@return integer pages
function Pages.enough_for(tokens) return math.ceil(tokens / SIZE) end

---@param count integer
---@return neap.Pages
function Pages.new(count)
  local self = { count = 0, free = 0, serial = 0, after = { [0] = 0 }, before = { [0] = 0 } }
  self.users, self.by_key, self.keys, self.serials, self.histories = {}, {}, {}, {}, {}
  setmetatable(self, Pages):grow(count)
  return self
end

---A page that can be found is reused last.
---@param page integer
function Pages:set_free(page)
  local left = self.keys[page] and self.before[0] or 0
  local right = self.after[left]
  self.after[left], self.before[right], self.before[page], self.after[page] =
    page, page, left, right
  self.free = self.free + 1
end

---@param count integer in all
function Pages:grow(count)
  for page = count, self.count + 1, -1 do
    self.users[page] = 0
    self:set_free(page)
  end
  self.count = count
end

---@param page integer
---@return integer page
function Pages:hold(page)
  if self.users[page] == 0 then
    local left, right = self.before[page], self.after[page]
    self.after[left], self.before[right], self.free = right, left, self.free - 1
  end
  self.users[page] = self.users[page] + 1
  return page
end

---@param page integer
function Pages:let_go(page)
  self.users[page] = self.users[page] - 1
  if self.users[page] == 0 then self:set_free(page) end
end

---Makes a page one that cannot be found, as it must be before it is written.
---@param page integer
---@return integer page
function Pages:unlist(page)
  local key = self.keys[page]
  if key then
    self.by_key[key], self.keys[page], self.serials[page] = nil, nil, nil
  end
  return page
end

---@param history neap.History
---@param ids integer[] which start as the history's do
---@param index integer of a page of them
---@return string
function Pages:key(history, ids, index)
  local previous = index == 1 and -history.kind or self.serials[history.pages[index - 1]]
  return ("%d:%s"):format(previous, table.concat(ids, " ", (index - 1) * SIZE + 1, index * SIZE))
end

---@param from neap.History? whose tokens and pages it starts with
---@return neap.History
function Pages:open(from)
  local history = { ids = {}, pages = {}, kind = from and from.kind or 0 }
  self.histories[history] = true
  if not from then return history end
  table.move(from.ids, 1, #from.ids, 1, history.ids)
  for i = 1, Pages.enough_for(#from.ids) do
    history.pages[i] = self:hold(from.pages[i])
  end
  return history
end

---Keeps no more than a history's first tokens.
---@param history neap.History
---@param length integer
function Pages:cut(history, length)
  history.ahead = nil
  for i = #history.ids, length + 1, -1 do
    history.ids[i] = nil
  end
  while #history.pages > Pages.enough_for(#history.ids) do
    self:let_go(table.remove(history.pages))
  end
end

---@param history neap.History
function Pages:close(history)
  self:cut(history, 0)
  self.histories[history] = nil
end

---Empties every history and page.
function Pages:clear()
  for page = 1, self.count do
    self:unlist(page)
  end
  for history in pairs(self.histories) do
    self:cut(history, 0)
  end
end

---Lengthens a history by the pages that hold more of `ids`, short of the last id.
---@param history neap.History
---@param ids integer[] which start as the history's do
function Pages:share(history, ids)
  for index = math.floor(#history.ids / SIZE) + 1, math.floor((#ids - 1) / SIZE) do
    local page, start = self.by_key[self:key(history, ids, index)], (index - 1) * SIZE
    if not page then return end
    self:hold(page)
    self:cut(history, start)
    history.pages[index] = page
    table.move(ids, start + 1, start + SIZE, start + 1, history.ids)
  end
end

---@param history neap.History
---@return integer? index of its last page, if that has room and another history has it too
function Pages:shared_end(history)
  local index = Pages.enough_for(#history.ids)
  return #history.ids % SIZE > 0 and self.users[history.pages[index]] > 1 and index or nil
end

---@param history neap.History
---@param count integer more tokens
---@return integer free pages that they need
function Pages:needed(history, count)
  local more = Pages.enough_for(#history.ids + count) - #history.pages
  return math.max(more, 0) + (self:shared_end(history) and 1 or 0)
end

---@return integer page
function Pages:take()
  assert(self.free > 0)
  return self:hold(self:unlist(self.after[0]))
end

---Gives a history pages of its own for more tokens. Enough must be free.
---@param history neap.History
---@param count integer
---@return integer? from a page that the caller must copy
---@return integer? to
function Pages:reserve(history, count)
  local pages, index = history.pages, self:shared_end(history)
  local from = pages[index]
  if index then
    pages[index] = self:take()
    self:let_go(from)
  end
  for i = math.floor(#history.ids / SIZE) + 1, Pages.enough_for(#history.ids + count) do
    pages[i] = self:unlist(pages[i] or self:take())
  end
  return from, pages[index]
end

---Notes that more of `ids` have been written. A page that fills gives way to any with the same tokens.
---@param history neap.History
---@param ids integer[]
---@param count integer
function Pages:commit(history, ids, count)
  local length = #history.ids
  history.ahead = nil
  table.move(ids, length + 1, length + count, length + 1, history.ids)
  for index = math.floor(length / SIZE) + 1, math.floor((length + count) / SIZE) do
    local page, key = history.pages[index], self:key(history, ids, index)
    if self.by_key[key] then
      history.pages[index] = self:hold(self.by_key[key])
      self:let_go(page)
    else
      self.serial = self.serial + 1
      self.by_key[key], self.keys[page], self.serials[page] = page, key, self.serial
    end
  end
end

return Pages
