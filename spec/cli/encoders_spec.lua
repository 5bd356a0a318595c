local expect = require "spec.support.expect"
local files = require "spec.support.files"
local json = require "neap.io.json"
local neap = require "neap"
local process = require "spec.support.process"
local small = require "spec.support.small_encoder"

describe("neap embed and neap classify", function()
  local top

  setup(function()
    top = files.make_folder()
    local with_tok = { tokenizer = small.tok }
    neap.models.save(top .. "encoder", small.pooled(), with_tok)
    neap.models.save(top .. "ranker", small.model("Bert", { labels = 1 }), with_tok)
    neap.models.save(top .. "seer", small.model("ResNet", { labels = 7 }))
    files.write(top .. "seer/preprocessor_config.json", '{"size": 8}')
  end)
  teardown(function() files.remove_folder(top) end)

  -- In the script, $1 is the folder.
  local function records(script)
    local output, status = process.shell(script .. " --device cpu", top)
    assert(status == 0, output)
    local found = {}
    for line in output:gmatch "[^\n]+" do
      found[#found + 1] = assert(json.decode(line))
    end
    return found
  end

  it("embed arguments, lines and records alike", function()
    local texts = { "to be", "", "é is" }
    local wanted = neap.models.embedder(top .. "encoder")(texts, { dimensions = 3 })
    files.write(top .. "x.txt", "\239\187\191to be\r\n\r\né is")
    files.write_jsonl(top .. "x.jsonl", { { q = texts[1] }, { q = texts[2] }, { q = texts[3] } })
    for _, inputs in ipairs {
      "'to be' '' 'é is'",
      '--batch 2 <"$1x.txt"',
      '--data "$1x.txt"',
      '--data "$1x.jsonl" --column q',
    } do
      local found = records('bin/neap embed --model "$1encoder" ' .. inputs .. " --dimensions 3")
      assert.equal(3, #found)
      for i, record in ipairs(found) do
        assert.equal(texts[i], record.text)
        expect.close(record.embedding, wanted[i])
      end
    end
  end)

  it("keep each line of standard input whole, and write no control character", function()
    local odd = "to\0be\127\194\155\226\128\168"
    files.write(top .. "odd.txt", odd .. "\nor\rnot\n")
    local output = process.shell('bin/neap embed --model "$1encoder" <"$1odd.txt"', top)
    assert.is_nil(output:find "[^ -~\n]")
    local texts = {}
    for line in output:gmatch "[^\n]+" do
      texts[#texts + 1] = json.decode(line).text
    end
    assert.same({ odd, "or", "not" }, texts)
  end)

  it("classify pairs and pictures", function()
    local wanted = neap.models.classifier(top .. "ranker")("to be", { pairs = "or not" })[1].score
    files.write_jsonl(top .. "pairs.jsonl", { { text = "to be", b = "or not" } })
    for _, inputs in ipairs {
      "--query 'to be' 'or not'",
      '--data "$1pairs.jsonl" --pair-column b --quantize q8_0',
    } do
      local found = records('bin/neap classify --model "$1ranker" ' .. inputs)[1].labels[1].score
      assert.near(wanted, found, inputs:find "q8_0" and 0.02 or 1e-6)
    end
    neap.image.save(top .. "x.png", neap.randint(0, 255, { 3, 9, 9 }):to "uint8")
    local record = records('bin/neap classify --model "$1seer" --top 2 "$1x.png"')[1]
    assert.same({ top .. "x.png", 2 }, { record.path, #record.labels })
    assert.equal(
      neap.models.classifier(top .. "seer")(record.path)[1].label,
      record.labels[1].label
    )
  end)

  it("say which input is wrong, and which command runs a model", function()
    files.write(top .. "bad.txt", "to\n\255\n")
    files.write(top .. "x.csv", "text,id\nto,1\n")
    for script, wanted in pairs {
      ['embed --model "$1encoder" --data "$1x.csv"'] = "CSV and TSV are not read",
      ['embed --model "$1encoder" --data "$1bad.txt" --column q'] = "has no columns",
      ['embed --model "$1encoder" <"$1bad.txt"'] = '^{"text":"to".*line 2 is not UTF%-8',
      ['embed --model "$1ranker" a'] = "a text classifier; run it with neap classify",
      ['classify --model "$1encoder" a'] = "neap embed",
      ['generate --model "$1encoder" --prompt a'] = "neap embed",
      ['chat --model "$1seer" </dev/null'] = "neap classify",
      ['eval --model "$1seer" --data "$1bad.txt"'] = "neap classify",
      ['finetune --model "$1encoder" --data "$1bad.txt" --out "$1out"'] = "neap embed",
      ['quantize --model "$1encoder" --out "$1x.gguf"'] = "neap embed",
      ['serve --model "$1seer" --port 0'] = "neap classify",
    } do
      local output, status = process.shell("bin/neap " .. script, top)
      assert.matches(wanted, output)
      assert.equal(1, status)
    end
  end)
end)
