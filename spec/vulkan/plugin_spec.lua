-- The Vulkan plug-in, with shaders written by hand. Each script has a process of its own, in which
-- the validation layer must print nothing.
local HOST = require "spec.support.host"
local expect = require "spec.support.expect"
local files = require "spec.support.files"
local neap = require "neap"
local process = require "spec.support.process"

local PRELUDE = [[
  local neap, core = require "neap", require "neap.core"
  local expect, shaders = require "spec.support.expect", require "spec.support.shaders"
  local function on_gpu(x) return x:to "vulkan" end
  local function compile(...) return shaders.compile("vulkan", ...) end
  local function program(...) return shaders.program("vulkan", ...) end
  -- A launch of to = 2 from + k. Its arguments are too long to push if `padding` is given.
  local function twice(to, from, k, follows, padding)
    local fields = "int n; Floats to, from; float k;" .. (padding and "double pad[4000];" or "")
    local body = "if (i < a.n) a.to.at[i] = 2 * a.from.at[i] + " .. (padding and "float(a.pad[3999]);" or "a.k;")
    local launch = { compile(fields, body, padding), math.ceil(#to / 64), follows = follows,
      { "int32", #to }, { "written", to }, { "read", from }, { "float32", k } }
    for at = 1, padding and 4000 or 0 do
      launch[6 + at] = { "float64", at == 4000 and k or 0 }
    end
    return launch
  end
  local function all_are(wanted, x)
    x = x:to "cpu"
    assert(x:eq(wanted):all():item(), ("%s is not %s"):format(x:item(1), wanted))
  end
]]

local function run(script, environment)
  environment = environment or {}
  environment.VK_INSTANCE_LAYERS = not environment.MOCK and "VK_LAYER_KHRONOS_validation" or ""
  environment.NODEVICE_SELECT = "1" -- Mesa's layer complains where there is no display
  environment.ASAN_OPTIONS = "detect_leaks=0" -- drivers keep what they compile
  return process.run({ "-e", HOST .. PRELUDE .. script }, environment)
end

local function passes(script, environment)
  assert.same({ "done\n", 0 }, { run(script .. " print 'done'", environment) })
end

describe("the names of devices", function()
  it("count from 1, and are listed for one that is unknown", function()
    expect.error(function() neap.zeros(1, { device = "vulkan:0" }) end, "no vulkan:0", "add 1")
    for _, name in ipairs { "vulkan:", "vulkan2", "vulkan:1x", "vulkan:-1", "vulka", "" } do
      expect.error(function() neap.zeros(1, { device = name }) end, "unknown device", "vulkan:N")
    end
  end)
end)

describe("the Vulkan plug-in #vulkan", function()
  local absent = run 'io.write(select(2, core.gpus "vulkan") or "")'
  if absent ~= "" then return pending("needs Vulkan: " .. absent) end

  it(
    "describes a device, copies to it and back, and runs launches and graphs in order",
    function()
      passes [[
      local can = core.capabilities "vulkan"
      assert(can.dialect == "glsl" and can.has_streams and can.has_graphs and not can.has_host_memory)
      assert(core.describe "vulkan:1" == "vulkan" and can.shaders.most_threads >= 256)
      expect.error(function() core.describe "vulkan:9" end, "there is no vulkan:9")
      for _, count in ipairs { 0, 1, 2 ^ 19 + 3, 9e6 + 1 } do
        local x = neap.randint(0, 255, { count }, { dtype = "uint8" })
        assert(on_gpu(x):to("cpu"):equal(x))
      end
      local warps = on_gpu(neap.zeros(64))
      program { { compile("Floats x;", "a.x.at[i] = gl_SubgroupSize;"), 1, { "written", warps } } }()
      all_are(can.shaders.warp, warps)

      local x, y, z, w = on_gpu(neap.ones(100)), on_gpu(neap.ones(100)), on_gpu(neap.ones(100)), on_gpu(neap.ones(100))
      local nothing = twice(w, w, 9, { 3, 4 })
      nothing[2] = 0
      local step = program { twice(y, x, 1), twice(z, y, 2, { 1 }, true), twice(z, z, 3, { 2 }, true),
        twice(w, y, 4, { 1 }, true), nothing, twice(x, z, 5, { 5 }) }
      local value = 1
      for _ = 1, 4 do -- the first is launch by launch
        step()
        all_are(4 * value + 6, w)
        value = 16 * value + 27
        all_are(value, x)
      end
      local many = { twice(y, y, 0) }
      many[1][2] = 2 ^ 32
      expect.error(program(many), "blocks, and the device allows")
      expect.error(function() x:to_dlpack() end, "only tensors on cpu and cuda")
      local kernel = neap.cuda.kernel { name = "k", source = "__global__ void k(float *x) {}" }
      expect.error(function() kernel({ blocks = 1, threads = 1 }, x) end, "not on vulkan")
    ]]
    end
  )

  it(
    "reports a fault once, times events, and keeps streams in order",
    function()
      passes [[
      local body = [=[if (atomicCompSwap(a.raised.flag, 0, 1) == 0) {
        a.report.value = a.id; a.report.limit = 3; a.report.op = a.op; a.report.fault = 1; }]=]
      local raise = compile("int id; Raised raised; Report report; uint64_t op;", body)
      local x = on_gpu(neap.zeros(64))
      for id = 4, 5 do
        program { { raise, 1, { "int32", id }, { "error_flag" } }, { raise, 1, { "int32", 9 }, { "error_flag" } } }()
        expect.error(function() x:to "cpu" end, ("an earlier gather on the GPU failed: index %d is outside 1..3"):format(id))
        neap.synchronize()
      end

      local side, step, value = neap.cuda.Stream "vulkan", program({ twice(x, x, 1) }, true), 0
      local start = neap.cuda.record "vulkan"
      for i = 1, 20 do
        if i % 3 == 0 then side:run(step) else step() end
        value = 2 * value + 1
        if i % 4 == 0 then side:run(all_are, value, x) end
      end
      local finish = side:record()
      local seconds = finish:since(start)
      assert(seconds > 0 and seconds < 60 and finish:done())
      local launches = core.profile(step)
      assert(#launches == 1 and launches[1].seconds > 0)
      x:free()
      step = nil
      neap.empty_cache "vulkan"
      assert(neap.memory("vulkan").cached == 0)
    ]]
    end
  )

  it("gives the compiler's log, and compiles again what is damaged in the cache", function()
    files.with_folder(function(folder)
      local script = [[
        expect.error(function() compile("int n;", "nonsense();") end, "does not compile", "nonsense")
        expect.error(function() compile("int n;", '\n#include "vulkan/none.glsl"\n') end, "not found", "none.glsl")
        local x, sources, launches = on_gpu(neap.zeros(64)), {}, {}
        for k = 1, 3 do
          sources[k] = shaders.source("Floats x;", ("a.x.at[i] = 10 * a.x.at[i] + %d;"):format(k))
        end
        for k, number in ipairs(core.compile_shaders("vulkan", sources)) do
          assert(number == core.compile("vulkan", sources[k], { "main" })[1])
          launches[k] = { number, 1, { "written", x } }
        end
        program(launches)()
        all_are(123, x)
        expect.error(function() core.compile_shaders("vulkan", { sources[1], "#version 460\n?" }) end, "does not compile")
      ]]
      passes(script, { NEAP_CACHE = folder })
      local kept = {}
      for i, name in ipairs(files.list(folder .. "kernels")) do
        local path = folder .. "kernels/" .. name
        kept[path] = files.read(path)
        files.write(path, i == 1 and "" or kept[path]:sub(1, -9) .. (i == 2 and "" or "12345678"))
      end
      assert.is_true(#files.list(folder .. "kernels") >= 3)
      passes(script, { NEAP_CACHE = folder })
      for path, bytes in pairs(kept) do
        assert.is_true(bytes == files.read(path))
      end
      files.remove_folder(folder .. "kernels/")
    end)
  end)

  it(
    "serves several threads, refuses a child of fork, and exits with work queued",
    function()
      passes(("local source = %q\n"):format(PRELUDE .. [[
      local ffi = require "ffi"
      local function count(out)
        local add = compile("Floats x;", "a.x.at[i] += 1;")
        local x = on_gpu(neap.zeros(64))
        for i = 1, 10 do
          local step = program({ { add, 1, { "written", x } }, { add, 1, { "written", x }, follows = { 1 } } }, i % 2 == 0)
          for _ = 1, 5 do step() end
          x = on_gpu(x:to "cpu")
          collectgarbage()
        end
        out[0] = x:to("cpu"):min():item()
      end
      return tonumber(ffi.cast("uintptr_t", ffi.cast("void *(*)(double *)", count)))
    ]]) .. [[
      local states, threads, counts = {}, ffi.new "unsigned long[3]", ffi.new "double[3]"
      for i = 0, 2 do
        local L, count = open_state(source)
        states[i] = L
        assert(C.pthread_create(threads + i, nil, ffi.cast("void *", count), counts + i) == 0)
      end
      for i = 0, 2 do
        C.pthread_join(threads[i], nil)
        C.lua_close(states[i])
        assert(counts[i] == 100)
      end
      local x = on_gpu(neap.zeros(64))
      local step = program { twice(x, x, 1) }
      step() step()
      in_child(function()
        for _, fn in ipairs { step, neap.synchronize, function() x:to "cpu" end, function() on_gpu(neap.ones(1)) end } do
          expect.error(fn, "forked after Vulkan had started")
        end
        step = nil
        x:free()
        collect()
        C._exit(0)
      end)
      program { { compile("Floats x;", "a.x.at[i] = sin(a.x.at[i]);"), 1, { "written", x } } }()
      print "done"
      os.exit(0)
    ]], { MESA_SHADER_CACHE_DISABLE = "true" })
    end
  )

  it(
    "names the package for a machine with no driver",
    function()
      passes(
        [[expect.error(function() on_gpu(neap.ones(1)) end, "cannot use vulkan", "mesa-vulkan-drivers")]],
        { VK_DRIVER_FILES = "/none.json", VK_ICD_FILENAMES = "/none.json" }
      )
    end
  )

  describe("under a mock", function()
    local library = os.tmpname()
    lazy_setup(function()
      local line =
        'unset LD_PRELOAD; cc -D_GNU_SOURCE -shared -fPIC spec/vulkan/mock.c -o "$1" -Wl,--no-as-needed '
      assert.same(
        { "", 0 },
        { process.shell(line .. "$(pkg-config --cflags --libs vulkan)", library) }
      )
    end)
    lazy_teardown(function() os.remove(library) end)

    local function mocked(ways, script)
      local preload = (os.getenv "LD_PRELOAD" or "") .. " " .. library
      passes(script, { MOCK = ways, LD_PRELOAD = preload, CUDA_VISIBLE_DEVICES = "" })
    end

    it("gives errors from the moment that a device fails, and the CPU goes on", function()
      for way, message in pairs {
        lost_submit = "is lost",
        lost_wait = "is lost",
        full = "out of device memory",
      } do
        mocked("", ("local way, message = %q, %q\n"):format(way, message) .. [[
          ffi.cdef "int setenv(const char *, const char *, int);"
          local x = on_gpu(neap.ones(64))
          local step, event = program { twice(x, x, 1) }, neap.cuda.record "vulkan"
          step() step()
          all_are(7, x)
          C.setenv("MOCK", way, 1)
          expect.error(function() step() x:to "cpu" end, message)
          C.setenv("MOCK", "", 1)
          for _, fn in ipairs {
            step,
            neap.synchronize,
            function() x:to "cpu" end,
            function() event:done() end,
            function() on_gpu(neap.ones(1)) end,
            function() on_gpu(neap.ones(2 ^ 21)) end,
            function() compile("int n;", "") end,
          } do
            expect.error(fn, message)
          end
          step, event, x = nil, nil, nil
          neap.empty_cache "vulkan"
          assert(neap.ones(3):sum():item() == 3)
        ]])
      end
    end)

    it(
      "says which of the device's limits an allocation is past, and goes on",
      function()
        mocked(
          "small",
          [[
        assert(core.capabilities("vulkan").largest_allocation == 2 ^ 23)
        local function take(bytes) return core.ops.empty("uint8", "vulkan", bytes) end
        expect.error(function() take(2 ^ 23 + 1) end, "on vulkan: 9 MiB are wanted in one piece; its limit is 8")
        local held = { take(2 ^ 23), take(2 ^ 23), take(2 ^ 23), take(2 ^ 23) }
        expect.error(function() take(1) end, "allows only 6 allocations")
        held[1]:free()
        all_are(1, on_gpu(neap.ones(3)))
      ]]
        )
      end
    )

    it("is the best device only if it is real and usable, and says what it lacks", function()
      local best = 'assert(neap.best_device() == "%s") '
      local refused = 'expect.error(function() on_gpu(neap.ones(1)) end, "lacks %s")'
      local is_unloaded = 'assert(not io.open("/proc/self/maps"):read("*a"):find "vulkan%.so\\n")'
      mocked("discrete", best:format "cpu" .. is_unloaded)
      mocked("nodes software old", best:format "cpu" .. refused:format "Vulkan 1.3")
      mocked("nodes software", best:format "cpu")
      mocked("nodes discrete narrow", best:format "cpu" .. refused:format "shaderInt64")
      mocked("nodes discrete", best:format "vulkan" .. [[
        local machine = require "neap.train.machine"
        assert(machine.device() == "vulkan" and machine.device "cpu" == "cpu")
      ]])
    end)
  end)
end)
