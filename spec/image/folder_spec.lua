local expect = require "spec.support.expect"
local files = require "spec.support.files"
local lfs = require "lfs"
local neap = require "neap"
local pictures = require "spec.support.pictures"

local image, same = neap.image, pictures.assert_same

local function rest_of(batches)
  local xs, ys = {}, {}
  for x, y in batches do
    xs[#xs + 1], ys[#ys + 1] = x, y
  end
  return neap.cat(xs, 1), neap.cat(ys, 1)
end

describe("a folder of pictures", function()
  local folder, set
  before_each(function()
    neap.seed(1)
    folder = files.make_folder()
    for _, name in ipairs { "dog", "cat", "cat/young", ".ipynb_checkpoints", "__MACOSX" } do
      lfs.mkdir(folder .. name)
      for stray in (".DS_Store Thumbs.db ._1.png notes.txt"):gmatch "%S+" do
        files.write(folder .. name .. "/" .. stray, "stray")
      end
    end
    for i, name in ipairs { "cat/1.png", "cat/2.JPG", "cat/young/0.jpeg", "dog/1.PNG", "dog/2.png" } do
      image.save(folder .. name, pictures.noise(({ 4, 3, 1, 2, 3 })[i], 5 + 9 * i, 41 - 4 * i))
    end
    lfs.link(folder, folder .. "dog/loop", true)
    set = image.folder(folder)
  end)
  after_each(function() files.remove_folder(folder) end)

  it("lists its classes and pictures in order, without strays", function()
    assert.same({ "cat", "dog" }, set.classes)
    assert.same({ 1, 1, 1, 2, 2 }, set.labels)
    assert.equal(folder .. "cat/young/0.jpeg", set.paths[3])
  end)

  it("gives what load, resize and center_crop give", function()
    local x, y = rest_of(set:batches(2, { 8, 11 }, { resize = 12, shuffle = false }))
    local manner = { shuffle = false, crop = "none", mode = "gray", interpolation = "bicubic" }
    local stretched = rest_of(set:batches(5, 40, manner))
    assert.same(set.labels, y:totable())
    for i, path in ipairs(set.paths) do
      same(image.center_crop(image.resize(image.load(path, { mode = "rgb" }), 12), { 8, 11 }), x[i])
      local gray = image.load(path, { mode = "gray" })
      same(image.resize(gray, { 40, 40 }, { interpolation = "bicubic" }), stretched[i])
    end
    assert.equal(4, #rest_of(set:batches(2, 4, { drop_last = true })))
  end)

  it("gives each picture once a pass, with its label, in a new order, mirrored or not", function()
    local plain, orders, mirrored = rest_of(set:batches(5, 6, { shuffle = false })), {}, 0
    for _ = 1, 10 do
      local x, y = rest_of(set:batches(2, 6, { flip = true }))
      local function matches(z) return z:unsqueeze(2):eq(plain):all { 3, 4, 5 } end
      local rows = matches(x):logical_or(matches(x:flip(4))):nonzero():select(2, 2)
      assert.same({ 1, 2, 3, 4, 5 }, rows:sort(1):totable())
      assert.same(neap.tensor(set.labels)[rows]:totable(), y:totable())
      orders[table.concat(rows:totable())], mirrored =
        true, mirrored + matches(x:flip(4)):sum():item()
    end
    assert.is_true(#require("neap.base.check").sorted_keys(orders) > 6)
    assert.near(25, mirrored, 12)
  end)

  it("gives the same bits for any number of threads, and any size of batch", function()
    local function pass(threads)
      neap.seed(3)
      return rest_of(
        set:batches(threads + 1, 9, { crop = "random", flip = true, threads = threads })
      )
    end
    for threads = 1, 4 do
      same(pass(0), pass(threads))
    end
  end)

  it("resumes from a checkpoint", function()
    local function start() return set:batches(2, 9, { crop = "random", flip = true }) end
    local batches, other = start(), start()
    batches()
    neap.checkpoint.save(folder .. "run", { batches = batches })
    other()
    other()
    neap.checkpoint.resume(folder .. "run", { batches = other })
    same(rest_of(batches), (rest_of(other)))
    local state = { rows = 6, seed = 1, done = 0 }
    expect.error(function() other:load_state_dict(state) end, "of 6 pictures, not 5")
  end)

  it("outlives a scope, and frees the batch that a loop leaves behind", function()
    local wanted = rest_of(set:batches(5, 64, { shuffle = false }))
    local function live()
      collectgarbage()
      collectgarbage()
      return neap.memory("cpu").live
    end
    local before = live()
    do
      local batches = set:batches(1, 64, { shuffle = false })
      for i = 1, 3 do
        neap.scope(function() same(wanted[i], batches()[1]) end)
      end
    end
    assert.is_true(live() <= before)
  end)

  it("names the first bad picture when its batch is due, and goes on once it is mended", function()
    local good = files.read(set.paths[3])
    files.write(set.paths[3], good:sub(1, -20))
    files.write(set.paths[4], "")
    local batches = set:batches(2, 4, { shuffle = false, threads = 2 })
    batches()
    expect.error(function() batches() end, "folder_spec.lua", set.paths[3] .. ": it is cut short")
    files.write(set.paths[3], good)
    files.write(set.paths[4], good)
    assert.equal(3, #rest_of(batches))
  end)

  it("refuses what would leave out pictures or options unseen", function()
    expect.error(function() set:batches(2, 8, { resize = 7 }) end, "at least 8")
    expect.error(function() set:batches(2, 8, { scale = { 0.5, 1 } }) end, "for crop 'random'")
    expect.error(function() image.folder(folder .. "none") end, "none: No such file")
    expect.error(function() image.folder(folder .. "cat/young") end, "a subfolder for each class")
    set.paths = { unpack(set.paths, 4) }
    expect.error(function() set:batches(2, 8) end, "2 paths and 5 labels")
    lfs.mkdir(folder .. "eel")
    expect.error(function() image.folder(folder) end, "eel has no JPEG or PNG files")
    files.write(folder .. "eel/1.webp", "")
    expect.error(function() image.folder(folder) end, "eel/1.webp: only JPEG and PNG")
  end)
end)
