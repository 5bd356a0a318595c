-- neap chat
local core = require "neap.core"
local flags = require "neap.tools.cli.flags"
local machine = require "neap.train.machine"
local neap = require "neap"
local report = require "neap.tools.cli.report"
local signals = require "neap.train.signals"
local turns = require "neap.tokenizer.turns"
local writing = require "neap.tools.cli.writing"

local USAGE = "--model NAME [--system TEXT] [--tokens N] [--context N] [--temperature X] "
  .. "[--top-k N] [--top-p X] [--min-p X] [--repetition-penalty X] [--seed N] [--stats] "
  .. "[--device NAME] [--dtype float32|bfloat16|float16]"

local HELP = [[
usage: neap chat --model NAME [FLAG]...

Answers each line of the input in turn. Ctrl-C stops a reply, and Ctrl-D leaves. On a terminal, a
line that ends in \ goes on. /undo forgets the last exchange, /clear all of them, and /exit leaves.

  --model NAME            a folder, a name on the hub, or a GGUF file
  --system TEXT           the system message
  --tokens N              the most in a reply (1024, or as many as fit)
  --context N             the most in all, past which the oldest exchanges go (the model's)
  --temperature X         0 takes the likeliest token (the model's own, or 0.8)
  --top-k N               draws from this many of the likeliest (the model's own, or 50)
  --top-p X               draws from the fewest whose chances add up to this
  --min-p X               draws from those with this share of the likeliest one's chance
  --repetition-penalty X  above 1, makes tokens that have come less likely
  --seed N                by default, the time
  --stats                 counts each turn's tokens, on standard error
  --device NAME           cpu, cuda or vulkan; by default a GPU if there is one
  --dtype NAME            float32, bfloat16 or float16]]

local SIGINT = 2
local MOST_TOKENS = 1024
local SLICE = 256 -- tokens of a prompt, between looks for Ctrl-C

---@class neap.Chat
---@field tok BPE
---@field session neap.Conversation
---@field options table of each reply
---@field system table? a message
---@field exchanges { [1]: string, [2]: string? }[] what the user said, and the reply
---@field context integer
---@field tokens integer the most in a reply
---@field shows_stats boolean?
local Chat = {}
Chat.__index = Chat

---@param format string
---@param ... any
local function note(format, ...) io.stderr:write("[", report.printable(format:format(...)), "]\n") end

---@param first integer of the exchanges
---@return Tensor ids
function Chat:ids_from(first)
  local messages = { self.system }
  for i = first, #self.exchanges do
    local asked, reply = unpack(self.exchanges[i])
    messages[#messages + 1] = { role = "user", content = asked }
    messages[#messages + 1] = reply and { role = "assistant", content = reply }
  end
  return self.tok:chat(messages, { add_generation_prompt = true })
end

---Forgets the oldest exchanges if a reply has too little room. All the rest must then be read again,
---so it frees half of the context at once.
---@return Tensor ids
function Chat:prompt()
  local ids, first = self:ids_from(1), 1
  if #ids + math.min(self.tokens, self.context / 4) <= self.context then return ids end
  local alone = self:ids_from(#self.exchanges)
  if #alone >= self.context then
    local message = "the message comes to %d tokens, and the context is %d; it was not sent"
    error(message:format(#alone, self.context), 0)
  end
  local last = #self.exchanges
  while first < last do
    local middle = math.floor((first + last) / 2)
    if #self:ids_from(middle) > self.context / 2 then
      first = middle + 1
    else
      last = middle
    end
  end
  if first > 1 then
    note("the context is full: forgetting the first %d of the exchanges", first - 1)
  end
  self.exchanges = table.move(self.exchanges, first, #self.exchanges, 1, {})
  return self:ids_from(1)
end

---@param prompt Tensor
function Chat:answer(prompt)
  local session, started = self.session, neap.clock()
  self.options.max_tokens = math.min(self.tokens, self.context - #prompt)
  session:start(prompt, self.options)
  local signal = signals.catching(function()
    repeat
      local is_open = session:step(SLICE)
    until not is_open or signals.pending()
    return signals.pending()
  end)
  session:stop()
  flags.write "\n"
  if signal and signal ~= SIGINT then os.exit(128 + signal) end
  local ids, details = session:reply()
  self.exchanges[#self.exchanges][2] = details.text
  if signal then note "stopped" end
  if signal and #ids == 0 then table.remove(self.exchanges) end
  if details.finish_reason == "length" then
    note(
      "the reply was cut off at %s",
      #ids < self.tokens and "the end of the context" or "--tokens"
    )
  end
  if self.shows_stats then
    note(
      "read %d of %d tokens and wrote %d, in %.2f s",
      session.read,
      #prompt,
      #ids,
      neap.clock() - started
    )
  end
end

---@param text string
---@return boolean was_sent
function Chat:say(text)
  table.insert(self.exchanges, { text })
  local ok, prompt = pcall(self.prompt, self)
  if ok then
    self:answer(prompt)
  else
    table.remove(self.exchanges)
    note("%s", (tostring(prompt):gsub("^.-chat: ", "")))
  end
  return ok
end

---@param given table<string, any>
---@return neap.Chat
local function open(given)
  local model, tok = writing.load(given, machine.device(given.device), "text-generation")
  local options, context = writing.sampling(given, model), model.config.context or (2 ^ 24)
  options.tokenizer, options.on_text = tok, writing.show
  if not (turns.chats(model, tok) or tok.chat_template) then
    note "the model has no chat template, so it continues a transcript"
    tok.chat_template, options.stop_strings =
      turns.template(tok, nil, nil, true), { "\n\nuser:", "\n\nassistant:" }
  end
  if (given.context or 0) > context then
    flags.quit("--context may be at most the model's %d", context)
  end
  local self = setmetatable({ tok = tok, options = options, exchanges = { { "a" } } }, Chat)
  self.system = given.system and { role = "system", content = given.system }
  self.context, self.tokens, self.shows_stats =
    given.context or context, given.tokens or MOST_TOKENS, given.stats
  local least = self:ids_from(1) -- a mistake in the flags shows before anything is typed
  if #least >= self.context then
    flags.quit(
      "the shortest prompt has %d tokens, which fill the context of %d",
      #least,
      self.context
    )
  end
  self.session, self.exchanges = model:session(), {}
  options.max_tokens = 0
  self.session:start(least, options)
  return self
end

---@return fun(): string? read which gives the next message
local function input()
  if not core.is_terminal(0) then
    return function()
      local line = io.stdin:read "*l"
      return line and (line:gsub("^\239\187\191", ""):gsub("\r$", ""))
    end
  end
  core.catch_interrupts(false)
  io.stderr:write "Ctrl-C stops a reply, /clear starts again, Ctrl-D leaves.\n"
  local read = require("neap.tools.repl.input")(function() return "", {} end, true)
  return function()
    local lines = {}
    repeat
      local line = read(lines[1] and "... " or "> ")
      if not line then
        flags.write "\n"
        return core.catch_interrupts(false) > 0 and "" or nil
      end
      lines[#lines + 1] = line:gsub("\\$", "")
    until lines[#lines] == line
    return table.concat(lines, "\n")
  end
end

return function()
  local given = flags.read(USAGE, HELP) --[[@as table<string, any>]]
  flags.options(given, "tokens context top-k")
  neap.seed(given.seed or os.time())
  local chat, ok = open(given), true
  for text in input() do
    if text == "/exit" then
      break
    elseif text == "/clear" then
      chat.exchanges = {}
    elseif text == "/undo" then
      table.remove(chat.exchanges)
    elseif text:find "%S" then
      ok = chat:say(text) and ok
    end
  end
  if not (ok or core.is_terminal(0)) then os.exit(1) end
end
