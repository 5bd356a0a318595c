local files = require "spec.support.files"
local neap = require "neap"
local process = require "spec.support.process"
local report = require "neap.tools.cli.report"
local small_model = require "spec.support.small_model"
local terminal = require "spec.support.terminal"

describe("neap chat", function()
  local folder, model, tok

  setup(function()
    neap.seed(1)
    folder, tok = files.make_folder(), neap.tokenizer.train("", 256)
    tok.chat_template = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}a:"
    model = small_model("Llama", { vocab = 256, context = 100000 })
    model.config.generation = { suppress_tokens = {} }
    for id = 1, 256 do
      if not tok:bytes(id):find "%l" then
        table.insert(model.config.generation.suppress_tokens, id)
      end
    end
    neap.models.save(folder .. "model", model, { tokenizer = tok })
  end)

  teardown(function() files.remove_folder(folder) end)

  local function chat(input, words)
    local line =
      'printf "$2" | bin/neap chat --model "$1model" --device cpu --temperature 0 --tokens 4 %s 2>"$1notes"'
    local output, status = process.shell(line:format(words), folder, input)
    return output, status, files.read(folder .. "notes")
  end

  local function reply(text)
    return report.printable(tok:decode(model:generate(tok:encode(text), { max_tokens = 4 })))
  end

  it("answers each line of a pipe, and reads only what is new", function()
    local output, status, notes =
      chat("one\\r\\n\\ntwo\\n/undo\\nsix\\n/clear\\nten", "--system hi --stats")
    local first = reply "s:hi;u:one;a:"
    local function second(text) return reply(("s:hi;u:one;a:%s;u:%s;a:"):format(first, text)) end
    assert.same(
      { table.concat({ first, second "two", second "six", reply "s:hi;u:ten;a:", "" }, "\n"), 0 },
      { output, status }
    )
    assert.matches("read 13 of 13 tokens.*read 10 of 26 tokens", notes)
  end)

  it("forgets the oldest exchanges, and goes on after a message that cannot be sent", function()
    local output, status, notes =
      chat("one\\ntwo\\n" .. ("x"):rep(30) .. "\\n\\377\\nsix\\n", "--context 28")
    assert.same({ reply "u:six;a:", 1 }, { output:match "^%l+\n%l+\n(%l+)\n$", status })
    assert.matches("comes to 35 tokens.*not UTF%-8.*forgetting the first 2 ", notes)
  end)

  it("stops a reply at Ctrl-C, and takes the next message", function()
    terminal(
      "",
      ("chat --model %smodel --device cpu --tokens 99000 --stats"):format(folder),
      function(screen)
        screen:await "> "
        screen:type "one\\\n"
        screen:await "... "
        screen:type "two\n"
        screen:await "two\n"
        screen:await "e"
        screen:type "\3"
        screen:await "[stopped]\n[read 12 of 12 tokens"
        screen:await "> "
        screen:type "more\n"
        screen:await "more\n"
        screen:await "e"
        screen:type "\3"
        screen:await "[stopped]"
      end
    )
  end)
end)
