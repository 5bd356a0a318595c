local expect = require "spec.support.expect"
local files = require "spec.support.files"
local neap = require "neap"

describe("a TensorBoard log", function()
  it("holds each write at once, and nothing of one that is refused", function()
    files.with_folder(function(folder)
      local log = neap.tensorboard(folder)
      log:write(300, { loss = neap.tensor { 1.5 } })
      expect.error(function() log:write(301, { good = 1, bad = "x" }) end, "bad must be a number")
      local name = files.list(folder)[1]
      local bytes = files.read(folder .. name)
      assert.matches("^events%.out%.tfevents%.", name)
      assert.equal("\24\0\0\0\0\0\0\0\163\127\75\34", bytes:sub(1, 12)) -- a length and its checksum
      assert.equal("\26\13brain.Event:2", bytes:sub(22, 36))
      assert.equal("\16\172\2\42\13\10\11\10\4loss\21\0\0\192\63", bytes:sub(62, -5))
      log:close()
      expect.error(function() log:write(1, { loss = 1 }) end, "closed")
    end)
  end)

  it("names a folder that cannot be made", function()
    expect.error(function() neap.tensorboard "LICENSE/run" end, "LICENSE/run: Not a directory")
  end)
end)
