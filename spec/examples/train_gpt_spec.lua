local process = require "spec.support.process"

local TEXT = ("the quick brown fox jumps over the lazy dog; voilà.\n"):rep(20)

local function train(...) return process.run { "examples/train_gpt.lua", ... } end

local function refuses(piece, ...)
  local output, status = train(...)
  assert.equal(1, status, output)
  assert.matches("^train_gpt.lua: [^\n]*\n$", output)
  assert.is_truthy(output:find(piece, 1, true), output)
end

describe("examples/train_gpt.lua", function()
  it("trains, writes a sample, and ends with its best validation loss", function()
    process.with_file(TEXT, function(path)
      local output, status = train("--text", path, "--recipe=cpu", "--steps", "20", "--seed", "3")
      assert.equal(0, status, output)
      assert.matches("1040 characters of 31 kinds", output)
      assert.matches("20/20 .-loss [%d.]+  %d+ tokens/s", output)
      local sample, loss =
        output:match "validation loss [%d.]+\n\n(.*)\n\nbest validation loss (%S+)\n$"
      assert.is_true(#sample > 400, output)
      assert.is_true(tonumber(loss) < math.log(31) - 0.3, output)
    end)
  end)

  it("explains a missing, empty or short text in one line", function()
    refuses("no/such/file", "--text", "no/such/file")
    for _, text in ipairs { "", "brief" } do
      process.with_file(text, function(path) refuses("too short", "--text", path) end)
    end
  end)

  it("explains bad flags in one line", function()
    refuses "--text is missing"
    refuses("--epochs", "--epochs", "3")
    refuses("'many'", "--text", "x", "--steps", "many")
    refuses("at least 1", "--text", "x", "--steps", "0")
    refuses("cpu or gpu", "--text", "x", "--recipe", "tpu")
    refuses("tpu", "--text", "x", "--device", "tpu")
    refuses("--seed needs a value", "--text", "x", "--seed")
  end)

  it("prints its usage", function()
    local output, status = train "--help"
    assert.equal(0, status)
    assert.matches("^usage: .*%-%-text FILE", output)
  end)
end)
