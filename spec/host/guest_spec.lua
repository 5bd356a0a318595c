-- What a program that embeds neap relies on. Each script runs in a process of its own.
local PRELUDE = require "spec.support.host"
local gpu = require "spec.support.gpu"
local process = require "spec.support.process"

local IS_SANITIZED = (os.getenv "LD_PRELOAD" or ""):find "asan"

local function prints(wanted, script)
  local output, status = process.run({ "-e", PRELUDE .. script }, { NEAP_THREADS = "3" })
  assert.matches(wanted, output)
  assert.equal(0, status)
end

describe("as a guest, neap", function()
  it(
    "starts no threads, signal handlers or CUDA, and sets no globals",
    function()
      prints(
        "^true\n$",
        [[
      local function footprint()
        local status, names = io.open("/proc/self/status"):read "*a", {}
        for name in pairs(_G) do names[#names + 1] = name end
        table.sort(names)
        local cuda = io.open("/proc/self/maps"):read("*a"):match "cuda%.so" or ""
        return status:match "Threads:%s*%d+" .. status:match "SigCgt:%s*%x+" .. table.concat(names) .. cuda
      end
      local before = footprint()
      require("neap").ones(3):exp():sum():item()
      print(footprint() == before)
    ]]
      )
    end
  )

  it(
    "lets its idle threads sleep",
    function()
      prints(
        "^true\n$",
        [[
      require("neap").ones(2 ^ 22):exp()
      C.usleep(50000)
      local before = os.clock()
      C.usleep(300000)
      print(os.clock() - before < 0.03)
    ]]
      )
    end
  )

  it(
    "works on both sides of a fork",
    function()
      prints(
        "^16777216\n16777216\n$",
        [[
      local x = require("neap").ones(256, 256)
      local function work() return x:matmul(x):tile({ 4, 4 }):sum():item() / 16 end
      work()
      in_child(work)
      print(work())
    ]]
      )
    end
  )

  it(
    "gives each of several states on several threads the same result, and frees them",
    function()
      prints(
        "^true\ttrue\ttrue\t0\n$",
        [=[
      local source = [[
        local ffi, neap = require "ffi", require "neap"
        local function train(out)
          neap.seed(1)
          local model = neap.nn.Sequential { neap.nn.Linear(64, 256), neap.nn.GELU(), neap.nn.Linear(256, 5) }
          local opt = neap.optim.AdamW(model:parameters())
          local function step(x)
            local loss = model(x):square():mean()
            opt:zero_grad()
            loss:backward()
            opt:step()
            return loss
          end
          local compiled = neap.compile(step)
          for i = 1, 20 do
            assert(not pcall(neap.add, neap.ones(2), neap.ones(3)))
            out[0] = (i % 2 == 0 and step or compiled)(neap.randn(256, 64)):item()
          end
        end
        return tonumber(ffi.cast("uintptr_t", ffi.cast("void *(*)(double *)", train)))
      ]]
      local states, threads, losses = {}, ffi.new "unsigned long[4]", ffi.new "double[4]"
      for i = 0, 3 do
        local L, train = open_state(source)
        states[i] = L
        assert(C.pthread_create(threads + i, nil, ffi.cast("void *", train), losses + i) == 0)
        if i == 0 then C.pthread_join(threads[0], nil) end
      end
      for i = 0, 3 do
        if i > 0 then C.pthread_join(threads[i], nil) end
        C.lua_close(states[i])
      end
      print(losses[1] == losses[0], losses[2] == losses[0], losses[3] > 0, require("neap").memory().live)
    ]=]
      )
    end
  )

  it("gives a state's memory back to the system when it closes", function()
    if IS_SANITIZED then return pending "the sanitizer holds on to freed memory" end
    prints(
      "^true\ttrue\n$",
      [=[
      local function resident_mib()
        return io.open("/proc/self/status"):read("*a"):match "VmRSS:%s*(%d+)" / 1024
      end
      local before = resident_mib()
      local L = open_state [[
        local neap = require "neap"
        local x = neap.ones(2 ^ 22, { requires_grad = true })
        kept = { x:exp():sin(), neap.compile(function() return x:detach():sort(1):sum() end) }
        kept[2]()
        for i = 3, 20000 do kept[i] = neap.ones(1000) end
        neap.ones(2 ^ 24):free()
      ]]
      local open = resident_mib()
      C.lua_close(L)
      print(open > before + 150, resident_mib() < before + 20)
    ]=]
    )
  end)

  it("trains on a thread with a stack of 128 KiB", function()
    if IS_SANITIZED then return pending "the sanitizer makes frames larger" end
    prints(
      "^1\n$",
      [=[
      ffi.cdef "int pthread_attr_init(void *), pthread_attr_setstacksize(void *, size_t);"
      local _, train = open_state [[
        local ffi, neap = require "ffi", require "neap"
        local function train(done)
          for _, dtype in ipairs { "float32", "float64", "bfloat16" } do
            local model = neap.models.Llama { vocab = 300, layers = 1, width = 128, heads = 2 }:to(dtype)
            local opt, ids = neap.optim.AdamW(model:parameters()), neap.randint(1, 300, { 2, 64 })
            local function step()
              neap.cross_entropy(neap.recompute(model, ids), ids):backward()
              opt:step()
              opt:zero_grad()
            end
            step()
            neap.compile(step)()
          end
          done[0] = 1
        end
        return tonumber(ffi.cast("uintptr_t", ffi.cast("void *(*)(double *)", train)))
      ]]
      local settings, thread, done = ffi.new "long[16]", ffi.new "unsigned long[1]", ffi.new "double[1]"
      assert(C.pthread_attr_init(settings) + C.pthread_attr_setstacksize(settings, 2 ^ 17) == 0)
      assert(C.pthread_create(thread, settings, ffi.cast("void *", train), done) == 0)
      C.pthread_join(thread[0], nil)
      print(done[0])
    ]=]
    )
  end)

  it(
    "keeps a loan past the close of its state",
    function()
      prints(
        "^3\t3000\t0\n$",
        [[
      local neap, sums = require "neap", {}
      for i, count in ipairs { 3, 3000 } do
        local L, pack = open_state(([=[
          local ffi, neap = require "ffi", require "neap"
          shared = neap.from_pointer(ffi.new "float[1]", 1, { share = true })
          return tonumber(ffi.cast("uintptr_t", neap.ones(%d):to_dlpack()))
        ]=]):format(count))
        C.lua_close(L)
        local x = neap.from_dlpack(ffi.cast("void *", pack))
        sums[i] = x:sum():item()
        x:free()
      end
      print(sums[1], sums[2], neap.memory().live)
    ]]
      )
    end
  )

  it(
    "keeps a shared array just as long as a view of its tensor",
    function()
      prints(
        "^false\t4\ntrue\n$",
        [[
      local neap, is_dead, view = require "neap", false, nil
      coroutine.wrap(function()
        local array = ffi.gc(ffi.new("float[4]", 1, 2, 3, 4), function() is_dead = true end)
        view = neap.from_pointer(array, 4, { share = true })[4]
      end)()
      collect()
      print(is_dead, view:item())
      view:free()
      collect()
      print(is_dead)
    ]]
      )
    end
  )

  it(
    "frees a model that was dropped with its compiled step",
    function()
      prints(
        "^0\n$",
        [[
      local neap = require "neap"
      coroutine.wrap(function()
        local model = neap.nn.Linear(100, 100)
        local opt = neap.optim.AdamW(model:parameters())
        neap.compile(function()
          model(neap.ones(100)):sum():backward()
          opt:step()
        end)()
      end)()
      collect()
      print(neap.memory().live)
    ]]
      )
    end
  )

  it("keeps one state's launches out of another's graphs #cuda", function()
    if not gpu.device then return pending(gpu.absent) end
    prints(
      "^3000\t3000\t3000\t3000\n$",
      ([=[
      local source = [[
        local ffi, neap = require "ffi", require "neap"
        -- Either way it adds 1 three thousand times: eagerly, or in sixty new graphs.
        local function count(out)
          local x, is_compiled = neap.zeros(1000, { device = %q }), out[0] == 1
          local function add()
            for _ = 1, 10 do
              x:add_(1)
              x:copy_((x:sort(1)))
            end
          end
          local ok, problem = pcall(function()
            for _ = 1, 60 do
              local step = is_compiled and neap.compile(add) or add
              for _ = 1, 5 do
                step()
                if not is_compiled then neap.synchronize() end
              end
            end
            out[0] = x:min():item()
          end)
          if not ok then print(problem) end
        end
        return tonumber(ffi.cast("uintptr_t", ffi.cast("void *(*)(double *)", count)))
      ]]
      local threads, counts = ffi.new "unsigned long[4]", ffi.new("double[4]", 1, 0, 1, 0)
      for i = 0, 3 do
        local _, count = open_state(source)
        assert(C.pthread_create(threads + i, nil, ffi.cast("void *", count), counts + i) == 0)
      end
      for i = 0, 3 do
        C.pthread_join(threads[i], nil)
      end
      print(counts[0], counts[1], counts[2], counts[3])
    ]=]):format(gpu.device)
    )
  end)

  it("tells a child of fork why it has no GPU #cuda", function()
    if not gpu.device or gpu.device == "cpu" then return pending(gpu.absent) end
    prints(
      "forked after CUDA had started",
      ([[
      local neap = require "neap"
      neap.ones(1):to(%q)
      in_child(function() return neap.ones(1):to "cuda" end)
    ]]):format(gpu.device)
    )
  end)
end)
