-- A small training run with tied weights, dropout, a schedule and shuffled data.
local neap = require "neap"

local nn = neap.nn

local Net = nn.module "Net"
function Net:init()
  self.embed, self.drop = nn.Embedding(5, 3), nn.Dropout(0.25)
  self.head = nn.Linear(3, 5)
  self.head.weight = self.embed.weight
end
function Net:forward(ids) return self.head(self.drop(self.embed(ids))) end

-- Returns the objects to save, and a function that takes one step and gives its loss.
return function(seed, device)
  neap.seed(seed)
  local model = Net():to(device or "cpu")
  local opt = neap.optim.AdamW(model:parameters())
  local ids = neap.arange(0, 23, { device = device }) % 5 + 1
  local data = neap.data.batches({ ids, ids % 5 + 1 }, 2)
  local rate = neap.optim.cosine_schedule(0.1, 12)
  return { model = model, optimizer = opt, data = data }, function(step)
    local inputs, targets = data()
    local loss = neap.cross_entropy(model(inputs), targets)
    opt.lr = rate(step)
    opt:zero_grad()
    loss:backward()
    opt:step()
    return loss:item()
  end
end
