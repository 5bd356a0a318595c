-- The time and memory of a language model's head and loss, from whole logits and in pieces.
--
--   luajit bench/log_probs.lua whole|pieces frozen|trained [DEVICE] [ROWS]
local neap = require "neap"

local WIDTH, VOCAB = 576, 49152 -- SmolLM2-135M's

local way, head, device, rows = arg[1], arg[2], arg[3] or "cpu", tonumber(arg[4]) or 2048
local x = neap.randn({ rows, WIDTH }, { device = device, requires_grad = true })
local weight = neap.randn({ VOCAB, WIDTH }, { device = device }):mul_(0.02)
local targets = neap.randint(1, VOCAB, { rows }, { device = device })
weight.requires_grad = head == "trained"

local step = neap.compile(function()
  x.grad, weight.grad = nil, nil
  local loss = way == "whole" and neap.cross_entropy(x:linear(weight), targets)
    or -x:linear_log_probs(weight, targets):mean()
  loss:backward()
  return loss
end)

local best, loss = math.huge, step():item()
for _ = 1, 3 do
  local begin = neap.clock()
  step():item()
  best = math.min(best, neap.clock() - begin)
end
local peak = neap.memory(device).peak / 2 ^ 20
print(("%s, %s: %.0f ms, a peak of %.0f MiB, loss %.5f"):format(way, head, best * 1e3, peak, loss))
