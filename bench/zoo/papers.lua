-- Three transformers with layers from recent papers, written by hand. papers.py has the same ones in
-- PyTorch. Each entry gives a module whose forward returns the loss, and its inputs.
local neap = require "neap"

local nn = neap.nn
local plain = { bias = false }
local keep = { keepdim = true }
local models = {}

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

-- The cosines and sines, [length, 1, size / 2], that rotate `size` features.
---@param length integer
---@param size integer
---@return Tensor, Tensor
local function angles(length, size)
  local rates = 1e4 ^ (-neap.arange(0, size - 2, { step = 2 }) / size)
  local turns = neap.arange(0, length - 1):to("float32"):outer(rates):unsqueeze(2)
  return turns:cos(), turns:sin()
end

---@param x Tensor
---@param cos Tensor
---@param sin Tensor
---@return Tensor
local function rotate(x, cos, sin)
  local a, b = x:chunk(2, -1)
  return neap.cat({ a * cos - b * sin, b * cos + a * sin }, -1):to(x.dtype)
end

-- Takes [batch, length, heads, size], and joins the heads of the result.
---@param q Tensor
---@param k Tensor
---@param v Tensor
---@param causal boolean
---@return Tensor
local function attend(q, k, v, causal)
  local mixed =
    neap.attention(q:transpose(2, 3), k:transpose(2, 3), v:transpose(2, 3), { causal = causal })
  return mixed:transpose(2, 3):flatten(3)
end

---@param s table<string, integer>
---@param device string
---@return Tensor[]
local function batch_of(s, device)
  local shape, options = { s.batch, s.length }, { device = device }
  return { neap.randint(1, s.vocab, shape, options), neap.randint(1, s.vocab, shape, options) }
end

-- sandwich: a norm before and after each branch, GeGLU, grouped heads and a smoothed, tied head.

local RMSNorm = nn.module "RMSNorm"

---@param width integer
function RMSNorm:init(width) self.gain = nn.parameter(neap.zeros(width)) end

---@param x Tensor
---@return Tensor
function RMSNorm:forward(x)
  local wide = x:to "float32"
  return (wide * (wide:square():mean(-1, keep) + 1e-6):rsqrt() * (1 + self.gain)):to(x.dtype)
end

local SandwichBlock = nn.module "SandwichBlock"

---@param s table<string, integer>
function SandwichBlock:init(s)
  self.head = s.head
  self.before_attention, self.after_attention = RMSNorm(s.width), RMSNorm(s.width)
  self.before_feed, self.after_feed = RMSNorm(s.width), RMSNorm(s.width)
  self.q, self.out = nn.Linear(s.width, s.width, plain), nn.Linear(s.width, s.width, plain)
  self.k = nn.Linear(s.width, s.kv_heads * s.head, plain)
  self.v = nn.Linear(s.width, s.kv_heads * s.head, plain)
  self.gate, self.up = nn.Linear(s.width, s.hidden, plain), nn.Linear(s.width, s.hidden, plain)
  self.down = nn.Linear(s.hidden, s.width, plain)
end

---@param x Tensor
---@param cos Tensor
---@param sin Tensor
---@return Tensor
function SandwichBlock:forward(x, cos, sin)
  local h, heads = self.before_attention(x), { -1, self.head }
  local q = rotate(self.q(h):unflatten(-1, heads), cos, sin)
  local k = rotate(self.k(h):unflatten(-1, heads), cos, sin)
  x = x + self.after_attention(self.out(attend(q, k, self.v(h):unflatten(-1, heads), true)))
  h = self.before_feed(x)
  return x + self.after_feed(self.down(self.gate(h):gelu { approximate = "tanh" } * self.up(h)))
end

local Sandwich = nn.module "Sandwich"

---@param s table<string, integer>
function Sandwich:init(s)
  self.tokens, self.norm = nn.Embedding(s.vocab, s.width), RMSNorm(s.width)
  self.blocks = repeated(s.layers, function() return SandwichBlock(s) end)
  self.cos, self.sin = angles(s.length, s.head)
end

---@param ids Tensor
---@param targets Tensor
---@return Tensor
function Sandwich:forward(ids, targets)
  local x = self.tokens(ids)
  x = x * math.sqrt(x:size(-1))
  for _, block in ipairs(self.blocks) do
    x = block(x, self.cos, self.sin)
  end
  return neap.cross_entropy(
    neap.linear(self.norm(x), self.tokens.weight),
    targets,
    { smoothing = 0.1 }
  )
end

---@param small boolean
---@param device string
---@return Module, Tensor[]
function models.sandwich(small, device)
  -- stylua: ignore
  local s = small
    and { vocab = 509, width = 192, head = 96, kv_heads = 1, hidden = 512, layers = 2, batch = 4, length = 128 }
    or { vocab = 50257, width = 1152, head = 96, kv_heads = 4, hidden = 3072, layers = 8, batch = 16, length = 1024 }
  return Sandwich(s), batch_of(s, device)
end

-- parallel: attention beside the MLP, a rotation of part of each head, and a z-loss.

local LayerNorm = nn.module "LayerNorm"

---@param width integer
function LayerNorm:init(width)
  self.gain, self.bias = nn.parameter(neap.ones(width)), nn.parameter(neap.zeros(width))
end

---@param x Tensor
---@return Tensor
function LayerNorm:forward(x)
  local centred = x - x:mean(-1, keep)
  return centred / (centred:square():mean(-1, keep) + 1e-5):sqrt() * self.gain + self.bias
end

---@param x Tensor
---@param cos Tensor
---@param sin Tensor
---@return Tensor
local function rotate_part(x, cos, sin)
  local size = 2 * cos:size(-1)
  local turned, rest = x:split({ size, x:size(-1) - size }, -1)
  return neap.cat({ rotate(turned, cos, sin), rest }, -1)
end

local ParallelBlock = nn.module "ParallelBlock"

---@param s table<string, integer>
function ParallelBlock:init(s)
  self.head, self.norm = s.head, LayerNorm(s.width)
  self.qkv, self.out = nn.Linear(s.width, 3 * s.width), nn.Linear(s.width, s.width)
  self.up, self.down = nn.Linear(s.width, 4 * s.width), nn.Linear(4 * s.width, s.width)
end

---@param x Tensor
---@param cos Tensor
---@param sin Tensor
---@return Tensor
function ParallelBlock:forward(x, cos, sin)
  local h = self.norm(x)
  local q, k, v = self.qkv(h):unflatten(-1, { -1, 3 * self.head }):chunk(3, -1)
  local mixed = attend(rotate_part(q, cos, sin), rotate_part(k, cos, sin), v, true)
  return x + self.out(mixed) + self.down(self.up(h):gelu())
end

local Parallel = nn.module "Parallel"

---@param s table<string, integer>
function Parallel:init(s)
  self.tokens, self.norm = nn.Embedding(s.vocab, s.width), LayerNorm(s.width)
  self.blocks = repeated(s.layers, function() return ParallelBlock(s) end)
  self.head = nn.Linear(s.width, s.vocab, plain)
  self.cos, self.sin = angles(s.length, s.rotated)
end

---@param ids Tensor
---@param targets Tensor
---@return Tensor
function Parallel:forward(ids, targets)
  local x = self.tokens(ids)
  for _, block in ipairs(self.blocks) do
    x = block(x, self.cos, self.sin)
  end
  local logits = self.head(self.norm(x)):to "float32"
  local log_z = logits:logsumexp(-1)
  local chosen = logits:gather(-1, targets:unsqueeze(-1)):squeeze(-1)
  return (log_z - chosen):mean() + 1e-4 * log_z:square():mean()
end

---@param small boolean
---@param device string
---@return Module, Tensor[]
function models.parallel(small, device)
  -- stylua: ignore
  local s = small
    and { vocab = 512, width = 160, head = 80, rotated = 32, layers = 2, batch = 4, length = 128 }
    or { vocab = 32000, width = 1280, head = 80, rotated = 32, layers = 8, batch = 16, length = 1024 }
  return Parallel(s), batch_of(s, device)
end

-- dit: a diffusion transformer on patches of 2 × 2 × 4, which learns the velocity from image to noise.

---@param x Tensor
---@param shift Tensor
---@param scale Tensor
---@return Tensor
local function modulate(x, shift, scale)
  return x:layer_norm(nil, nil, { eps = 1e-6 }) * (1 + scale) + shift
end

---@param images Tensor
---@return Tensor
local function patches(images)
  local side = images:size(3) / 2
  return images
    :view(#images, 4, side, 2, side, 2)
    :permute({ 1, 3, 5, 4, 6, 2 })
    :reshape(#images, side * side, 16)
end

local DiTBlock = nn.module "DiTBlock"

---@param width integer
function DiTBlock:init(width)
  self.modulation = nn.Linear(width, 6 * width)
  self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
  self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
end

---@param x Tensor
---@param condition Tensor
---@return Tensor
function DiTBlock:forward(x, condition)
  local shift1, scale1, gate1, shift2, scale2, gate2 =
    self.modulation(condition:silu()):chunk(6, -1)
  local q, k, v = self.qkv(modulate(x, shift1, scale1)):unflatten(-1, { -1, 64 }):chunk(3, 3)
  x = x + gate1 * self.out(attend(q, k, v, false))
  return x + gate2 * self.down(self.up(modulate(x, shift2, scale2)):gelu { approximate = "tanh" })
end

local DiT = nn.module "DiT"

---@param width integer
---@param layers integer
---@param side integer
function DiT:init(width, layers, side)
  self.embed, self.positions = nn.Linear(16, width), nn.parameter(neap.zeros((side / 2) ^ 2, width))
  self.time_in, self.time_out = nn.Linear(256, width), nn.Linear(width, width)
  self.classes = nn.Embedding(1000, width)
  self.blocks = repeated(layers, function() return DiTBlock(width) end)
  self.modulation, self.head = nn.Linear(width, 2 * width), nn.Linear(width, 16)
  self.rates = 1e3 * 1e4 ^ (-neap.arange(0, 127) / 128)
end

---@param images Tensor
---@param noise Tensor
---@param times Tensor
---@param labels Tensor
---@return Tensor
function DiT:forward(images, noise, times, labels)
  local t, turns = times:view(-1, 1, 1, 1), times:unsqueeze(2) * self.rates
  local time = self.time_out(self.time_in(neap.cat({ turns:cos(), turns:sin() }, -1)):silu())
  local condition = (time + self.classes(labels)):unsqueeze(2)
  local x = self.embed(patches((1 - t) * images + t * noise)) + self.positions
  for _, block in ipairs(self.blocks) do
    x = block(x, condition)
  end
  local velocity = self.head(modulate(x, self.modulation(condition:silu()):chunk(2, -1)))
  return (velocity - patches(noise - images)):square():mean()
end

---@param small boolean
---@param device string
---@return Module, Tensor[]
function models.dit(small, device)
  local width, layers, batch, side = unpack(small and { 128, 2, 8, 16 } or { 768, 12, 128, 32 })
  local shape, options = { batch, 4, side, side }, { device = device }
  local images, noise = neap.randn(shape, options), neap.randn(shape, options)
  local times, labels = neap.rand({ batch }, options), neap.randint(1, 1000, { batch }, options)
  return DiT(width, layers, side), { images, noise, times, labels }
end

return models
