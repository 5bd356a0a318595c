-- Damages good ONNX models at random. Each must then load, or be refused by name, and quickly.
-- None is run, as a damaged scale or shape makes a valid model that asks for any amount of memory.
-- usage: luajit spec/fuzz/onnx.lua [rounds] [seed]
local neap = require "neap"

local files = require "spec.support.files"
local fuzz = require "spec.support.fuzz"
local samples = require "spec.onnx.samples"
local write = require "spec.onnx.write"

local PIECES =
  { "\0", "\1", "\2", "\127", "\128", "\255\255\255\255\255\255\255\255\255\1", "\10\0", "../" }

local function damage(bytes)
  local at, from, kind =
    math.random(math.max(#bytes, 1)), math.random(math.max(#bytes, 1)), math.random(12)
  if kind == 1 then return bytes:sub(1, at) end
  local piece = kind < 5 and string.char(math.random(0, 255))
    or kind < 8 and string.char(bit.bxor(bytes:byte(at) or 0, 2 ^ math.random(0, 7)))
    or kind < 10 and bytes:sub(from, from + math.random(0, 15))
    or PIECES[math.random(#PIECES)]
  -- Most damage keeps the length, so that the messages round it still parse.
  local removed = math.random(8) == 1 and math.random(0, 8) or #piece
  return bytes:sub(1, at - 1) .. piece .. bytes:sub(at + removed)
end

math.randomseed(fuzz.SEED)
local folder = files.make_folder()
files.write(folder .. "data", neap.randn(8):to_bytes())
local outside = write.external("w", neap.ones(2, 3), { location = "data", offset = 8, length = 24 })
local field = write.field
local listed = field(1, 2) .. field(2, 10) .. field(5, "\1\2") .. field(8, "v")
local all = { write.model { outputs = "w v", nodes = {}, stored = { outside, listed } } }
for _, name in ipairs { "encoder", "loop", "convolution", "functions" } do
  all[#all + 1] = write.model(samples[name]())
end

fuzz.run("onnx", folder, function(round)
  local bytes = all[round % #all + 1]
  for _ = 1, math.random(2) do
    bytes = damage(bytes)
  end
  return neap.onnx.load, files.write(folder .. "model.onnx", bytes)
end)
