local files = require "spec.support.files"
local neap = require "neap"
local process = require "spec.support.process"

local function command(...) return process.run { "bin/neap", ... } end

local function piped(input)
  return process.with_file(input, function(path)
    local pipe = assert(io.popen(('bin/neap <%s 2>&1; echo ":$?"'):format(path)))
    local output, status = pipe:read("*a"):match "^(.*):(%d+)\n$"
    pipe:close()
    return { output, tonumber(status) }
  end)
end

describe("the command", function()
  it("runs code, and then a script with its arguments", function()
    process.with_file(
      "#!/usr/bin/env neap\nprint(n, nn == neap.nn, #arg, ...)",
      function(path)
        assert.same({ "3\ttrue\t2\t-i\ta b\n", 0 }, { command("-e", "n = 3", path, "-i", "a b") })
      end
    )
  end)

  it("leaves to a script all that follows it", function()
    process.with_file("print(arg[0] ~= nil, arg.command, ...)", function(path)
      assert.same(
        { "true\tnil\t--help\t--\t-v\n", 0 },
        { command("--", path, "--help", "--", "-v") }
      )
      assert.same({ "true\tnil\t-e\n", 0 }, { process.shell('bin/neap - -e <"$1"', path) })
    end)
    assert.same({ "1\n2\n", 0 }, { command("-e", "print(1)", "-e", "print(2)") })
  end)

  it("gives its version and its usage", function()
    assert.same({ "neap " .. neap.version .. "\n", 0 }, { command "--version" })
    assert.matches("^usage: neap .*doctor", (command "--help"))
    assert.matches("^usage: neap train %-%-data", (command("train", "--help")))
    assert.matches("^usage: neap generate %-%-model", (command("generate", "--help")))
  end)

  it("answers a slip with one line and a failure", function()
    for wanted, arguments in pairs {
      ["unknown argument '--verison'; expected [-e CODE]"] = { "--verison" },
      ["-e needs a value: CODE"] = { "-e" },
      ["neap doctor: unknown argument 'now'; expected none"] = { "doctor", "now" },
      ["neap help: unknown argument 'sum'"] = { "help", "max", "sum" },
      ["cannot read trian: No such file or directory; expected a Lua script"] = { "trian" },
      ["cannot read docs: Is a directory"] = { "docs" },
      ["did you mean neap.randn?"] = { "-e", "neap.rnadn(2)" },
      ["did you mean softmax?"] = { "-e", "neap.ones(2):sofmax()" },
      ["did you mean neap.nn.Linear?"] = { "help", "Linaer" },
      ["neap train: unknown argument '--txt'"] = { "train", "--txt" },
    } do
      local output, status = command(unpack(arguments))
      assert.matches(wanted, output, 1, true)
      assert.matches("^neap[^\n]*\n$", output)
      assert.equal(1, status)
    end
  end)

  it("traces an error through the user's code only", function()
    local code =
      "local function f(x)\n local y = x:sum(5) return y end\nnn.Sequential(f)(neap.ones(2))"
    assert.matches("^neap: %-e:2: sum: [^\n]*\n  from %-e:3\n$", (command("-e", code)))
  end)

  it("examines the machine", function()
    local output, status = command "doctor"
    assert.matches("OpenBLAS +libopenblas.*self%-test +cpu passed", output)
    assert.equal(0, status)
  end)

  it("has two rockspecs that differ only in version and source", function()
    local function read(version)
      local fields = {}
      assert(
        load(files.read(("rockspec/neap-%s-1.rockspec"):format(version)), version, "t", fields)
      )()
      assert.equal(version .. "-1", fields.version)
      fields.version, fields.source = nil, nil
      return fields
    end
    assert.same(read "scm", read(neap.version))
  end)
end)

describe("the prompt, on a pipe,", function()
  it("prints values and nothing else", function()
    local output = '3\n6\nnil\ttext\n{ 1, a = { <float32 [2] on cpu>, "b" } }\n'
    assert.same(
      { output, 0 },
      piped '1 +\n2\n_ * 2\nnil, "text"\n{ 1, a = { neap.ones(2), "b" } }\n'
    )
  end)

  it("gives locals their usual scope across entries", function()
    local input = [[
local n = 1 function bump() n = n + 1 end
bump()
n
local n = n * 10
bump()
n, _G.n
do local hidden = 1 end
hidden
]]
    assert.same({ "2\n20\tnil\nnil\n", 0 }, piped(input))
  end)

  it("goes on after an error, names its line, and fails in the end", function()
    local result = piped "x = 1\nneap.ones(2):sum(3)\nx = = 2\nx\nif x then\n"
    assert.matches("^stdin:2: sum: [^\n]*\nstdin:3: [^\n]*\n1\nstdin:%d: 'end' expected", result[1])
    assert.equal(1, result[2])
  end)

  it("shows a table that holds itself, and abridges a long one", function()
    local result = piped "t = {} t.t = t\nt\nneap.arange(1, 100):totable()\n"
    assert.matches("^{ t = { t = { t = {...} } } }\n.*60 more", result[1])
  end)

  it("gives help on a name, a method and a variable's value", function()
    local result =
      piped "f, opt = neap.topk, optim.SGD { nn.parameter(neap.ones(1)) }\n?f\n?opt:step\n"
    assert.matches("^x:topk%(k.*Example:\n  neap.tensor.*\nopt:step%(%)\n", result[1])
  end)
end)
