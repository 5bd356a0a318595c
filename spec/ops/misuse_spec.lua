-- What rearranging, einsum, convolution, pooling and the elementwise losses refuse.
local neap = require "neap"

local ones = neap.ones

local matrix, image, filters = ones(2, 3), ones(1, 4, 5, 5), ones(6, 4, 3, 3)

-- As { op, part of the message, arguments... }.
local MISUSES = {
  { "flip", "dimension 2 is listed twice", matrix, { 2, -1 } },
  { "flip", "there is no dimension 0", matrix, 0 },
  { "roll", "got 2 shifts for 1 dimensions", matrix, { 1, 1 }, 1 },
  { "roll", "dimension 3 is outside 1..2", matrix, 1, 3 },
  { "tile", "0 or more, not -1", matrix, { -1, 2 } },
  { "repeat_interleave", "0 or more, not 1.5", matrix, 1.5, 1 },
  { "pad", "cannot cut 4 slices from a dimension of 3", matrix, 2, -2, -2 },
  { "pad", "does not fit in uint8", matrix:to "uint8", 1, 1, 1, { value = 300 } },
  { "pad", "not a tensor", matrix, 1, 1, 1, { value = matrix } },
  { "tril", "at least 2 dimensions", ones(3) },
  { "einsum", "names 2 operands, but got 1", "ij,jk", matrix },
  { "einsum", "'ijk' does not fit operand 1", "ijk", matrix },
  { "einsum", "'j' is 3 in one operand and 2 in another", "ij,jk", matrix, matrix },
  { "einsum", "'i' is both 2 and 3", "ii", matrix },
  { "einsum", "the result has 'k'", "ij->k", matrix },
  { "einsum", "the result has 'i' twice", "ij->ii", matrix },
  { "einsum", "must be letters", "i1", matrix },
  { "einsum", "must be letters", "...i...", matrix },
  { "einsum", "operand 1 must be a tensor", "i", 3 },
  { "conv2d", "x has shape [2, 3]", matrix, filters },
  { "conv1d", "weight has shape [6, 4, 3, 3]", image[1], filters },
  { "conv2d", "x has 4 channels", image, filters, { groups = 2 } },
  { "conv2d", "6 output channels do not divide among 4", image, ones(6, 1, 3, 3), { groups = 4 } },
  { "conv2d", "bias has shape [1]", image, filters, ones(1) },
  { "conv2d", "bias is float64", image, filters, ones(6):to "float64" },
  { "conv2d", "one dtype", image, filters:to "float64" },
  { "conv2d", "spans 7 does not fit a side of 5", image, filters, { dilation = 3 } },
  { "conv2d", "stride is 0", image, filters, { stride = 0 } },
  { "conv2d", "padding is -1", image, filters, { padding = -1 } },
  { "conv2d", "stride has 3 numbers", image, filters, { stride = { 1, 1, 1 } } },
  { "conv2d", "needs a stride of 1", image, filters, { padding = "same", stride = 2 } },
  { "conv2d", "not 'full'", image, filters, { padding = "full" } },
  { "conv3d", "weight has shape [6, 4, 3, 3]", image, filters },
  { "conv_transpose2d", "x has 4 channels", image, filters },
  { "conv_transpose2d", "output_padding is 1", image, ones(4, 2, 3, 3), { output_padding = 1 } },
  { "conv_transpose2d", "give the result a side of", image, ones(4, 2, 3, 3), { padding = 9 } },
  { "conv_transpose2d", "stride is 0", image, ones(4, 2, 3, 3), { stride = 0 } },
  { "max_pool2d", "over half the window's size", image, 2, { padding = 2 } },
  { "max_pool2d", "size is 0", image, 0 },
  { "avg_pool2d", "x is int64", image:to "int64", 2 },
  { "mse_loss", "x has shape [2, 1] and target has [2]", ones(2, 1), ones(2) },
  { "l1_loss", "reduction is 'max'", matrix, matrix, { reduction = "max" } },
  { "binary_cross_entropy_with_logits", "x is int64", matrix:to "int64", matrix },
}

describe("misuse", function()
  for _, misuse in ipairs(MISUSES) do
    local name, words = misuse[1], misuse[2]
    it(("of %s says: %s"):format(name, words), function()
      local ok, message = pcall(neap[name], unpack(misuse, 3))
      assert.is_false(ok)
      assert.matches("misuse_spec.lua:%d+: " .. name .. ": ", message)
      assert.matches(words, message, 1, true)
    end)
  end
end)
