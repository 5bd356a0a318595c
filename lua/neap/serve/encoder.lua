-- What the engine is to a language model: each step embeds one small batch, and the requests under
-- way take turns to fill it, so that a large one holds up no other.
local core = require "neap.core"
local embedder = require "neap.models.pipeline.embedder"

local READ_BYTES = 2 ^ 15 -- of inputs, in one step

---@class neap.Encoder
---@field embed neap.Embedder
---@field row_of fun(text: string): neap.Row
---@field most_rows integer
---@field requests neap.Embedding[] with the one whose turn it is first
local Encoder = {}
Encoder.__index = Encoder

---@param embed neap.Embedder
---@param most_rows integer in a batch
---@return neap.Encoder
function Encoder.new(embed, most_rows)
  local row_of = embedder.reader(embed, {}, embed.max_length + 1)
  return setmetatable(
    { embed = embed, row_of = row_of, most_rows = most_rows, requests = {} },
    Encoder
  )
end

---@param request neap.Embedding
function Encoder:add(request) table.insert(self.requests, request) end

---@param request neap.Embedding
---@return boolean
local function has_work(request)
  return not (request.is_over or request.failure) and (request.inputs or request.rows[1]) ~= nil
end

---@return { running: integer, waiting: integer } requests whose inputs have been read, and the others
function Encoder:stats()
  local stats = { running = 0, waiting = 0 }
  for _, request in ipairs(self.requests) do
    local state = request.inputs and "waiting" or "running"
    stats[state] = stats[state] + (has_work(request) and 1 or 0)
  end
  return stats
end

---@private
function Encoder:read()
  local budget = READ_BYTES
  for _, request in ipairs(self.requests) do
    if request.inputs and has_work(request) and budget > 0 then
      local ok, left = pcall(request.read, request, self.row_of, budget)
      budget, request.failure = ok and left or 0, not ok and left or nil
    end
  end
end

---Takes a row from each request in turn, where it fits, until none does.
---@private
---@return neap.Row[] batch
---@return neap.Embedding[] owners of those
function Encoder:gather()
  local batch, owners, longest = {}, {}, 0
  repeat
    local before = #batch
    for _, request in ipairs(self.requests) do
      local row = not request.inputs and has_work(request) and request.rows[#request.rows]
      local padded = row and (#batch + 1) * math.max(longest, #row.ids)
      if row and #batch < self.most_rows and (padded <= self.embed.batch_tokens or #batch == 0) then
        batch[#batch + 1], owners[#owners + 1] = table.remove(request.rows), request
        longest = math.max(longest, #row.ids)
      end
    end
  until #batch == before
  return batch, owners
end

---Drops the requests that need no more, and puts those that had a turn behind those that had none.
---@private
---@param owners neap.Embedding[]
function Encoder:rotate(owners)
  local had_turn, requests = { [self.requests[1] or false] = true }, {}
  for _, request in ipairs(owners) do
    had_turn[request] = true
  end
  for _, wanted in ipairs { false, true } do
    for _, request in ipairs(self.requests) do
      if has_work(request) and (had_turn[request] or false) == wanted then
        requests[#requests + 1] = request
      end
    end
  end
  self.requests = requests
end

function Encoder:step()
  self:read()
  local mark, batch, owners = core.mark(), self:gather()
  local has_run, vectors = false, nil
  if batch[1] then
    has_run, vectors = pcall(embedder.run, self.embed, batch)
  end
  for i, request in ipairs(owners) do
    local ok, cause = has_run, vectors
    if ok then
      ok, cause = pcall(request.take, request, self.embed, batch[i], assert(vectors)[i])
    end
    if not ok then request.failure = cause end
  end
  core.keep(mark)
  self:rotate(owners)
end

return Encoder
