-- Changes fields and bytes of encoders' JSON files at random. Each folder must then load and run, or
-- be refused by name, and quickly.
-- usage: luajit spec/fuzz/encoders.lua [rounds] [seed]
local files = require "spec.support.files"
local neap = require "neap"
local small = require "spec.support.small_encoder"

local json = require "neap.io.json" -- which only the main module can find from a checkout

local ROUNDS, SEED = tonumber(arg[1]) or 20000, tonumber(arg[2]) or os.time()
local MOST_SECONDS = 2

local VALUES = json.decode [=[[
  0, 1, 2, 3, -1, 0.5, 64, 1e6, 2147483648, 1e15, 1e300, true, false, null, "", "..", "mean", "basic",
  "relu", "bert", "vit", "resnet", "roberta", "distilbert", "1_Pooling", "2_Dense", "\u0000", [], {}, [0],
  [4, 4], [1e9, 1e9], [-1, 2], [1, 2, 3], ["max", 1], [null], [[]], {"0": 1}, {"1": "a"}, {"text": 1}
]]=]
local FIELDS = {}
for field in
  ([[
  num_labels id2label problem_type pooler_output_size pad_token_id pooling_mode truncate_dim
  default_prompt_name modality_config type path bias
]]):gmatch "%S+"
do
  table.insert(FIELDS, field)
end

local function pick(list) return list[math.random(#list)] end

local function change(value)
  if type(value) ~= "table" or value == json.null or math.random(20) == 1 then
    return json.decode(json.encode(pick(VALUES)))
  end
  local is_list = json.is_list(value)
  local keys = is_list and { math.random(math.max(#value, 1)) } or json.keys(value)
  local key = pick((is_list or keys[1] and math.random(4) > 1) and keys or FIELDS)
  value[key] = change(value[key])
  if not is_list and math.random(8) == 1 then value[key] = nil end
  return value
end

local function damage(bytes)
  local at = math.random(#bytes)
  if math.random(10) > 1 then return json.encode(change(json.decode(bytes))) end
  return bytes:sub(1, at - 1) .. pick { "", string.char(math.random(0, 255)) .. bytes:sub(at + 1) }
end

local function run(folder)
  local model = neap.models.load(folder)
  if model.tokens then return model:embed(neap.ones({ 1, 1 }, { dtype = "int64" })) end
  local size = model.config.size or 8
  return model(neap.ones(1, 3, unpack(type(size) == "table" and size or { size, size })))
end

local top, samples = files.make_folder(), {}
for name, model in pairs {
  pooled = small.pooled(),
  Bert = small.model("Bert", { labels = 2 }),
  DistilBert = small.model("DistilBert", { task = "token-classification" }),
  Roberta = small.model "Roberta",
  ViT = small.model("ViT", { pooler = 8 }),
  ResNet = small.model("ResNet", { labels = 2 }),
} do
  neap.models.save(top .. name, model)
  local others =
    " modules sentence_bert_config config_sentence_transformers 1_Pooling/config 2_Dense/config"
  for file in ("config" .. (model.pooling and others or "")):gmatch "%S+" do
    table.insert(samples, ("%s%s/%s.json"):format(top, name, file))
  end
end
table.sort(samples)

math.randomseed(SEED)
local refused = 0
for round = 1, ROUNDS do
  local path = samples[round % #samples + 1]
  local good, started = files.read(path), os.clock()
  local bad = damage(good)
  files.write(path, bad)
  local ok, problem = pcall(neap.scope, run, top .. path:sub(#top + 1):match "^%a+")
  local is_clear = ok or tostring(problem):find("load: " .. top, 1, true)
  if not is_clear or os.clock() - started > MOST_SECONDS then
    error(
      ("seed %d, round %d, %s: %s"):format(SEED, round, path, is_clear and "slow" or problem),
      0
    )
  end
  files.write(path, good)
  refused = refused + (ok and 0 or 1)
end
files.remove_folder(top)
print(
  ("encoders: %d damaged folders, of which %d were refused (seed %d)"):format(ROUNDS, refused, SEED)
)
