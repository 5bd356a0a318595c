-- Finds or makes the corpus of a pretraining run.
local check = require "neap.base.check"
local data = require "neap.data"
local disk = require "neap.io.disk"
local distributed = require "neap.distributed"
local signals = require "neap.train.signals"

---@class neap.TokenJob
---@field options table<string, any> see `train.pretrain`
---@field folder string of the run's corpus
---@field fingerprint string? of the tokens that the run has been trained on
---@field tokenizer BPE?
---@field vocab integer? if there is no tokenizer
---@field tell fun(event: neap.Event)

---Every rank prepares, and all but one wait for the folder's lock.
---@param job neap.TokenJob
---@param folder string
---@param only_reuses boolean
---@return Corpus? corpus or nil if a signal came first, or if it would have had to write
---@return integer? signal
local function prepare(job, folder, only_reuses)
  local options, signal, is_halted = job.options, nil, false
  local ok, corpus = pcall(signals.catching, data.prepare, options.data, folder, {
    tokenizer = job.tokenizer,
    vocab = job.vocab,
    column = options.column,
    encoding = options.encoding,
    on_progress = function(done, total)
      signal = signals.pending()
      is_halted = only_reuses or signal ~= nil
      if is_halted then error "halted" end
      job.tell { kind = "prepare", step = done, steps = total }
    end,
  })
  if is_halted then return nil, signal end
  return (check.conclude(ok, corpus))
end

---@param folder string which holds only files
local function remove(folder)
  for _, name in ipairs(disk.list(folder)) do
    os.remove(folder .. "/" .. name)
  end
  os.remove(folder)
end

---Data that has moved or changed is encoded beside the run's corpus, which it replaces only if the
---tokens are the same. Those may be the last copy of what the run was trained on.
---@param job neap.TokenJob
---@return Corpus?
---@return integer? signal
local function prepare_again(job)
  local corpus, signal = prepare(job, job.folder, true)
  if corpus or signal then return corpus, signal end
  local beside = job.folder .. ".new"
  corpus, signal = prepare(job, beside, false)
  if not corpus then return nil, signal end
  distributed.barrier()
  if distributed.rank() == 1 then
    local is_same = corpus.fingerprint == job.fingerprint
    remove(is_same and job.folder or beside)
    if is_same then os.rename(beside, job.folder) end
  end
  distributed.barrier()
  return corpus
end

---@param job neap.TokenJob
---@return Corpus? corpus or nil if a signal came first
---@return integer? signal
return function(job)
  local options = job.options
  local corpus, signal
  if data.is_corpus(options.data) then
    corpus = data.corpus(options.data)
  elseif job.fingerprint and data.is_corpus(job.folder) then
    corpus, signal = prepare_again(job)
  else
    corpus, signal = prepare(job, job.folder, false)
  end
  if corpus and job.fingerprint and corpus.fingerprint ~= job.fingerprint then
    local message = "%s was trained on other tokens; give the data and tokenizer that it had, "
      .. "or %s as the data, or another folder"
    check.fail("train", message, options.out, job.folder)
  end
  return corpus, signal
end
