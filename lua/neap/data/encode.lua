-- Encodes a source's documents into a token file, from wherever a manifest says that it had come to.
local check = require "neap.base.check"
local core = require "neap.core"
local disk = require "neap.io.disk"
local manifest = require "neap.data.manifest"
local source = require "neap.data.source"

local PIECE, LONGEST_WORD = 2 ^ 17, 2 ^ 22 -- bytes
local OVERHEAD = 64 -- what a piece costs beyond its text
local SAVE_SECONDS = 2

---Cuts long documents into pieces that can be encoded apart.
---@param encoder any
---@param file neap.SourceFile
---@param next_part fun(): string?, boolean?
---@return fun(): string?, boolean? pieces which gives each, and whether it begins a document
local function cutting(encoder, file, next_part)
  local text, at, begins = "", 1, false
  local ahead, ahead_begins = next_part()
  return function()
    if at > #text then
      if not ahead then return nil end
      text, at, begins = ahead, 1, ahead_begins or false
      ahead, ahead_begins = next_part()
    end
    local function find_cut() return #text - at > PIECE and encoder:find_cut(text, at + PIECE) end
    local last = find_cut()
    while not last and ahead and not ahead_begins and #text - at < LONGEST_WORD do
      text, at = text:sub(at) .. ahead, 1
      ahead, ahead_begins = next_part()
      last = find_cut()
    end
    if (last or #text) - at >= LONGEST_WORD then
      local message = "%s goes past the limit of 4 MiB with no place to cut between words, from %s"
      check.fail("prepare", message, file.path, check.describe(text:sub(at + PIECE)))
    end
    local piece, is_first = text:sub(at, last or #text), begins
    at, begins = at + #piece, false
    return piece, is_first
  end
end

---@param next_part fun(): string?, boolean?
---@param bytes integer to pass over
---@return fun(): string?, boolean?
local function skipping(next_part, bytes)
  return function()
    for part, begins in next_part do
      if bytes == 0 then return part, begins end
      local rest = part:sub(bytes + 1)
      bytes = math.max(bytes - #part, 0)
      if rest ~= "" then return rest, false end
    end
  end
end

---Pieces to encode together, and where in the source they end.
---@class neap.Pieces
---@field texts string[]
---@field leaders table<integer, integer> the separator, for those that begin a document
---@field paths string[]
---@field bytes integer
---@field documents integer
---@field files_done integer
---@field bytes_done integer
---@field stored_done integer bytes of the files, as they are stored

---@param job neap.Preparation
---@param encoder any
---@param state neap.Manifest
---@return fun(): neap.Pieces?
local function gathering(job, encoder, state)
  local most = math.min(math.max(core.threads(), 4), 32) * 2 ^ 20
  local files_done, bytes_done, stored = state.files_done, state.bytes_done, 0
  local documents, next_piece
  for i = 1, files_done do
    stored = stored + job.files[i].size
  end
  return function()
    local texts, leaders, paths, bytes, begun = {}, {}, {}, 0, 0
    while files_done < #job.files and bytes + #texts * OVERHEAD < most do
      local file = job.files[files_done + 1]
      if not documents then
        documents = source.documents(file, job.options)
        next_piece = cutting(encoder, file, skipping(documents.next, bytes_done))
      end
      local piece, begins = next_piece()
      if piece then
        local place = #texts + 1
        texts[place], paths[place], bytes, bytes_done =
          piece, file.path, bytes + #piece, bytes_done + #piece
        if begins then
          leaders[place], begun = state.separator + 1, begun + 1
        end
      else
        files_done, bytes_done, stored, documents = files_done + 1, 0, stored + file.size, nil
      end
    end
    local within = documents and math.floor(documents.share() * job.files[files_done + 1].size)
    return #texts > 0
        and {
          texts = texts,
          leaders = leaders,
          paths = paths,
          bytes = bytes,
          documents = begun,
          files_done = files_done,
          bytes_done = bytes_done,
          stored_done = stored + (within or 0),
        }
      or nil
  end
end

---@class neap.TokenWriter
---@field folder string
---@field stream file*
---@field state neap.Manifest of what has been written
---@field saved_at number
local Writer = {}
Writer.__index = Writer

---Opens the token file, and drops whatever is past the manifest's end.
---@param folder string
---@param state neap.Manifest
---@return neap.TokenWriter
function Writer.open(folder, state)
  local stream, problem = io.open(folder .. manifest.TOKENS, "ab")
  if not stream then check.fail("prepare", "%s", problem) end
  local self = setmetatable({ folder = folder, stream = stream, state = state }, Writer)
  self:must(disk.truncate(self.stream, state.tokens * state.width), "it cannot be shortened")
  self.saved_at = core.clock()
  return self
end

---@param ok any
---@param problem string?
function Writer:must(ok, problem)
  if not ok then check.fail("prepare", "%s%s: %s", self.folder, manifest.TOKENS, problem) end
end

---The manifest never tells of tokens that are not on the disk.
function Writer:save()
  self:must(disk.sync(self.folder .. manifest.TOKENS), "it cannot be written to the disk")
  manifest.write(self.folder, self.state)
  self.saved_at = core.clock()
end

---@param pieces neap.Pieces
---@param packed string their ids
function Writer:append(pieces, packed)
  local state = self.state
  self:must(self.stream:write(packed))
  self:must(self.stream:flush())
  state.tokens, state.crc = state.tokens + #packed / state.width, core.crc32(packed, state.crc)
  state.bytes, state.documents = state.bytes + pieces.bytes, state.documents + pieces.documents
  state.files_done, state.bytes_done = pieces.files_done, pieces.bytes_done
  if core.clock() > self.saved_at + SAVE_SECONDS then self:save() end
end

---This thread reads the next pieces and writes the last, while the others encode.
---@param job neap.Preparation
---@param gather fun(): neap.Pieces?
---@param batch any
---@param writer neap.TokenWriter
local function run(job, gather, batch, writer)
  local pieces = gather()
  if pieces then batch:start(pieces.texts, pieces.leaders) end
  while pieces do
    local following = gather()
    local packed, cause, place = batch:finish(writer.state.width)
    if not packed then check.fail("prepare", "%s: %s", pieces.paths[place], cause) end
    if following then batch:start(following.texts, following.leaders) end
    writer:append(pieces, packed)
    job.report(following and pieces.stored_done or math.huge)
    pieces = following
  end
end

---Brings `state` to the end of the source. What was done before an error is kept.
---@param job neap.Preparation
---@param encoder any
---@param state neap.Manifest
return function(job, encoder, state)
  local writer, batch = Writer.open(job.folder, state), encoder:batch()
  local ok, problem = pcall(run, job, gathering(job, encoder, state), batch, writer)
  batch:close()
  writer.stream:close()
  if not ok then pcall(writer.save, writer) end
  check.conclude(ok, problem)
  writer:save()
end
