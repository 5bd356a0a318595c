-- neap transcribe
local file = require "neap.io.file"
local flags = require "neap.tools.cli.flags"
local machine = require "neap.train.machine"
local measure = require "neap.audio.container"
local neap = require "neap"
local writing = require "neap.tools.cli.writing"

local USAGE = "--model NAME [--language NAME] [--task transcribe|translate] [--timestamps] "
  .. "[--device NAME] [--dtype float32|bfloat16|float16] <file> [<file>]..."

local HELP = [[
usage: neap transcribe --model NAME [FLAG]... FILE...

Prints what is said in each WAV or FLAC file, of any length: a line for each, behind its name if
there are several.

  --model NAME     a Whisper: a folder or a name on the hub, such as openai/whisper-base
  --language NAME  such as fr or french; by default it is detected
  --task NAME      transcribe, or translate into English
  --timestamps     prints a line for each segment as it is heard, with its times in seconds
  --device NAME    cpu, cuda or vulkan; by default a GPU if there is one
  --dtype NAME     float32, bfloat16 or float16]]

---@param lead string
---@param text string
local function show_line(lead, text)
  writing.show(lead .. text:gsub("%s+", " "):gsub("^ ", ""):gsub(" $", "") .. "\n")
end

return function()
  local given = flags.read(USAGE, HELP)
  for _, path in ipairs(given) do -- before a long job, not in the middle of it
    file.read("transcribe", path, measure)
  end
  local model, tok = writing.load(given, machine.device(given.device), "whisper")
  local preprocessor = neap.audio.preprocessor(given.model)
  for _, path in ipairs(given) do
    local lead = #given > 1 and path .. ": " or ""
    local function show_segment(segment)
      show_line(("%s[%.2f %.2f] "):format(lead, segment.start, segment.finish), segment.text)
    end
    local text, details = model:transcribe(path, {
      tokenizer = tok,
      preprocessor = preprocessor,
      language = given.language,
      task = given.task,
      timestamps = given.timestamps or false,
      on_segment = given.timestamps and show_segment or nil,
    })
    if not given.timestamps then show_line(lead, text) end
    if details.finish_reason == "length" then
      io.stderr:write(path, ": the model ran out of tokens, so some of the speech may be missing\n")
    end
  end
end
