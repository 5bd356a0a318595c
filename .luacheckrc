std = "luajit"
max_line_length = false -- StyLua sets the width
include_files = { "**/*.lua", "bin/neap", "rockspec/*.rockspec", ".busted", ".luacheckrc" }
exclude_files = { "build/" }
files["rockspec/"] = { globals = { "deploy" } }
files["spec/"] = { std = "+busted" }
