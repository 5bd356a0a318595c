-- Shapes whose rows reach each path of a kernel that works a row at a time: part of a warp, a warp,
-- a block, and rows too long for registers, each with and without whole vectors.
local shapes = {}

for width = 1, 7 do
  table.insert(shapes, { 67, width })
end
for _, shape in ipairs {
  { 1031, 16 },
  { 3, 11, 100 },
  { 67, 768 },
  { 13, 1000 },
  { 5, 4096 },
  { 3, 5000 },
  { 3, 50257 },
} do
  table.insert(shapes, shape)
end

return shapes
