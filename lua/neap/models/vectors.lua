-- model:embed, for every family that reads text: one vector for each text, by the model's pooling.
local check = require "neap.base.check"
local mapping = require "neap.models.mapping"
local pooling = require "neap.models.pooling"
local pooling_files = require "neap.models.pooling_files"

local vectors = {}

---@param model Module
---@return Module pooling its own, or else the mean
function vectors.pooling_of(model)
  local doubt = not model.pooling and pooling_files.doubt(model)
  if doubt then check.fail("embed", "%s; or set model.pooling", doubt) end
  return model.pooling or pooling.Pooling()
end

---@param model Module
---@param encode function? gives the states, where a call of the model gives logits
---@param ids Tensor
---@param given any a mask, or the options of a call and `pooled`
---@param ... nil
---@return Tensor [B, C]
function vectors.embed(model, encode, ids, given, ...)
  mapping.check_config(model)
  local own, mask, pooled = vectors.pooling_of(model), given, nil
  if type(given) == "table" then
    given = mapping.copy(given)
    mask, pooled, given.pooled = given.mask, given.pooled, nil
  end
  local states = encode and encode(model, ids, given, ...) or model(ids, given, ...)
  return own(states, mask and mask:expand(ids.shape), pooled)
end

return vectors
