local files = require "spec.support.files"
local lfs = require "lfs"

local with_headers = lfs.attributes "/usr/include/luajit-2.1" and it or pending

describe("the guide to embedding", function()
  with_headers("has a host that builds and runs", function()
    local guide = files.read "docs/guide/embedding.md"
    files.with_folder(function(folder)
      files.write(folder .. "host.c", guide:match "```c\n(.-)```")
      local command = ("(cd %s && %s) 2>&1 && %shost"):format(
        folder,
        guide:match "```sh\n(.-)```",
        folder
      )
      local pipe = assert(io.popen(command))
      assert.equal("5\n", pipe:read "*a")
      pipe:close()
    end)
  end)
end)
