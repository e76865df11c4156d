"""A call for each op that CUDA autocast rules. `t(*shape)` makes a tensor of the dtype on trial."""

import torch
import torch.nn.functional as F

aten, vision = torch.ops.aten, torch.ops.torchvision


def labels(like, *shape):
    return torch.zeros(shape, dtype=torch.long, device=like.device)


def pair(t):
    return t(3, 4), t(3, 4)


def image_and_weight(t, dimensions):
    return t(1, 2, *[4] * dimensions), t(2, 2, *[3] * dimensions)


def cell(t, gates):
    return t(2, 3), t(2, 3), t(3 * gates, 3), t(3 * gates, 3)


def with_labels(op, *shape, label_shape):
    return lambda t: op(x := t(*shape), labels(x, *label_shape))


def upsample(name, dimensions, *extra):
    return lambda t: getattr(aten, name).default(
        t(1, 1, *[2] * dimensions), [4] * dimensions, *extra
    )


def regions(t):
    return t(1, 4, 8, 8), t(1, 5) * 0, 1.0, 2, 2


CONVOLUTION = (None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1)
UNARY = "acos asin cosh sinh tan erfinv exp expm1 log log2 log10 log1p reciprocal rsqrt softplus"
PAIRED = """l1_loss smooth_l1_loss huber_loss mse_loss kl_div binary_cross_entropy_with_logits
    hinge_embedding_loss soft_margin_loss cosine_similarity dist cdist atan2 linalg_vecdot"""

CALLS = {
    **{name: lambda t, name=name: getattr(aten, name)(t(3, 4)) for name in UNARY.split()},
    **{name: lambda t, name=name: getattr(aten, name)(*pair(t)) for name in PAIRED.split()},
    **{f"upsample_nearest{d}d": upsample(f"upsample_nearest{d}d", d) for d in (1, 2, 3)},
    **{
        f"_upsample_nearest_exact{d}d": upsample(f"_upsample_nearest_exact{d}d", d)
        for d in (1, 2, 3)
    },
    **{
        name: upsample(name, int(name.removesuffix("_aa")[-2]), False)
        for name in (
            "upsample_linear1d",
            "upsample_bilinear2d",
            "_upsample_bilinear2d_aa",
            "upsample_bicubic2d",
            "_upsample_bicubic2d_aa",
            "upsample_trilinear3d",
        )
    },
    "_convolution": lambda t: aten._convolution.default(
        *image_and_weight(t, 2), *CONVOLUTION, False, False, True, True
    ),
    "_convolution.deprecated": lambda t: aten._convolution.deprecated(
        *image_and_weight(t, 2), *CONVOLUTION, False, False, True
    ),
    "convolution": lambda t: aten.convolution(*image_and_weight(t, 2), *CONVOLUTION),
    "conv1d": lambda t: F.conv1d(*image_and_weight(t, 1)),
    "conv2d": lambda t: F.conv2d(*image_and_weight(t, 2)),
    "conv3d": lambda t: F.conv3d(*image_and_weight(t, 3)),
    "conv_tbc": lambda t: F.conv_tbc(t(4, 1, 2), t(3, 2, 2), t(2)),
    "conv_transpose1d": lambda t: F.conv_transpose1d(*image_and_weight(t, 1)),
    "conv_transpose2d.input": lambda t: F.conv_transpose2d(*image_and_weight(t, 2)),
    "conv_transpose3d.input": lambda t: F.conv_transpose3d(*image_and_weight(t, 3)),
    "linear": lambda t: F.linear(*pair(t)),
    "matmul": lambda t: t(2, 3, 3) @ t(3, 3),
    "mm": lambda t: torch.mm(t(3, 3), t(3, 3)),
    "mv": lambda t: torch.mv(t(3, 3), t(3)),
    "bmm": lambda t: torch.bmm(t(2, 3, 3), t(2, 3, 3)),
    "addmm": lambda t: torch.addmm(t(3), t(3, 3), t(3, 3)),
    "addmv": lambda t: torch.addmv(t(3), t(3, 3), t(3)),
    "addr": lambda t: torch.addr(t(3, 3), t(3), t(3)),
    "addbmm": lambda t: torch.addbmm(t(3, 3), t(2, 3, 3), t(2, 3, 3)),
    "baddbmm": lambda t: torch.baddbmm(t(2, 3, 3), t(2, 3, 3), t(2, 3, 3)),
    "einsum": lambda t: torch.einsum("ij,ij->i", *pair(t)),
    "chain_matmul": lambda t: aten.chain_matmul([t(3, 3), t(3, 3)]),
    "linalg_multi_dot": lambda t: torch.linalg.multi_dot([t(3, 3), t(3, 3)]),
    "prelu": lambda t: F.prelu(t(3, 4), t(1)),
    "lstm_cell": lambda t: torch.lstm_cell(t(3, 4), pair(t), t(16, 4), t(16, 4), t(16), t(16)),
    "gru_cell": lambda t: torch.gru_cell(*cell(t, 3)),
    "rnn_tanh_cell": lambda t: torch.rnn_tanh_cell(*cell(t, 1)),
    "rnn_relu_cell": lambda t: torch.rnn_relu_cell(*cell(t, 1)),
    "scaled_dot_product_attention": lambda t: F.scaled_dot_product_attention(
        t(1, 2, 4, 8), t(1, 2, 4, 8), t(1, 2, 4, 8)
    ),
    "logsumexp": lambda t: t(3, 4).logsumexp(1),
    "pow.Scalar": lambda t: aten.pow.Scalar(2.0, t(3)),
    "pow.Tensor_Scalar": lambda t: t(3) ** 2,
    "pow.Tensor_Tensor": lambda t: t(3) ** t(3),
    "layer_norm": lambda t: F.layer_norm(t(3, 4), [4], t(4)),
    "native_layer_norm": lambda t: torch.native_layer_norm(t(3, 4), [4], t(4), t(4), 1e-5),
    "rms_norm": lambda t: F.rms_norm(t(3, 4), [4], t(4)),
    "group_norm": lambda t: F.group_norm(t(2, 4, 3), 2, t(4), t(4)),
    "renorm": lambda t: t(3, 4).renorm(2, 0, 1.0),
    "norm.Scalar": lambda t: aten.norm.Scalar(t(3, 4), 2),
    "norm.ScalarOpt_dim": lambda t: aten.norm.ScalarOpt_dim(t(3, 4), 2, [1]),
    "frobenius_norm.dim": lambda t: torch.frobenius_norm(t(3, 4), [0, 1]),
    "nuclear_norm": lambda t: torch.nuclear_norm(t(3, 4)),
    "nuclear_norm.dim": lambda t: torch.nuclear_norm(t(3, 4), [0, 1]),
    "pdist": lambda t: F.pdist(t(3, 4)),
    "linalg_matrix_sqrth": lambda t: aten.linalg_matrix_sqrth(t(3).diag()),
    "nll_loss": with_labels(F.nll_loss, 3, 4, label_shape=[3]),
    "nll_loss2d": with_labels(F.nll_loss, 1, 3, 2, 2, label_shape=[1, 2, 2]),
    "multi_margin_loss": with_labels(F.multi_margin_loss, 3, 4, label_shape=[3]),
    "multilabel_margin_loss": with_labels(F.multilabel_margin_loss, 3, 4, label_shape=[3, 4]),
    "poisson_nll_loss": lambda t: F.poisson_nll_loss(*pair(t)),
    "cosine_embedding_loss": lambda t: F.cosine_embedding_loss(*pair(t), t(3)),
    "margin_ranking_loss": lambda t: F.margin_ranking_loss(t(3), t(3), t(3)),
    "triplet_margin_loss": lambda t: F.triplet_margin_loss(*pair(t), t(3, 4)),
    "sum": lambda t: t(3, 4).sum(),
    "sum.dim_IntList": lambda t: t(3, 4).sum(1),
    "prod": lambda t: t(3, 4).prod(),
    "prod.dim_int": lambda t: t(3, 4).prod(1),
    "cumsum": lambda t: t(3, 4).cumsum(1),
    "cumprod": lambda t: t(3, 4).cumprod(1),
    "softmax.int": lambda t: t(3, 4).softmax(1),
    "log_softmax.int": lambda t: t(3, 4).log_softmax(1),
    "linalg_vector_norm": lambda t: torch.linalg.vector_norm(t(3, 4)),
    "linalg_matrix_norm": lambda t: torch.linalg.matrix_norm(t(3, 4), 1),
    "linalg_matrix_norm.str_ord": lambda t: torch.linalg.matrix_norm(t(3, 4), "fro"),
    "addcdiv": lambda t: torch.addcdiv(*pair(t), t(3, 4)),
    "addcmul": lambda t: torch.addcmul(*pair(t), t(3, 4)),
    "bilinear": lambda t: F.bilinear(*pair(t), t(2, 4, 4)),
    "cross": lambda t: torch.cross(t(2, 3), t(2, 3), dim=1),
    "dot": lambda t: torch.dot(t(3), t(3)),
    "vdot": lambda t: torch.vdot(t(3), t(3)),
    "tensordot": lambda t: torch.tensordot(*pair(t)),
    "grid_sampler": lambda t: torch.grid_sampler(t(1, 1, 4, 4), t(1, 2, 2, 2), 0, 0, False),
    "index_put": lambda t: (x := t(3, 4)).index_put([labels(x, 1)], t(1, 4)),
    "scatter_add": lambda t: (x := t(3, 4)).scatter_add(0, labels(x, 1, 4), t(1, 4)),
    "binary_cross_entropy": lambda t: F.binary_cross_entropy(*pair(t)),
    "nms": lambda t: vision.nms(t(3, 4), t(3), 0.5),
    "roi_align": lambda t: vision.roi_align(*regions(t), 2, False),
    "roi_pool": lambda t: vision.roi_pool(*regions(t)),
    "ps_roi_align": lambda t: vision.ps_roi_align(*regions(t), 2),
    "ps_roi_pool": lambda t: vision.ps_roi_pool(*regions(t)),
    "deform_conv2d": lambda t: vision.deform_conv2d(
        *image_and_weight(t, 2), t(1, 18, 2, 2), t(1, 9, 2, 2), t(2), 1, 1, 0, 0, 1, 1, 1, 1, True
    ),
}

# These have a kernel for CUDA alone, so there is nothing to emulate.
CUDA_ONLY = {"_thnn_fused_lstm_cell", "_thnn_fused_gru_cell", "_scaled_dot_product_flash_attention"}

# Not ruled by CUDA, though most are by stock CPU autocast.
UNRULED_CALLS = {
    "x * x": lambda t: t(3) * t(3),
    "mean": lambda t: t(3).mean(),
    "sqrt": lambda t: t(3).sqrt(),
    "cat": lambda t: torch.cat(pair(t)),
    "stack": lambda t: torch.stack(pair(t)),
    "avg_pool3d": lambda t: F.avg_pool3d(t(1, 1, 2, 2, 2), 2),
    "max_pool3d": lambda t: F.max_pool3d(t(1, 1, 2, 2, 2), 2),
    "reflection_pad": lambda t: F.pad(t(1, 1, 4, 4), [1] * 4, "reflect"),
    "replication_pad": lambda t: F.pad(t(1, 1, 4, 4), [1] * 4, "replicate"),
    "cross_entropy": with_labels(F.cross_entropy, 3, 4, label_shape=[3]),
    "same padding": lambda t: F.conv2d(*image_and_weight(t, 2), padding="same"),
    "trace": lambda t: t(3, 3).trace(),
    "dropout": lambda t: F.dropout(t(3), 0.5),
    "sum with a dtype": lambda t: t(3).sum(dtype=torch.float16),
    "softmax with a dtype": lambda t: t(3).softmax(0, torch.float16),
}
