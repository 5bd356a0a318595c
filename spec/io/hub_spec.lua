local files = require "spec.support.files"
local neap = require "neap"
local process = require "spec.support.process"
local shell = require "neap.io.shell"
local small_model = require "spec.support.small_model"

local LOAD = [[
  local neap, name = require "neap", os.getenv "NAME"
  local model, tok = neap.models.load(name), neap.tokenizer.load(name)
  io.write(model.tokens.weight:item(1, 1), " ", tok.size, ".")
]]

describe("the hub", function()
  local served, home, server, endpoint, expected

  local function load(settings)
    local environment = { NAME = "owner/model", HF_ENDPOINT = endpoint, no_proxy = "*" }
    environment.HF_HOME = home .. [[it's "$(here)"]]
    for _, name in ipairs { "HF_HUB_CACHE", "HF_TOKEN", "HF_HUB_OFFLINE" } do
      environment[name] = ""
    end
    for name, value in pairs(settings or {}) do
      environment[name] = value
    end
    files.write(served .. "log", "")
    return (process.run({ "-e", LOAD }, environment)), files.read(served .. "log")
  end

  local function stop_server()
    if not server then return end
    shell.run('curl -q --silent --noproxy "*" "$1/quit"', endpoint)
    server:close()
    server = nil
  end

  before_each(function()
    served, home = files.make_folder(), files.make_folder()
    local model = small_model "Llama"
    neap.models.save(served, model, { tokenizer = neap.tokenizer.train("abab", 257) })
    expected = model.tokens.weight:item(1, 1) .. " 257."
    shell.run('cd "$1" && sha256sum model.safetensors | head -c 64 >sha256', served)
    server = assert(io.popen("luajit spec/support/hub_server.lua " .. served))
    endpoint = "http://127.0.0.1:" .. server:read()
  end)

  after_each(function()
    stop_server()
    shell.run('rm -r -- "$@"', served, home)
  end)

  it("downloads once, into the cache that Python uses, and then needs no server", function()
    assert.equal(expected, (load()))
    local cache = home .. [[it's "$(here)"/hub/models--owner--model/]]
    local snapshot = cache .. "snapshots/" .. files.read(cache .. "refs/main")
    assert.is_true(files.read(served .. "config.json") == files.read(snapshot .. "/config.json"))
    local output, log = load()
    assert.equal(expected, output)
    assert.is_nil(log:find "GET")
    assert.same({ expected, "" }, { load { HF_HUB_OFFLINE = "1" } })
    stop_server()
    assert.equal(expected, (load()))
  end)

  it("downloads every shard", function()
    local index = served .. "model.safetensors.index.json"
    neap.save(index, neap.load(served .. "model.safetensors"), { shard_bytes = 20000 })
    os.remove(served .. "model.safetensors")
    assert.equal(expected, (load()))
  end)

  it("carries on with a download that was cut", function()
    files.write(served .. "fault", "cut")
    assert.matches("cannot download model.safetensors of owner/model", (load()))
    local output, log = load()
    assert.equal(expected, output)
    assert.matches("GET /store/model.safetensors 1000", log)
  end)

  it("keeps no damaged download, and does not take a busy server for a missing file", function()
    files.write(served .. "fault", "damaged")
    assert.matches("SHA%-256", (load()))
    files.write(served .. "fault", "busy")
    assert.matches("answers 503", (load()))
    os.remove(served .. "fault")
    assert.equal(expected, (load()))
  end)

  it("sends the token as it is", function()
    local _, log = load { HF_TOKEN = "a$b`c'd" }
    assert.is_truthy(log:find("config.json - a$b`c'd\n", 1, true), log)
  end)

  it("says why a model cannot be had", function()
    assert.matches("owner/other is not a folder.*404", (load { NAME = "owner/other" }))
    assert.matches("HF_HUB_OFFLINE is set", (load { HF_HUB_OFFLINE = "1" }))
    for _, name in ipairs { "./missing", "../missing", "/missing", "a/b/c", "a b", "" } do
      local output, log = load { NAME = name }
      assert.matches("not a folder, nor a name", output)
      assert.equal("", log)
    end
    stop_server()
    assert.matches("cannot be reached", (load()))
  end)
end)
