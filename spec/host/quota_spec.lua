-- The reading of CPU quotas, compiled by itself and shown made-up cgroups.
local ffi = require "ffi"
local files = require "spec.support.files"
local process = require "spec.support.process"

ffi.cdef "long cpu_quota(const char *membership, const char *hierarchy);"

describe("the quota of cores", function()
  local folder, library

  setup(function()
    folder = files.make_folder()
    local compile =
      'unset LD_PRELOAD; cc -shared -fPIC -D_GNU_SOURCE -Isrc -Ikernels kernels/cpu/quota.c -o "$1"'
    assert.same({ "", 0 }, { process.shell(compile, folder .. "quota.so") })
    library = ffi.load(folder .. "quota.so")
  end)

  teardown(function() process.shell('rm -r "$1"', folder) end)

  local function cores(membership, contents)
    process.shell('rm -rf "$1"', folder .. "top")
    for path, text in pairs(contents) do
      process.shell('mkdir -p "${1%/*}" && echo "$2" >"$1"', folder .. "top/" .. path, text)
    end
    local quota = library.cpu_quota(files.write(folder .. "own", membership), folder .. "top")
    return quota < 2 ^ 62 and tonumber(quota) or math.huge
  end

  it("is the least on the way to the top, in version 2", function()
    assert.equal(2, cores("0::/\n", { ["cpu.max"] = "150000 100000" }))
    assert.equal(math.huge, cores("0::/a\n", { ["a/cpu.max"] = "max 100000" }))
    local nested = { ["a/cpu.max"] = "300000 100000", ["a/b/cpu.max"] = "max 100000" }
    nested["a/b/c/cpu.max"], nested["other/cpu.max"] = "250000 50000", "1000 100000"
    assert.equal(3, cores("0::/a/b/c\n", nested))
  end)

  it("is read from the cpu controller alone, in version 1", function()
    local groups = {}
    for group, time in pairs { [""] = -1, ["job/"] = 200000, ["job/task/"] = -1, ["set/"] = 1000 } do
      groups["cpu,cpuacct/" .. group .. "cpu.cfs_quota_us"] = tostring(time)
      groups["cpu,cpuacct/" .. group .. "cpu.cfs_period_us"] = "100000"
    end
    assert.equal(2, cores("5:cpuset:/set\n4:cpuacct,cpu:/job/task\n0::/\n", groups))
    assert.equal(math.huge, cores("4:cpu,cpuacct:/\n", groups))
  end)

  it("is found in a container that is told the host's path", function()
    local groups = { ["cpu/cpu.cfs_quota_us"] = "400000", ["cpu/cpu.cfs_period_us"] = "100000" }
    assert.equal(4, cores("3:cpu:/docker/1f\n", groups))
    groups["cpu/in/cpu.cfs_quota_us"], groups["cpu/in/cpu.cfs_period_us"] = "50000", "100000"
    assert.equal(1, cores("3:cpu:/docker/1f/in\n", groups))
  end)
end)
