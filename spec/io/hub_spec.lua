local files = require "spec.support.files"
local lfs = require "lfs"
local neap = require "neap"
local process = require "spec.support.process"
local small_model = require "spec.support.small_model"

local FIRST, SECOND = ("c0ffee12"):rep(5), ("decaf345"):rep(5)
local UNSET = [[
  HF_HUB_CACHE HUGGINGFACE_HUB_CACHE HF_TOKEN HUGGING_FACE_HUB_TOKEN HF_TOKEN_PATH HF_HUB_OFFLINE
  TRANSFORMERS_OFFLINE HF_HUB_DISABLE_IMPLICIT_TOKEN
]]
local LOAD = [[
  local neap, name = require "neap", os.getenv "NAME"
  local tok = neap.tokenizer.load(name)
  io.write(neap.models.load(name).tokens.weight:item(1, 1), " ", tok.size, ".")
]]

describe("the hub", function()
  local served, home, cache, servers, endpoint, expected

  local function serve()
    local pipe = assert(io.popen("exec luajit spec/support/hub_server.lua " .. served))
    local port, id = pipe:read():match "(%d+)\t(%d+)"
    table.insert(servers, { pipe = pipe, id = id })
    return "http://127.0.0.1:" .. port
  end

  local function stop_servers()
    for _, server in ipairs(servers) do
      process.shell('kill "$1"', server.id)
      server.pipe:close()
    end
    servers = {}
  end

  -- Gives what the script printed, and the requests that it made.
  local function load(settings, script, launcher)
    local environment = { NAME = "owner/model", HF_ENDPOINT = endpoint, no_proxy = "*" }
    environment.HF_HOME = home .. [[it's "$(here)"]]
    for name in UNSET:gmatch "%S+" do
      environment[name] = ""
    end
    for name, value in pairs(settings or {}) do
      environment[name] = value
    end
    files.write(served .. "log", "")
    return (process.run({ "-e", script or LOAD }, environment, launcher)),
      files.read(served .. "log")
  end

  local function offline() return (load { HF_HUB_OFFLINE = "1" }) end

  -- Root gives up its right to write what is read-only.
  local function load_as_user()
    local drop = { "setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override" }
    return (load(nil, nil, process.shell "id -u" == "0\n" and drop or {}))
  end

  local function plan(faults) files.write(served .. "faults", faults) end

  -- Gives what loading it should print.
  local function publish(commit, seed, vocabulary)
    neap.seed(seed)
    local model = small_model "Llama"
    neap.models.save(served, model, { tokenizer = neap.tokenizer.train("ababcdcd", vocabulary) })
    files.write(served .. "commit", commit)
    return ("%s %d."):format(model.tokens.weight:item(1, 1), vocabulary)
  end

  local function count(log, pattern) return select(2, log:gsub(pattern, "")) end

  before_each(function()
    served, home, servers = files.make_folder(), files.make_folder(), {}
    cache = home .. [[it's "$(here)"/hub/models--owner--model/]]
    expected = publish(FIRST, 1, 257)
    endpoint = serve()
  end)

  after_each(function()
    stop_servers()
    process.shell('chmod -R u+w "$@"; rm -r "$@"', served, home)
  end)

  it("gives a GGUF file by its name in a repository, and then without the hub", function()
    files.write(served .. "model.gguf", files.read "spec/fixtures/llama.gguf")
    local script = [[
      local neap, name = require "neap", "owner/model/model.gguf"
      io.write(neap.models.load(name).config.vocab, " ", neap.tokenizer.load(name).size)
      io.write(" ", #neap.load(name)["token_embd.weight"])
    ]]
    local printed, log = load(nil, script)
    assert.same({ "272 272 272", 1 }, { printed, count(log, "GET") })
    assert.same({ "272 272 272", "" }, { load({ HF_HUB_OFFLINE = "1" }, script) })
  end)

  it("downloads once, into the cache that Python uses, and then needs no server", function()
    local output, log = load()
    assert.equal(expected, output)
    assert.is_nil(log:find "HEAD /store")
    assert.equal(FIRST, files.read(cache .. "refs/main"))
    local link = cache .. "snapshots/" .. FIRST .. "/config.json"
    assert.matches("^%.%./%.%./blobs/%x+$", lfs.symlinkattributes(link, "target"))
    assert.is_true(files.read(served .. "config.json") == files.read(link))
    output, log = load()
    assert.equal(expected, output)
    assert.is_nil(log:find "GET")
    assert.same({ expected, "" }, { load { HF_HUB_OFFLINE = "1" } })
    assert.same({ expected, "" }, { load { TRANSFORMERS_OFFLINE = "True" } })
    stop_servers()
    assert.equal(expected, (load()))
  end)

  it("downloads every shard, and follows a model that was renamed", function()
    local index = served .. "model.safetensors.index.json"
    neap.save(index, neap.load(served .. "model.safetensors"), { shard_bytes = 20000 })
    os.remove(served .. "model.safetensors")
    assert.equal(expected, (load { NAME = "owner/renamed" }))
  end)

  it("downloads each file once for processes that start together", function()
    local output, log = load(nil, nil, { "sh", "-c", '"$@" & "$@" & "$@"; wait', "sh" })
    assert.same({ expected:rep(3), 1 }, { output, count(log, "GET /store") })
  end)

  it("downloads only what a new commit changed", function()
    load()
    local wanted = publish(SECOND, 1, 258)
    local output, log = load()
    assert.equal(wanted, output)
    assert.matches("GET %S*/tokenizer.json", log)
    assert.is_nil(log:find "GET %S*/config.json" or log:find "GET %S*safetensors")
    assert.equal(wanted, offline())
  end)

  it("uses a snapshot of plain files, and keeps its weights for a new commit", function()
    local snapshot = cache .. "snapshots/" .. FIRST
    process.shell('mkdir -p "$2" "$3" && cp "$1"*.* "$2"', served, snapshot, cache .. "refs")
    files.write(cache .. "refs/main", FIRST)
    assert.equal(expected, offline())
    files.write(served .. "commit", SECOND)
    local output, log = load()
    assert.same({ expected, 0 }, { output, count(log, "GET /store") })
  end)

  it("keeps the last version for use offline until the new one has all that it had", function()
    load()
    local wanted = publish(SECOND, 2, 258)
    plan "GET store 403"
    assert.matches("cannot download model.safetensors of owner/model: .*403", (load()))
    assert.equal(expected, offline())
    assert.equal("", (load(nil, 'require("neap").models.load "owner/model"')))
    assert.equal(wanted, offline())
  end)

  it("brings the tokenizer along when only the model is loaded", function()
    load()
    local wanted = publish(SECOND, 2, 258)
    load(nil, 'require("neap").models.load "owner/model"')
    assert.equal(wanted, offline())
  end)

  it("tries again when the hub is busy or the connection is cut", function()
    plan [[
      HEAD main/tokenizer 429
      HEAD safetensors drop
      GET /config.json 503
      GET store cut
      GET store 429
      GET store cut
    ]]
    local output, log = load()
    assert.equal(expected, output)
    assert.matches("GET /store/model.safetensors 2000", log)
  end)

  it("carries on in a later run, or starts again if the server sends it all", function()
    plan "GET store cut\nGET store 403\nGET store whole"
    assert.matches("cannot download model.safetensors of owner/model", (load()))
    local output, log = load()
    assert.equal(expected, output)
    assert.matches("GET /store/model.safetensors 1000", log)
  end)

  it("keeps no damaged download, and does not take a busy server for a missing file", function()
    plan "GET store damaged"
    assert.matches("SHA%-256", (load()))
    plan(("HEAD safetensors 503\n"):rep(6))
    assert.matches("answers 503", (load()))
    assert.equal(expected, (load()))
  end)

  it("does not wait for a busy hub to use the cache, but does for a file that it lacks", function()
    load(nil, 'require("neap").tokenizer.load "owner/model"')
    plan "HEAD main 429\nHEAD /config.json 429"
    assert.equal(expected, (load()))
    plan "HEAD main 503\nHEAD main 503"
    local output, log = load()
    assert.same({ expected, 2 }, { output, count(log, "\n") })
  end)

  it("uses a cache that it cannot write", function()
    load()
    process.shell('rm -r "$1/.no_exist"; chmod -R a-w "$2"', cache, home)
    assert.equal(expected, load_as_user())
    publish(SECOND, 2, 258)
    local output = load_as_user()
    assert.matches(
      "^using an older version of owner/model, since the cache .* cannot be written",
      output
    )
    assert.equal(expected, output:match "[^\n]*$")
  end)

  it("uses a later commit in a read-only cache only if it is whole", function()
    load()
    local wanted = publish(SECOND, 2, 258)
    plan "GET store 403"
    load()
    process.shell('chmod -R a-w "$1"', home)
    assert.equal(expected, load_as_user():match "^using an older version.*\n(.*)$")
    process.shell('chmod -R u+w "$1"', home)
    load()
    files.write(cache .. "refs/main", FIRST)
    process.shell('chmod -R a-w "$1"', home)
    assert.equal(wanted, load_as_user())
  end)

  it("finds the token and the cache where Python does", function()
    local function token(settings) return select(2, load(settings)):match "(%S+)\n" end
    local path = files.write(home .. "secret", "filed\n")
    assert.equal("a$b`c'd", token { HF_TOKEN = "a$b`c'd\n", HUGGING_FACE_HUB_TOKEN = "old" })
    assert.equal("old", token { HUGGING_FACE_HUB_TOKEN = "old", HF_TOKEN_PATH = path })
    assert.equal("filed", token { HF_TOKEN_PATH = "${PLACE}secret", PLACE = home })
    assert.equal("-", token { HF_TOKEN = "new", HF_HUB_DISABLE_IMPLICIT_TOKEN = "yes" })
    load { HUGGINGFACE_HUB_CACHE = "~/old", HOME = home }
    assert.equal(FIRST, files.read(home .. "old/models--owner--model/refs/main"))
  end)

  it("sends the token to no other server", function()
    files.write(served .. "store", serve())
    local output, log = load { HF_TOKEN = "secret" }
    assert.equal(expected, output)
    assert.matches("GET /owner%S*safetensors %- secret\nGET /store/model.safetensors %- %-\n", log)
  end)

  it("needs libcurl only to ask the hub", function()
    local lacking = 'require("ffi").load = error ' .. LOAD
    assert.matches("needs libcurl; on Debian or Ubuntu, install libcurl4", (load(nil, lacking)))
    load()
    assert.equal(expected, (load({ HF_HUB_OFFLINE = "1" }, lacking)))
  end)

  it("says why a model cannot be had", function()
    assert.matches("owner/other is not a folder.*404", (load { NAME = "owner/other" }))
    assert.matches("HF_HUB_OFFLINE is set", offline())
    for _, name in ipairs { "./missing", "../missing", "/missing", "a/b/c", "a b", "" } do
      local output, log = load { NAME = name }
      assert.matches("not a folder, nor a name", output)
      assert.equal("", log)
    end
    stop_servers()
    assert.matches("cannot be reached", (load()))
  end)
end)
