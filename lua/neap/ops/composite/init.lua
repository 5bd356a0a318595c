-- The names of the ops in this folder. Each is a formula of other ops, in a file that loads on first use.
local later = require "neap.base.later"

---@class neap.composite: neap.bits, neap.activations, neap.moments, neap.quantiles, neap.histograms, neap.sets, neap.running, neap.differences, neap.distances, neap.dimensions, neap.grids, neap.indexing, neap.scatter_reduce, neap.products, neap.images, neap.grid_sample, neap.element_losses, neap.class_losses, neap.ctc
local M = {}

for file, names in pairs {
  activations = [[celu celu_ softsign softsign_ softshrink softshrink_ hardshrink hardshrink_
    tanhshrink tanhshrink_ threshold threshold_ glu softmin prelu dropout1d dropout2d dropout3d
    alpha_dropout feature_alpha_dropout rrelu]],
  bits = [[bitwise_not bitwise_not_ signbit frexp nextafter fmax fmin heaviside isposinf isneginf
    deg2rad rad2deg logaddexp2 equal]],
  class_losses = [[nll_loss multi_margin_loss multilabel_margin_loss multilabel_soft_margin_loss
    cosine_embedding_loss triplet_margin_loss]],
  ctc = "ctc_loss",
  differences = "diff gradient trapezoid cumulative_trapezoid",
  dimensions = [[movedim unfold rot90 tensor_split atleast_1d atleast_2d atleast_3d hstack vstack
    dstack column_stack broadcast_shapes broadcast_tensors sum_to_size]],
  distances = "cdist pdist pairwise_distance cosine_similarity normalize renorm",
  element_losses = [[mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy
    binary_cross_entropy_with_logits kl_div poisson_nll_loss gaussian_nll_loss soft_margin_loss
    hinge_embedding_loss margin_ranking_loss]],
  grid_sample = "grid_sample affine_grid",
  grids = "meshgrid cartesian_prod combinations logspace tril_indices triu_indices",
  histograms = "histogram histogramdd",
  images = [[pixel_shuffle pixel_unshuffle channel_shuffle im2col col2im max_unpool1d max_unpool2d
    max_unpool3d local_response_norm]],
  indexing = [[take take_along_dim put put_ index_put index_put_ index_fill index_fill_
    masked_scatter masked_scatter_ select_scatter slice_scatter unravel_index nonzero_static]],
  moments = "nansum nanmean count_nonzero aminmax var_mean std_mean cov corrcoef",
  products = "tensordot inner bilinear addmm addmv addr baddbmm addbmm",
  quantiles = "median nanmedian kthvalue mode quantile nanquantile",
  running = "cummax cummin logcumsumexp",
  scatter_reduce = "scatter_reduce scatter_reduce_ index_reduce index_reduce_ embedding_bag",
  sets = "unique unique_consecutive isin",
} do
  later(M, "neap.ops.composite." .. file, names)
end

return M
