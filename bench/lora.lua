-- The time of a step of `neap finetune --lora 8` on SmolLM2-135M-Instruct on the CPU, as JSON.
--
--   luajit bench/lora.lua [--batch N] [--context N] [--steps N]
--
-- Every row is full and every token is a target. Every matrix of the blocks has a change, and a step
-- clips the gradients and applies AdamW. The peer is bench/torch_lora.py.
local neap = require "neap"
local flags = require "neap.tools.cli.flags"

local args = flags.read "[--batch N] [--context N] [--steps N]"
local batch, context, steps = args.batch or 4, args.context or 128, args.steps or 8

local best, last = math.huge, nil
neap.train.finetune {
  model = "HuggingFaceTB/SmolLM2-135M-Instruct",
  data = { { text = (" word"):rep(batch * context) } }, -- with its ending, one token more
  lora = 8,
  batch = batch,
  context = context,
  steps = steps,
  held_out = 0,
  device = "cpu",
  on_event = function(event)
    if event.kind ~= "step" then return end
    best, last = math.min(best, last and neap.clock() - last or best), neap.clock()
  end,
}
print(('{"batch": %d, "context": %d, "ms_per_step": %.1f}'):format(batch, context, best * 1e3))
