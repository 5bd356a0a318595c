-- Lets `require "neap"` work from the root of the checkout, after `make`. It is not installed.
local root = debug.getinfo(1, "S").source:match "^@(.*)neap%.lua$"
package.path = ("%slua/?.lua;%slua/?/init.lua;%s"):format(root, root, package.path)
local build = os.getenv "NEAP_BUILD" or "build"
package.cpath = ("%s%s/?.so;%s"):format(build:find "^/" and "" or root, build, package.cpath)
return dofile(root .. "lua/neap/init.lua")
