local files = require "spec.support.files"
local terminal = require "spec.support.terminal"

local with_libedit = pcall(require("ffi").load, "libedit.so.2") and it or pending

local function at_prompt(fn, settings)
  terminal(settings or "NO_COLOR=1", "", function(screen)
    screen:await "neap> "
    fn(screen)
  end)
end

describe("the prompt, on a terminal,", function()
  with_libedit("completes variables, fields and methods", function()
    at_prompt(function(screen)
      screen:enter "local network = nn.Sequential { nn.Linear(2, 3) }"
      assert.equal("6", screen:enter "netw\t[1].wei\t:nume\t()")
      screen:type "neap.log_\t"
      assert.matches("log_ +log_normal_ +log_softmax", screen:await "log_softmax")
    end)
  end)

  with_libedit("edits a line that is not ASCII, in any locale", function()
    at_prompt(
      function(screen) assert.equal("aéc", screen:enter '"aéü\127"\27[Dc') end,
      "LC_ALL=C NO_COLOR=1"
    )
  end)

  with_libedit("keeps its history between runs", function()
    files.with_folder(function(folder)
      local settings = "NO_COLOR=1 NEAP_HISTORY=" .. folder .. "history"
      at_prompt(function(screen) screen:enter "6 * 7" end, settings)
      at_prompt(function(screen) assert.equal("42", screen:enter "\27[A") end, settings)
      assert.equal("6 * 7\n", files.read(folder .. "history"))
    end)
  end)

  it("takes a pasted function, with its tabs", function()
    at_prompt(function(screen)
      screen:type "local function twice(x)\n\treturn x * 2\nend\ntwice(neap.ones(2))\n"
      assert.matches("  ... ", screen:await "float32 [2] on cpu\n[2, 2]", 1, true)
    end)
  end)

  it("drops an unfinished entry on Ctrl-C", function()
    at_prompt(function(screen)
      screen:type "for i = 1,\n"
      screen:await "  ... "
      os.execute "sleep 0.1" -- until it is reading
      screen:type "\3"
      screen:await "neap> "
      assert.equal("2", screen:enter "1 + 1")
    end)
  end)

  it("shows an error in red unless NO_COLOR is set, and goes on", function()
    at_prompt(function(screen)
      assert.matches(
        "^\27%[31mstdin:1: matmul: ",
        screen:enter "neap.ones(2, 3):matmul(neap.ones(2))"
      )
      assert.equal("2", screen:enter "1 + 1")
    end, "")
    at_prompt(function(screen) assert.equal("stdin:1: no", screen:enter "error 'no'") end)
  end)

  it("stops a training loop on Ctrl-C, with the model whole", function()
    at_prompt(function(screen)
      screen:enter "local model, x = nn.Linear(4, 1), neap.randn(8, 4)"
      screen:enter "local opt, steps = optim.Adam(model:parameters(), { lr = 0.01 }), 0"
      screen:enter "function loss() return model(x):square():mean() end first = loss():item()"
      screen:enter "function step() opt:zero_grad() loss():backward() opt:step() end"
      for _ = 1, 5 do
        screen:type "for i = 1, 1e9 do step() if i == 200 then print('go' .. 'ing') end end\n"
        screen:await "going"
        screen:type "\3"
        assert.matches("interrupted\n  from stdin:1", screen:await "neap> ")
      end
      assert.equal("true\ttrue", screen:enter "loss():item() < first / 10, loss().requires_grad")
      assert.equal("", screen:enter "step()")
    end)
  end)

  it("stops a loop of plain Lua in a script, and keeps its locals", function()
    local code = [[-i -e 'local n = 0 print "going" while true do n = n + 1 end']]
    terminal("NO_COLOR=1", code, function(screen)
      screen:await "going"
      os.execute "sleep 0.1"
      screen:type "\3"
      screen:await "neap> "
      assert.equal("true", screen:enter "n > 0")
    end)
  end)

  it("times slow lines", function()
    at_prompt(
      function(screen)
        assert.matches("^%(%d%.%d%d s%)$", screen:enter "do os.execute 'sleep 0.5' end")
      end
    )
  end)
end)

describe("the progress bar, on a terminal,", function()
  it("fills with the loss's curve, and plots it at the end", function()
    local code = [[-e 'local bar = neap.progress(4) for i = 1, 4 do
      bar:update(i, function() return "note", 4 - i end) os.execute "sleep 0.11" end']]
    terminal(
      "NO_COLOR=1",
      code,
      function(screen) assert.matches("▁] 4/4  0:00 left  note.*\n *3 ┤", screen:await "└") end
    )
  end)
end)
