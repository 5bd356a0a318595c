-- JSON Lines: one object on each line.
local check = require "neap.base.check"
local core = require "neap.core"
local text = require "neap.data.text"

---@param path string
---@param encoding string?
---@return table[]
return function(path, encoding)
  local records, number, list = {}, 0, {}
  for line in text.read(path, encoding):gmatch "([^\n]*)\n?" do
    number = number + 1
    -- Files that were joined bring their byte-order marks, and an empty one nothing else.
    local start = 1
    while line:find("^\239\187\191", start) do
      start = start + 3
    end
    line = line:sub(start)
    if line:find "%S" then
      local record, cause = core.parse_json(line, nil, list)
      if cause then
        cause = cause:gsub("%(line 1, ", "(")
        check.fail("read_jsonl", "%s: line %d is not JSON: %s", path, number, cause)
      elseif type(record) ~= "table" or getmetatable(record) == list then
        check.fail("read_jsonl", "%s: line %d is not a JSON object", path, number)
      end
      records[#records + 1] = record
    end
  end
  return records
end
