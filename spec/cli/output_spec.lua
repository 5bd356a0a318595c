local files = require "spec.support.files"
local neap = require "neap"
local process = require "spec.support.process"
local small_model = require "spec.support.small_model"

describe("a command whose output is lost", function()
  local folder

  before_each(function() folder = files.make_folder() end)

  after_each(function() process.shell('rm -r "$1"', folder) end)

  local function fails(line, cause)
    local output, status = process.shell(line, folder)
    assert.matches("^[%w_. ]+: cannot write the output" .. (cause or "") .. "[^\n]*\n$", output)
    assert.equal(1, status, line)
  end

  it("fails, however it ends", function()
    for _, words in ipairs {
      "--version",
      "--help",
      "train --help",
      "help topk",
      "annotations",
      "-e 'print(1)'",
      "-e 'print(1) os.exit(0)'",
      "-e 'print(1) os.exit(true, true)'",
    } do
      fails(("bin/neap %s >/dev/full"):format(words), ": No space left")
    end
    fails "bin/neap -e 'print(1) io.flush()' >/dev/full"
    fails "echo '1 + 1' | bin/neap >/dev/full"
    fails "luajit examples/custom_op.lua --device cpu >/dev/full"
  end)

  it("keeps its own status, and the other files that it wrote", function()
    assert.same({ "", 3 }, { process.shell "bin/neap -e 'print(1) os.exit(3)' >/dev/full" })
    assert.same({ "", 0 }, { process.shell "bin/neap -e 'x = 1' >/dev/full" })
    fails [[cd "$1"; "$OLDPWD/bin/neap" -e 'io.open("f", "w"):write "kept" print(1) os.exit()' >/dev/full]]
    assert.equal("kept", files.read(folder .. "f"))
  end)

  it("fails on a pipe that was closed, and on a file that takes no more", function()
    local LINES = "bin/neap -e 'for i = 1, 1e5 do print(i) end'"
    fails(([[trap '' PIPE; { %s; echo $? >"$1rc"; } | :; exit "$(cat "$1rc")"]]):format(LINES))
    fails(([[trap '' XFSZ; ulimit -f 1; %s >"$1out"]]):format(LINES))
  end)

  it("prints into no other file when its output is closed", function()
    fails [[F="$1f" bin/neap -e 'f = io.open(os.getenv "F", "w") print(1) io.flush()' >&-]]
    assert.equal("", files.read(folder .. "f"))
  end)

  it("does not train or generate for nothing", function()
    files.write(folder .. "text", ("some words "):rep(100))
    local train = 'bin/neap train --text "$1text" --recipe cpu --steps 1000000 >/dev/full'
    fails(train, ": No space left")
    local tokenizer = neap.tokenizer.train("ababcdcd", 257)
    neap.models.save(
      folder .. "model",
      small_model("Llama", { vocab = 257 }),
      { tokenizer = tokenizer }
    )
    fails(
      'bin/neap generate --model "$1model" --prompt ab --device cpu >/dev/full',
      ": No space left"
    )
  end)
end)
