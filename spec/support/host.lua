-- The start of a script that acts as a host program, with threads, forks and several Lua states.
return [[
  local ffi = require "ffi"
  ffi.cdef [=[
    int fork(void); int waitpid(int, int *, int); void _exit(int); int usleep(unsigned);
    unsigned alarm(unsigned);
    int pthread_create(unsigned long *, void *, void *, void *);
    int pthread_join(unsigned long, void **);
    void *luaL_newstate(void); void luaL_openlibs(void *); void lua_close(void *);
    int luaL_loadstring(void *, const char *); int lua_pcall(void *, int, int, int);
    double lua_tonumber(void *, int); const char *lua_tolstring(void *, int, size_t *);
  ]=]
  local C = ffi.C
  C.alarm(60)

  -- A new Lua state that has run this source, and the number that it returned.
  local function open_state(source)
    local L = C.luaL_newstate()
    C.luaL_openlibs(L)
    if C.luaL_loadstring(L, source) + C.lua_pcall(L, 0, 1, 0) ~= 0 then
      error(ffi.string(C.lua_tolstring(L, -1, nil)))
    end
    return L, C.lua_tonumber(L, -1)
  end

  local function collect()
    jit.flush() -- traces keep dead closures alive
    for _ = 1, 4 do
      collectgarbage()
    end
  end

  local function in_child(fn)
    local child, status = C.fork(), ffi.new "int[1]"
    if child == 0 then
      C.alarm(30)
      print(select(2, pcall(fn)))
      io.stdout:flush()
      C._exit(0)
    end
    C.waitpid(child, status, 0)
    assert(status[0] == 0)
  end
]]
