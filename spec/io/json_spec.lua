local expect = require "spec.support.expect"
local json = require "neap.io.json"

describe("JSON", function()
  it("is written as it was read", function()
    local text = '{"a":[],"b":{},"c":[null,false,0.1,1e+30,"é\\n\\u0000\\"\\\\"]}'
    assert.equal(text, json.encode((json.decode(text))))
  end)

  it(
    "reads escapes, and integers past 64 bits",
    function()
      assert.same(
        { "😀", 1e30 },
        (json.decode '["\\ud83d\\ude00", 1000000000000000019884624838656]')
      )
    end
  )

  it("keeps the sign of -0, and takes none from a string", function()
    assert.equal(-math.huge, 1 / json.decode '["\\"", -0]'[2])
    assert.equal("f--", json.layouts[json.decode '[1.0, "x \\" -0 y", 2]'])
  end)

  it("gives the place of a flaw", function()
    local value, cause = json.decode "[1,\n2,]"
    assert.is_nil(value)
    assert.matches("line 2", cause)
  end)

  it("names a wide encoding, with or without its byte-order mark", function()
    for _, text in ipairs { "\255\254{\0}\0", "\254\255\0[\0]", "{\0}\0", "\0{\0}", "[\0\0\0]\0\0\0" } do
      assert.matches("UTF%-16 or UTF%-32", select(2, json.decode(text)))
    end
  end)

  it("refuses what it cannot hold", function()
    expect.error(function() json.encode { math.huge } end, "inf")
    expect.error(function() json.encode { [2] = 1 } end, "key")
  end)
end)
