-- A minimum cut, by augmenting paths. A search that fails is never repeated, which keeps it near linear.

---Edge e leads to `to[e]`, and `bit.bxor(e, 1)` is the same edge backwards.
---@class Network
---@field private first integer[] each vertex's first edge, or 0
---@field private next integer[]
---@field private to integer[]
---@field private room number[]
---@field private supply number[] what the source can still give each vertex
---@field private seen number[] the last search that came to each
---@field private edges integer
local Network = {}
Network.__index = Network

Network.SINK = 1
local CUT_OFF, NOTHING = math.huge, 1e-9

---@return integer
function Network:vertex()
  local v = #self.first + 1
  self.first[v], self.supply[v], self.seen[v] = 0, 0, 0
  return v
end

---@param from integer
---@param to integer
---@param capacity number
function Network:connect(from, to, capacity)
  local e = self.edges + 2
  self.to[e], self.room[e], self.next[e] = to, capacity, self.first[from]
  self.to[e + 1], self.room[e + 1], self.next[e + 1] = from, 0, self.first[to]
  self.first[from], self.first[to], self.edges = e, e + 1, e
end

---Has the source give a vertex at least so much.
---@param v integer
---@param capacity number
function Network:feed(v, capacity) self.supply[v] = math.max(self.supply[v], capacity) end

---Sends up to `most` from a vertex to the sink, along one path.
---@param v integer
---@param most number
---@param search number
---@return number sent
function Network:push(v, most, search)
  if v == self.SINK then return most end
  self.seen[v] = search
  local e = self.first[v]
  while e > 0 do
    local room = self.room[e]
    local sent = room > NOTHING
        and self.seen[self.to[e]] < search
        and self:push(self.to[e], math.min(most, room), search)
      or 0
    if sent > 0 then
      self.room[e], self.room[bit.bxor(e, 1)] = room - sent, self.room[bit.bxor(e, 1)] + sent
      return sent
    end
    e = self.next[e]
  end
  return 0
end

---Finds the minimum cut that is nearest to the source.
function Network:cut()
  local search = 0
  for v = 2, #self.first do
    while self.supply[v] > NOTHING and self.seen[v] ~= CUT_OFF do
      search = search + 1
      local sent = self:push(v, self.supply[v], search)
      self.supply[v] = self.supply[v] - sent
      if sent == 0 then self:push(v, self.supply[v], CUT_OFF) end
    end
  end
end

---@param v integer
---@return boolean
function Network:is_with_source(v) return self.seen[v] == CUT_OFF end

---@return Network
return function()
  local network =
    { first = {}, next = { 0 }, to = { 0 }, room = { 0 }, supply = {}, seen = {}, edges = 0 }
  setmetatable(network, Network):vertex()
  return network
end
