-- Trains a small convolutional network to name the clothes in Fashion-MNIST.
-- On Debian and Ubuntu, `apt-get install dataset-fashion-mnist` fetches the data.
local flags = dofile((arg[0]:gsub("[^/]*$", "flags.lua", 1)))
local neap = require "neap"

local nn, optim = neap.nn, neap.optim

local SIDE, CLASSES, BATCH = 28, 10, 64

local args = flags.read "[--data FOLDER] [--epochs N] [--seed N] [--device NAME]"
local folder = args.data or "/usr/share/datasets/fashion-mnist"
local device, epochs = args.device or neap.best_device(), args.epochs or 3
local device_name = flags.try(neap.device_name, device)
if epochs < 1 then flags.quit "--epochs must be at least 1" end
neap.seed(args.seed or 1)

---Reads a gzipped IDX file: a header that counts the records, then `width` bytes for each.
---@param name string
---@param header integer its length in bytes
---@param width integer
---@return Tensor [count, width]
local function read_records(name, header, width)
  local path = folder .. "/" .. name
  local pipe = assert(io.popen("gzip -dc 2>/dev/null -- '" .. path:gsub("'", [['\'']]) .. "'"))
  local bytes, count = pipe:read "*a", 0
  pipe:close()
  for _, digit in ipairs { bytes:byte(5, 8) } do
    count = 256 * count + digit
  end
  if count == 0 or #bytes ~= header + count * width then
    flags.quit("%s is missing or damaged; install dataset-fashion-mnist, or give --data", path)
  end
  local records = neap.empty({ count, width }, { dtype = "uint8" })
  for i = 1, count do
    local last = header + i * width
    records[i] = neap.tensor({ bytes:byte(last - width + 1, last) }, { dtype = "uint8" })
  end
  return records:to(device)
end

---@param part "train"|"t10k"
---@return Tensor[] set images of [N, 1, SIDE, SIDE], and labels of [N] that count from 1
local function read_set(part)
  local images = read_records(part .. "-images-idx3-ubyte.gz", 16, SIDE * SIDE)
  local labels = read_records(part .. "-labels-idx1-ubyte.gz", 8, 1)
  if #images ~= #labels then flags.quit("%d images have %d labels", #images, #labels) end
  return { images:view(-1, 1, SIDE, SIDE), labels:view(-1) + 1 }
end

---Halves the sides of its input.
---@param inputs integer
---@param outputs integer
---@return Module
local function block(inputs, outputs)
  return nn.Sequential(
    nn.Conv2d(inputs, outputs, 3, { padding = 1, bias = false }),
    nn.MaxPool2d(2),
    nn.BatchNorm2d(outputs),
    nn.ReLU()
  )
end

local training, test = read_set "train", read_set "t10k"
local model = nn.Sequential(
  function(images) return images / 255 end,
  block(1, 16),
  block(16, 32),
  nn.Flatten(),
  nn.Linear(32 * 7 * 7, 128),
  nn.ReLU(),
  nn.Linear(128, CLASSES)
):to(device)

---@return number
local function test_accuracy()
  local right = 0
  for images, labels in neap.data.batches(test, BATCH, { shuffle = false }) do
    right = right + model(images):argmax(-1):eq(labels):sum():item()
  end
  return right / #test[1]
end

local opt = optim.AdamW(model:parameters())
local steps = epochs * math.ceil(#training[1] / BATCH)
local rate = optim.cosine_schedule(3e-3, steps, { warmup = math.floor(steps / 20) })

print(("%d training images, on %s"):format(#training[1], device_name))
local bar, step, started = neap.progress(steps), 0, neap.clock()
for epoch = 1, epochs do
  model:train()
  for images, labels in neap.data.batches(training, BATCH) do
    step = step + 1
    opt.lr = rate(step)
    local loss = neap.cross_entropy(model(images), labels)
    opt:zero_grad()
    loss:backward()
    opt:step()
    bar:update(step, function() return ("loss %.4f"):format(loss:item()) end)
  end
  model:eval()
  local accuracy = 100 * neap.no_grad(test_accuracy)
  bar:print(
    ("epoch %d: test accuracy %.2f%% after %.0f s"):format(epoch, accuracy, neap.clock() - started)
  )
end
