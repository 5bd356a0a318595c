-- What the language models share, with the one forward path that training and generation both take.
local capacity = require "neap.nn.capacity"
local check = require "neap.base.check"
local context = require "neap.base.context"
local core = require "neap.core"
local layer = require "neap.nn.layer"
local module = require "neap.nn.module"
local neap = require "neap.ops"
local nn = require "neap.nn"
local parts = require "neap.models.parts"
local pass = require "neap.models.pass"

local transformer = {}

---The key under which a model keeps its decoder. It is no name, so the module system passes it by.
transformer.DECODER = {}

---@param self Module
---@param x Tensor [B, T, C]
---@param mask Tensor? see `neap.attention`
---@param ... nil
---@return Tensor
local function block_forward(self, x, mask, ...)
  if select(1, ...) ~= nil then check.fail("Block", "argument 3 is one too many") end
  local mark = core.mark()
  local y = pass.call_masked("attention", self.attention, self.norm1(x), mask)
  x = x + self.dropout(self.post_norm1 and self.post_norm1(y) or y)
  if module.stock_name(self) then core.keep(mark, x) end -- before the widest tensors are made
  y = self.mlp((self.norm2(x)))
  return x + self.dropout(self.post_norm2 and self.post_norm2(y) or y)
end

---A residual block: attention, then a feed-forward network, each behind a norm. It may be given
---`post_norm1` and `post_norm2`, to follow them.
transformer.Block = module.builtin("Block", block_forward)

---@param norm fun(): Module
---@param attention Module
---@param mlp Module
---@param dropout number
function transformer.Block:init(norm, attention, mlp, dropout)
  self.norm1, self.attention = norm(), attention
  self.norm2, self.mlp = norm(), mlp
  self.dropout = nn.Dropout(dropout)
end

---@param x Tensor
---@return Tensor
local function gelu_by_tanh(x) return x:gelu { approximate = "tanh" } end

---By their names in Transformers.
local ACTIVATIONS = {
  gelu = neap.gelu,
  gelu_fast = gelu_by_tanh,
  gelu_new = gelu_by_tanh,
  gelu_pytorch_tanh = gelu_by_tanh,
  quick_gelu = function(x) return x * (x * 1.702):sigmoid() end,
  relu = neap.relu,
  silu = neap.silu,
  swish = neap.silu,
}

---@param name string
---@return fun(x: Tensor): Tensor
function transformer.activation(name)
  local format = "the activation %s is not supported; neap has %s"
  return ACTIVATIONS[name]
    or check.fail("MLP", format, check.describe(name), check.key_list(ACTIVATIONS))
end

transformer.MLP = module.builtin(
  "MLP",
  layer.unary(
    "MLP",
    function(self, x) return self.down(transformer.activation(self.activation)(self.up(x))) end
  )
)

---@param width integer
---@param hidden integer
---@param activation string
---@param options table
function transformer.MLP:init(width, hidden, activation, options)
  transformer.activation(activation)
  self.up, self.activation = nn.Linear(width, hidden, options), activation
  self.down = nn.Linear(hidden, width, options)
end

---Calls each block on the result of the one before, with the mask of the call under way.
---@param model Module
---@param x Tensor
---@param blocks Module[]? the model's by default
---@param mark any? from before `x` was made, if that may be freed too
---@return Tensor
function transformer.through_blocks(model, x, blocks, mark)
  local mask, frees = (context.get() or {}).mask, module.stock_name(model)
  blocks, mark = blocks or model.blocks, mark or core.mark()
  for i = 1, table.maxn(blocks) do
    local block = blocks[i] or check.fail("blocks", "%d is missing; use table.remove", i)
    x = model.config.recompute and neap.recompute(pass.call_masked, "block", block, x, mask)
      or pass.call_masked("block", block, x, mask)
    if frees then core.keep(mark, x) end -- or every block's input would last until the end
  end
  return x
end

---@param c table<string, any>
---@return Module?
function transformer.head(c)
  return not c.tied and nn.Linear(c.width, c.vocab, layer.inherit(c, { bias = false })) or nil
end

---@param self Module
---@param x Tensor
---@return Tensor
local function apply_head(self, x)
  if self.head then return parts.capped(self, self.head(x)) end
  return parts.capped(self, (parts.across(self.tokens) or neap).linear(x, parts.tied_weight(self)))
end

---@alias neap.Embed fun(self: Module, ids: Tensor, positions: Tensor?): Tensor
---@alias neap.Finish fun(self: Module, x: Tensor): Tensor takes over after the last norm

---@param self Module
---@param embed neap.Embed
---@param finish neap.Finish
---@param ids Tensor [B, T]
---@return Tensor
local function through_layers(self, embed, finish, ids)
  local current = context.get() or {}
  local mark = core.mark()
  local x = transformer.through_blocks(self, embed(self, ids, current.positions), nil, mark)
  x = self.norm(current.last_of == self and x:narrow(-2, -1, 1) or x)
  -- Logits need more than float8's precision, and `linear` knows a head only by its great size,
  -- which one rank's slice may lack.
  local float8 = select(3, core.modes()) and require "neap.ops.float8"
  local is_whole = float8 and finish == apply_head and not parts.across(self.head or self.tokens)
  if float8 and not (is_whole and float8.is_vocabulary(self.config.vocab)) then
    return neap.autocast("bfloat16", finish, self, x)
  end
  return finish(self, x)
end

---GPT-2's scheme: what is added to the residual stream shrinks with the depth.
---@param model Module
local function initialise(model)
  for _, entry in ipairs(model:named_parameters()) do
    local adds = entry[1]:find "%.out%." or (entry[1] .. "."):find "%.down%."
    if entry[1]:find "bias$" then
      nn.init.zeros_(entry[2])
    elseif entry[2].ndim > 1 then
      nn.init.normal_(entry[2], { std = adds and 0.02 / math.sqrt(2 * #model.blocks) or 0.02 })
    end
  end
end

---Makes a model whose `forward` is a user's follow its config, and refuse options that it would lose.
---@param metatable table of a class's models
local function guard_calls(metatable)
  local call = metatable.__call
  function metatable.__call(self, ...)
    if select(2, ...) ~= nil and capacity(self) == 0 then
      check.fail(module.name(self), "argument 2 is one too many for a forward that takes no mask")
    end
    if not module.stock_name(self) then parts.follow_config(self) end
    return call(self, ...)
  end
end

---@param ... any
---@return Tensor|Tensor[]
local function generate(...) return check.conclude(true, require "neap.models.generate"(...)) end

---@param ... any
---@return neap.Conversation
local function session(...) return (require "neap.models.session"(...)) end

---@param class Module
function transformer.drop_decoder_on_move(class)
  local to = class.to
  function class:to(...)
    if module.is_module(self) then rawset(self, transformer.DECODER, nil) end -- it holds the old weights
    return to(self, ...)
  end
end

---A class of models made from one table of options.
---@param name string
---@param required string the options that must be given, apart by spaces
---@param options table<string, any> the others
---@param init fun(self: Module, config: table<string, any>)
---@param embed neap.Embed gives the first block's input
---@return Module
function transformer.class(name, required, options, init, embed)
  for key in required:gmatch "%S+" do
    options[key] = { "size" }
  end
  options.hidden, options.dropout, options.recompute = { "size" }, { "share", 0 }, false
  options.context, options.stop, options.generation = { "size" }, { "wholes" }, { "table" }
  options.causal, options.tied = true, true
  local read_pass, is_first = pass.reader(name), true
  local function run(self, finish, ids, ...)
    parts.follow_config(self)
    return context.run(read_pass(ids, ...), through_layers, self, embed, finish, ids)
  end
  local class = layer.class(name, "", options, function(self, config)
    for key in required:gmatch "%S+" do
      check.argument(name, key, "size", config[key])
    end
    if is_first then guard_calls(getmetatable(self)) end
    self.config, is_first = config, false
    init(self, config)
    parts.follow_config(self)
    if not config.uninitialised then initialise(self) end
    config.uninitialised = nil -- the config may go on to make another model
  end, function(self, ids, ...) return run(self, apply_head, ids, ...) end)
  function class:log_probs(...) return (require "neap.models.log_probs"(self, run, ...)) end
  core.name_function(class.log_probs, "log_probs")
  transformer.drop_decoder_on_move(class)
  class.generate, class.session = generate, session
  return class
end

return transformer
