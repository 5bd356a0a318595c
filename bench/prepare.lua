-- The speed and the peak memory of `data.prepare`, as one line of JSON.
--
--   luajit bench/prepare.lua SOURCE [TOKENIZER]
--
-- TOKENIZER is a file, a folder or a name on the hub; without it, one of 32,768 tokens is learnt. The
-- time is that of the whole call: reading, learning, encoding, and writing to the disk.
-- bench/prose.py writes a source, and bench/tokenizers_prepare.py is the peer.
local neap = require "neap"
local core = require "neap.core"
local disk = require "neap.io.disk"
local flags = require "neap.tools.cli.flags"
local json = require "neap.io.json"
local system = require "neap.base.system"

local args = flags.read "<source> [<tokenizer>]"
local tokenizer = args[2] and neap.tokenizer.load(args[2])
local folder = os.tmpname()
os.remove(folder)

local started = neap.clock()
local corpus = neap.data.prepare(args[1], folder, { tokenizer = tokenizer })
local seconds = neap.clock() - started
local peak_kib = assert(system.read "/proc/self/status"):match "VmHWM:%s*(%d+)"

local quickest = math.huge
for step = 1, corpus:count("training", 1024) > 0 and 20 or 0 do
  started = neap.clock()
  neap.scope(corpus.rows, corpus, "training", 512 * step, 512, 1024, { seed = 1 })
  quickest = math.min(quickest, neap.clock() - started)
end

for _, name in ipairs(disk.list(folder)) do
  os.remove(folder .. "/" .. name)
end
os.remove(folder)

print(json.encode {
  threads = core.threads(),
  bytes = corpus.bytes,
  tokens = corpus.size - corpus.documents,
  mb_per_second = math.floor(corpus.bytes / seconds / 1e4) / 100,
  peak_mb = math.ceil(peak_kib * 1024 / 1e6),
  ms_for_512_rows = quickest < math.huge and math.ceil(quickest * 1e5) / 100 or nil,
})
