"""What CUDA autocast does to each op. An op that is not listed runs in its inputs' dtype."""

import enum


class Rule(enum.Enum):
    HALF = "cast the inputs to the autocast dtype"
    FP32 = "cast the inputs to fp32"
    FP32_RESULT = "compute in fp32, unless the call names a dtype"
    WIDEST = "cast the inputs to the widest dtype among them"
    FP32_AND_BACK = "compute in fp32, and return the first input's dtype"
    BANNED = "raise"


_ATEN = {
    Rule.HALF: """
        _convolution _convolution.deprecated convolution conv1d conv2d conv3d conv_tbc
        conv_transpose1d conv_transpose2d.input conv_transpose3d.input
        linear matmul mm mv bmm addmm addmv addr addbmm baddbmm einsum
        chain_matmul linalg_multi_dot linalg_vecdot prelu
        lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell _thnn_fused_lstm_cell _thnn_fused_gru_cell
        scaled_dot_product_attention _scaled_dot_product_flash_attention
    """,
    Rule.FP32: """
        acos asin cosh sinh tan erfinv exp expm1 log log2 log10 log1p logsumexp softplus
        reciprocal rsqrt pow.Scalar pow.Tensor_Scalar pow.Tensor_Tensor
        layer_norm native_layer_norm rms_norm group_norm renorm
        norm.Scalar norm.ScalarOpt_dim frobenius_norm.dim nuclear_norm nuclear_norm.dim
        cosine_similarity dist pdist cdist linalg_matrix_sqrth
        l1_loss smooth_l1_loss huber_loss mse_loss kl_div nll_loss nll_loss2d poisson_nll_loss
        binary_cross_entropy_with_logits cosine_embedding_loss hinge_embedding_loss
        margin_ranking_loss multi_margin_loss multilabel_margin_loss soft_margin_loss
        triplet_margin_loss
        upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d
        _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d
        _upsample_bilinear2d_aa upsample_bicubic2d _upsample_bicubic2d_aa upsample_trilinear3d
    """,
    Rule.FP32_RESULT: """
        sum sum.dim_IntList prod prod.dim_int cumsum cumprod softmax.int log_softmax.int
        linalg_vector_norm linalg_matrix_norm linalg_matrix_norm.str_ord
    """,
    Rule.WIDEST: """
        addcdiv addcmul atan2 bilinear cross dot vdot tensordot grid_sampler index_put scatter_add
    """,
    Rule.BANNED: "binary_cross_entropy",
}
_TORCHVISION = {
    Rule.FP32: "nms",
    Rule.FP32_AND_BACK: "roi_align roi_pool ps_roi_align ps_roi_pool deform_conv2d",
}

CUDA_RULES: dict[str, Rule] = {
    f"{namespace}::{name}": rule
    for namespace, table in (("aten", _ATEN), ("torchvision", _TORCHVISION))
    for rule, names in table.items()
    for name in names.split()
}

# The overloads for named tensors, which only older versions of torch have.
NAMED_TENSOR_RULES: dict[str, Rule] = {
    "aten::norm.names_ScalarOpt_dim": Rule.FP32,
    "aten::cumprod.dimname": Rule.FP32_RESULT,
    "aten::cumsum.dimname": Rule.FP32_RESULT,
    "aten::log_softmax.Dimname": Rule.FP32_RESULT,
    "aten::prod.dim_Dimname": Rule.FP32_RESULT,
    "aten::softmax.Dimname": Rule.FP32_RESULT,
    "aten::sum.dim_DimnameList": Rule.FP32_RESULT,
}

# Ruled by both devices, but differently. Where they agree, torch's own CPU rule stays in place.
RULED_OTHERWISE_ON_CPU = frozenset({"aten::grid_sampler", "aten::binary_cross_entropy"})

# Ruled by CUDA, but never called with CPU tensors.
CUDNN_OPS = frozenset(
    {"aten::cudnn_convolution", "aten::cudnn_convolution_transpose", "aten::_cudnn_rnn"}
)
