local lfs = require "lfs"
local on_devices = require "spec.support.on_devices"
local process = require "spec.support.process"

local function write_records(path, header, records)
  local count = string.char(0, 0, math.floor(#records / 256), #records % 256)
  local pipe = assert(io.popen("gzip >" .. path, "w"))
  pipe:write("\0\0\8\0", count, ("\0"):rep(header - 8), table.concat(records))
  pipe:close()
end

-- Each class has a bright stripe of its own.
local function write_set(prefix, count)
  local images, labels = {}, {}
  for i = 1, count do
    local label = i % 10
    images[i] = ("\0"):rep(56 * label) .. ("\255"):rep(56) .. ("\0"):rep(56 * (13 - label))
    labels[i] = string.char(label)
  end
  write_records(prefix .. "-images-idx3-ubyte.gz", 16, images)
  write_records(prefix .. "-labels-idx1-ubyte.gz", 8, labels)
end

on_devices("examples/fashion_mnist.lua", function(device)
  local folder, command

  before_each(function()
    folder = os.tmpname()
    assert(os.remove(folder) and lfs.mkdir(folder))
    command = { "examples/fashion_mnist.lua", "--data", folder, "--device", device }
    write_set(folder .. "/train", 640)
    write_set(folder .. "/t10k", 30)
  end)

  after_each(function()
    for name in lfs.dir(folder) do
      if name:find "%.gz$" then os.remove(folder .. "/" .. name) end
    end
    lfs.rmdir(folder)
  end)

  it("learns classes that are easy to tell apart", function()
    local output, status = process.run(command)
    assert.equal(0, status, output)
    assert.matches("epoch 3: test accuracy 100.00%", output, 1, true)
  end)

  it("names a file that is cut short or missing", function()
    write_records(folder .. "/t10k-images-idx3-ubyte.gz", 16, { "short" })
    local output, status = process.run(command)
    assert.equal(1, status)
    assert.matches("t10k-images-idx3-ubyte.gz is missing or damaged", output, 1, true)
    os.remove(folder .. "/train-labels-idx1-ubyte.gz")
    assert.matches("train-labels-idx1-ubyte.gz is missing", process.run(command), 1, true)
  end)
end)
