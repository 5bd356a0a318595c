-- Seven models that neap has no class for. models.py has the same ones in PyTorch. Each entry gives
-- a module whose forward returns the loss, and its inputs.
local neap = require "neap"
local nn = neap.nn
local plain = { bias = false }

---@param count integer
---@param make fun(i: integer): Module
---@return Module[]
local function repeated(count, make)
  local list = {}
  for i = 1, count do
    list[i] = make(i)
  end
  return list
end

---@param vocab integer
---@param batch integer
---@param length integer
---@param device string
---@return Tensor
local function tokens(vocab, batch, length, device)
  return neap.randint(1, vocab, { batch, length }, { device = device })
end

-- modern, packed and moe: a decoder with its norm, rotation and activation written out.

---@param x Tensor
---@return Tensor
local function norm(x)
  local wide = x:to "float32"
  return (wide * (wide:square():mean(-1, { keepdim = true }) + 1e-6):rsqrt()):to(x.dtype)
end

---@param x Tensor
---@param cos Tensor
---@param sin Tensor
---@return Tensor
local function rotate(x, cos, sin)
  local a, b = x:chunk(2, -1)
  return neap.cat({ a * cos - b * sin, b * cos + a * sin }, -1):to(x.dtype)
end

local Dense = nn.module "Dense"

---@param width integer
function Dense:init(width)
  self.up, self.down = nn.Linear(width, 4 * width, plain), nn.Linear(4 * width, width, plain)
end

---@param x Tensor
---@return Tensor
function Dense:forward(x) return self.down(self.up(x):relu():square()) end

-- Two of eight experts a token. Each has 1.25 times its share of slots; a token past them is dropped.
local Experts = nn.module "Experts"

---@param width integer
function Experts:init(width)
  self.router = nn.Linear(width, 8, plain)
  self.up = nn.parameter(neap.zeros(8, width, 4 * width))
  self.down = nn.parameter(neap.zeros(8, 2 * width, width))
end

---@param x Tensor
---@return Tensor
function Experts:forward(x)
  local rows = x:flatten(1, 2)
  local n, width = rows:size(1), rows:size(2)
  local slots = n * 2 / 8 * 1.25
  local gates, chosen = self.router(rows):to("float32"):softmax(-1):topk(2)
  chosen = chosen:flatten()
  local rank = neap.one_hot(chosen, 8):t():cumsum(2):gather(1, chosen:unsqueeze(1)):squeeze(1)
  local kept = rank:le(slots)
  local slot = kept:where((chosen - 1) * slots + rank, 8 * slots + 1)
  local token = neap.arange(1, n, { device = x.device }):repeat_interleave(2)
  local owner = neap
    .ones({ 8 * slots + 1 }, { dtype = "int64", device = x.device })
    :scatter(1, slot, token)
  local gate, value =
    rows[owner:narrow(1, 1, 8 * slots)]:view(8, slots, width):matmul(self.up):chunk(2, -1)
  local out = (gate:silu() * value):matmul(self.down):flatten(1, 2)[slot:clamp(nil, 8 * slots)]
  return (out:view(n, 2, width) * (gates * kept:view(n, 2)):unsqueeze(-1)):sum(2):view(x.shape)
end

local Block = nn.module "Block"

---@param width integer
---@param head integer
---@param Feed Module the class of the feed-forward layer
function Block:init(width, head, Feed)
  self.head = head
  self.q, self.k = nn.Linear(width, width, plain), nn.Linear(width, width, plain)
  self.v, self.out = nn.Linear(width, width, plain), nn.Linear(width, width, plain)
  self.feed = Feed(width)
end

---@param x Tensor
---@param cos Tensor
---@param sin Tensor
---@param visible table
---@return Tensor
function Block:forward(x, cos, sin, visible)
  local h, heads = norm(x), { -1, self.head }
  local q = norm(rotate(self.q(h):unflatten(-1, heads), cos, sin))
  local k = norm(rotate(self.k(h):unflatten(-1, heads), cos, sin))
  local v = self.v(h):unflatten(-1, heads)
  x = x
    + self.out(
      neap
        .attention(q:transpose(2, 3), k:transpose(2, 3), v:transpose(2, 3), visible)
        :transpose(2, 3)
        :flatten(3)
    )
  return x + self.feed(norm(x))
end

local Decoder = nn.module "Decoder"

---@param s table<string, integer>
---@param Feed Module the class of the feed-forward layer
function Decoder:init(s, Feed)
  self.window = s.window
  self.tokens, self.head = nn.Embedding(s.vocab, s.width), nn.Linear(s.width, s.vocab, plain)
  self.blocks = repeated(s.layers, function() return Block(s.width, s.head, Feed) end)
  local rates = 1e4 ^ (-neap.arange(0, s.head - 2, { step = 2 }) / s.head)
  local angles = neap.arange(0, s.length - 1):to("float32"):outer(rates):unsqueeze(2)
  self.cos, self.sin = angles:cos(), angles:sin()
end

-- PyTorch has FlexAttention here, so neap may have options of its own for the same mask.
local one = neap.ones(1, 1, 1, 8)
local has_options = pcall(
  neap.attention,
  one,
  one,
  one,
  { causal = true, window = 1, documents = neap.ones(1, 1, { dtype = "int64" }) }
)

---@param documents Tensor?
---@param window integer
---@return table options for `attention`
local function visibility(documents, window)
  if not documents then return { causal = true } end
  if has_options then return { causal = true, window = window, documents = documents } end
  local at = neap.arange(1, documents:size(2), { device = documents.device })
  local near = (at:unsqueeze(2) - at):lt(window)
  return {
    causal = true,
    mask = documents:unsqueeze(3):eq(documents:unsqueeze(2)):logical_and(near):unsqueeze(2),
  }
end

---@param ids Tensor
---@param targets Tensor
---@param documents Tensor?
---@return Tensor
function Decoder:forward(ids, targets, documents)
  local x, visible = norm(self.tokens(ids)), visibility(documents, self.window)
  for _, block in ipairs(self.blocks) do
    x = block(x, self.cos, self.sin, visible)
  end
  return neap.cross_entropy((self.head(norm(x)) / 15):tanh() * 15, targets)
end

---@param s table<string, integer>
---@param Feed Module the class of the feed-forward layer
---@param device string
---@return Module, Tensor[]
local function decoder(s, Feed, device)
  local inputs =
    { tokens(s.vocab, s.batch, s.length, device), tokens(s.vocab, s.batch, s.length, device) }
  if s.window then -- documents of three quarters of a window, the first of each row cut short
    local at = neap.arange(0, s.batch * s.length - 1, { device = device })
    inputs[3] = at:floor_divide(s.window * 3 / 4):view(s.batch, s.length)
  end
  return Decoder(s, Feed), inputs
end

---@param small boolean
---@param changes table<string, integer>
---@return table<string, integer>
local function shape(small, changes)
  local s = small and { vocab = 512, width = 128, head = 32, layers = 2, batch = 4, length = 128 }
    or { vocab = 50304, width = 768, head = 128, layers = 12, batch = 32, length = 1024 }
  for key, value in pairs(changes) do
    s[key] = value
  end
  return s
end

local models = {}

---@param small boolean
---@param device string
---@return Module, Tensor[]
function models.modern(small, device) return decoder(shape(small, {}), Dense, device) end

---@param small boolean
---@param device string
---@return Module, Tensor[]
function models.packed(small, device)
  local changes = small and { batch = 1, length = 512, window = 128 }
    or { batch = 8, length = 4096, window = 1024 }
  return decoder(shape(small, changes), Dense, device)
end

---@param small boolean
---@param device string
---@return Module, Tensor[]
function models.moe(small, device)
  return decoder(shape(small, small and {} or { layers = 6, batch = 16 }), Experts, device)
end

-- vit: ViT-B/16, from library layers.

local Encoder = nn.module "Encoder"

---@param width integer
function Encoder:init(width)
  self.norm1, self.attend, self.norm2 =
    nn.LayerNorm(width), nn.SelfAttention(width, width / 64), nn.LayerNorm(width)
  self.feed = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
end

---@param x Tensor
---@return Tensor
function Encoder:forward(x)
  x = x + self.attend(self.norm1(x))
  return x + self.feed(self.norm2(x))
end

local ViT = nn.module "ViT"

---@param width integer
---@param layers integer
---@param side integer
function ViT:init(width, layers, side)
  self.patches = nn.Conv2d(3, width, 16, { stride = 16 })
  self.class, self.positions =
    nn.parameter(neap.zeros(1, 1, width)), nn.parameter(neap.zeros((side / 16) ^ 2 + 1, width))
  self.blocks = nn.Sequential(repeated(layers, function() return Encoder(width) end))
  self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 1000)
end

---@param images Tensor
---@param labels Tensor
---@return Tensor
function ViT:forward(images, labels)
  local x = self.patches(images):flatten(3):transpose(2, 3):to "float32"
  x = neap.cat({ self.class:expand(#x, 1, -1), x }, 2) + self.positions
  return neap.cross_entropy(self.head(self.norm(self.blocks(x):select(2, 1))), labels)
end

---@param batch integer
---@param side integer
---@param device string
---@return Tensor[]
local function pictures(batch, side, device)
  return {
    neap.randn({ batch, 3, side, side }, { device = device }),
    neap.randint(1, 1000, { batch }, { device = device }),
  }
end

---@param small boolean
---@param device string
---@return Module, Tensor[]
function models.vit(small, device)
  if small then return ViT(128, 2, 64), pictures(16, 64, device) end
  return ViT(768, 12, 224), pictures(128, 224, device)
end

-- resnet50

---@param inputs integer
---@param outputs integer
---@param size integer
---@param stride integer
---@return Module
local function conv_norm(inputs, outputs, size, stride)
  local options = { stride = stride, padding = (size - 1) / 2, bias = false }
  return nn.Sequential(nn.Conv2d(inputs, outputs, size, options), nn.BatchNorm2d(outputs))
end

local Bottleneck = nn.module "Bottleneck"

---@param inputs integer
---@param width integer
---@param stride integer
function Bottleneck:init(inputs, width, stride)
  self.path = nn.Sequential(
    conv_norm(inputs, width, 1, 1),
    nn.ReLU(),
    conv_norm(width, width, 3, stride),
    nn.ReLU(),
    conv_norm(width, 4 * width, 1, 1)
  )
  self.shortcut = inputs ~= 4 * width and conv_norm(inputs, 4 * width, 1, stride) or nn.Identity()
end

---@param x Tensor
---@return Tensor
function Bottleneck:forward(x) return (self.path(x) + self.shortcut(x)):relu() end

local ResNet = nn.module "ResNet"

---@param base integer
---@param depths integer[]
function ResNet:init(base, depths)
  local steps, inputs =
    { conv_norm(3, base, 7, 2), nn.ReLU(), nn.MaxPool2d(3, { stride = 2, padding = 1 }) }, base
  for stage, depth in ipairs(depths) do
    for i = 1, depth do
      local width = base * 2 ^ (stage - 1)
      steps[#steps + 1], inputs =
        Bottleneck(inputs, width, i == 1 and stage > 1 and 2 or 1), 4 * width
    end
  end
  self.body, self.head = nn.Sequential(steps), nn.Linear(inputs, 1000)
end

---@param images Tensor
---@param labels Tensor
---@return Tensor
function ResNet:forward(images, labels)
  return neap.cross_entropy(self.head(self.body(images):mean { 3, 4 }), labels)
end

---@param small boolean
---@param device string
---@return Module, Tensor[]
function models.resnet50(small, device)
  if small then return ResNet(32, { 1, 1, 1, 1 }), pictures(16, 64, device) end
  return ResNet(64, { 3, 4, 6, 3 }), pictures(128, 224, device)
end

-- mlp and lstm

local Classifier = nn.module "Classifier"

---@param width integer
function Classifier:init(width)
  self.net = nn.Sequential(
    nn.Linear(784, width),
    nn.ReLU(),
    nn.Linear(width, width),
    nn.ReLU(),
    nn.Linear(width, width),
    nn.ReLU(),
    nn.Linear(width, 10)
  )
end

---@param x Tensor
---@param labels Tensor
---@return Tensor
function Classifier:forward(x, labels) return neap.cross_entropy(self.net(x), labels) end

---@param small boolean
---@param device string
---@return Module, Tensor[]
function models.mlp(small, device)
  local batch = small and 256 or 4096
  return Classifier(small and 256 or 1024),
    {
      neap.randn({ batch, 784 }, { device = device }),
      neap.randint(1, 10, { batch }, { device = device }),
    }
end

local Recurrent = nn.module "Recurrent"

---@param vocab integer
---@param width integer
function Recurrent:init(vocab, width)
  self.tokens, self.head = nn.Embedding(vocab, width), nn.Linear(width, vocab)
  self.lstm = nn.LSTM(width, width, { num_layers = 2, batch_first = true })
end

---@param ids Tensor
---@param targets Tensor
---@return Tensor
function Recurrent:forward(ids, targets)
  return neap.cross_entropy(self.head((self.lstm(self.tokens(ids)))), targets)
end

---@param small boolean
---@param device string
---@return Module, Tensor[]
function models.lstm(small, device)
  local vocab, width, batch, length =
    unpack(small and { 512, 128, 16, 32 } or { 10000, 1024, 64, 128 })
  return Recurrent(vocab, width),
    { tokens(vocab, batch, length, device), tokens(vocab, batch, length, device) }
end

return models
