local process = require "spec.support.process"

local SCRIPT = [[
  local values, shown = dofile("examples/flags.lua").read(os.getenv "USAGE"), {}
  for key, value in pairs(values) do
    local text = type(value) == "table" and table.concat(value, "+") or tostring(value)
    table.insert(shown, key .. "=" .. (type(value) == "string" and "'" .. text .. "'" or text))
  end
  table.sort(shown)
  io.write(table.concat(shown, " "))
]]

local function read(usage, ...)
  local words = { ... }
  return process.with_file(SCRIPT, function(path)
    local output, status = process.run({ path, unpack(words) }, { USAGE = usage })
    return status == 0 and output or ("%d: %s"):format(status, output:match ": (.*)\n")
  end)
end

describe("the command line", function()
  local NAMED = "--text FILE [--top-k N] [--lr X] [--shard] [--recipe cpu|gpu] [-e CODE]..."

  it("gives flags by name and kind", function()
    assert.equal(
      "lr=0.001 shard=true text='--help' top-k=7",
      read(NAMED, "--shard", "--text", "--help", "--top-k=5", "--lr", "1e-3", "--top-k", "7")
    )
    assert.equal(
      "e=a+-b recipe='gpu' text='a=b'",
      read(NAMED, "-e", "a", "--text=a=b", "--recipe", "gpu", "-e", "-b")
    )
    assert.equal("text=''", read(NAMED, "--text="))
  end)

  it("refuses what the usage does not allow", function()
    for wanted, words in pairs {
      ["--text is missing"] = { "--shard" },
      ["--text needs a value: FILE"] = { "--text" },
      ["unknown argument '--shard=no'"] = { "--shard=no" },
      ["unknown argument '--top'"] = { "--top", "1" },
      ["unknown argument 'loose'"] = { "loose" },
      ["--top-k needs a whole number, not '1.5'"] = { "--top-k", "1.5" },
      ["--lr needs a number, 0 or more, not '1e999'"] = { "--lr", "1e999" },
      ["--recipe must be cpu or gpu, not 'cpu|gpu'"] = { "--recipe", "cpu|gpu" },
    } do
      assert.matches("1: " .. wanted, read(NAMED, unpack(words)), 1, true)
    end
    assert.matches("1: --top-k is missing", read "--top-k N", 1, true)
  end)

  it("gives other arguments in order, among the flags", function()
    local usage = "<model> <eager|best> [<N>] [--small]"
    assert.equal("1='a' 2='best' 3=4 small=true", read(usage, "a", "--small", "best", "4"))
    assert.equal("1='-a' 2='best'", read(usage, "--", "-a", "best"))
    assert.matches("1: <eager|best> is missing", read(usage, "a"), 1, true)
    assert.equal("1: an argument must be eager or best, not 'b'", read(usage, "a", "b"))
    assert.matches("1: unknown argument '5'", read(usage, "a", "best", "4", "5"), 1, true)
  end)
end)
