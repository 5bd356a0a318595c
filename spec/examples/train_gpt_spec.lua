local files = require "spec.support.files"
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

  it("resumes from --out to the same bits as a run that never stopped", function()
    files.with_folder(function(folder)
      local text, whole, broken = folder .. "text", folder .. "whole", folder .. "broken"
      files.write(text, TEXT)
      local function run(out, steps)
        local output, status = train("--text", text, "--recipe=cpu", "--out", out, "--steps", steps)
        assert.equal(0, status, output)
        return output
      end
      local expected = run(whole, "6")
      run(broken, "3") -- the rate is still warming up, so it does not depend on --steps
      local output = run(broken, "6")
      assert.matches("after step 3", output)
      assert.equal(expected:match "step 6: .*", output:match "step 6: .*")
      assert.is_true(files.read(whole) == files.read(broken))

      refuses("seed = 1, not 2", "--text", text, "--recipe=cpu", "--out", whole, "--seed", "2")
      refuses("not a safetensors", "--text", text, "--recipe=cpu", "--out", text)
      refuses("No such file", "--text", text, "--recipe=cpu", "--out", folder .. "no/where")
      files.write(text, (TEXT:gsub("dog", "god")))
      refuses("text_checksum", "--text", text, "--recipe=cpu", "--out", whole)
    end)
  end)

  it("leaves a checkpoint that neap generate writes with, past its context", function()
    files.with_folder(function(folder)
      local text, out = files.write(folder .. "text", TEXT), folder .. "out"
      assert.equal(
        0,
        select(2, train("--text", text, "--recipe=cpu", "--out", out, "--steps", "2"))
      )
      local function generate(...)
        return process.run { "bin/neap", "generate", "--model", out, ... }
      end
      local output, status = generate("--prompt", "voilà", "--tokens", "70")
      assert.equal(0, status, output)
      assert.matches("^voilà.*\n70 tokens", output)
      assert.matches("'Z' is not in the vocabulary", (generate("--prompt", "Z")))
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
