std = "luajit"
max_line_length = false -- StyLua sets the width
include_files = { "**/*.lua", "rockspec/*.rockspec", ".busted", ".luacheckrc" }
exclude_files = { "build/", ".kit/" }
files["spec/"] = { std = "+busted" }
