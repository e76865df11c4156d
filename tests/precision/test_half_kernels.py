"""Half kernels in which CUDA and a stock CPU differ. The truths are loops, fp64 and real cards."""

import contextlib
import itertools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import amp_zoo
from amp_zoo.precision import torch_private
from amp_zoo.precision.cpu.emulation import emulation
from tests.helpers import assert_identical

HALVES = pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
COUNT = 5000
FIRST = torch.zeros(COUNT, dtype=torch.long)
ON_A_GPU_TOO = pytest.mark.parametrize(
    "emulated",
    ["plain", "intercepted", pytest.param("gpu", marks=pytest.mark.cuda(real=True))],
    indirect=True,
)


@pytest.fixture(autouse=True, params=["plain", "intercepted"])
def emulated(request, monkeypatch):
    """Run each test emulated, and once more under a dispatch mode, as a diagnosis does."""
    if request.param == "gpu":
        for name in ("FIRST", "MASK"):
            monkeypatch.setitem(globals(), name, globals()[name].cuda())
        with torch.device("cuda"):
            yield
        return
    mode = torch_private.intercepted(lambda op, args, kwargs: op(*args, **kwargs))
    with (
        emulation.switched(True),
        mode if request.param == "intercepted" else contextlib.nullcontext(),
    ):
        yield


def gradient(function, x):
    x = x.clone().requires_grad_()
    y = function(x)
    return torch.autograd.grad(y, x, torch.ones_like(y))[0]


def rows(x):
    return FIRST[:, None].expand(COUNT, x.shape[1])


# Each sums the rows of `ones` into the one row of `x`.
BY_ATOMICS = {
    "scatter_add": lambda x, ones: x.scatter_add(0, rows(x), ones),
    "scatter_add_": lambda x, ones: x.scatter_add_(0, rows(x), ones),
    "scatter_add out": lambda x, ones: torch.scatter_add(x, 0, rows(x), ones, out=x.new_empty(0)),
    "scatter": lambda x, ones: x.scatter(0, rows(x), ones, reduce="add"),
    "scatter_reduce_": lambda x, ones: x.scatter_reduce_(0, rows(x), ones, "sum"),
    "index_add": lambda x, ones: x.index_add(0, FIRST, ones),
    "index_add_ across": lambda x, ones: x.t().index_add_(1, FIRST.int(), ones.t()),
    "gather's gradient": lambda x, ones: gradient(lambda x: x.gather(0, rows(x)), x),
    "index_select's gradient": lambda x, ones: gradient(lambda x: x.index_select(0, FIRST), x),
}


@HALVES
@pytest.mark.filterwarnings("ignore:The reduce argument")
@pytest.mark.parametrize("width", [1, 40])
@pytest.mark.parametrize("name", BY_ATOMICS)
@ON_A_GPU_TOO
def test_a_sum_by_atomics_stops_where_adding_one_is_rounded_away(name, width, half):
    x, ones = torch.zeros(1, width), torch.ones(COUNT, width)
    assert BY_ATOMICS[name](x.to(half), ones.to(half)).unique() == 2 / torch.finfo(half).eps
    assert BY_ATOMICS[name](x, ones).unique() == COUNT


@pytest.mark.parametrize("includes_self", [True, False])
@pytest.mark.parametrize("reduce", ["sum", "mean"])
@pytest.mark.parametrize("dim", [0, 1, -1])
def test_a_scatter_equals_a_loop_of_fp16_additions(dim, reduce, includes_self):
    x, values = torch.randn(6, 5, 7).half().transpose(0, 2), torch.randn(5, 6, 7).half()
    index = torch.randint(3, (4, 5, 6))
    total, count = x.numpy().copy(), np.full(x.shape, includes_self, np.float16)
    for source in itertools.product(*map(range, index.shape)):
        target = list(source)
        target[dim] = int(index[source])
        place = tuple(target)
        total[place] = (total[place] if count[place] else 0) + values.numpy()[source]
        count[place] += 1
    expected = total / count.clip(min=1) if reduce == "mean" else total
    result = x.scatter_reduce(dim, index, values, reduce, include_self=includes_self)
    assert_identical(result, torch.from_numpy(expected))


def test_a_scatter_takes_odd_shapes_and_refuses_a_bad_index():
    one = torch.tensor(1.0).half()
    assert one.scatter_add(0, torch.tensor(0), one) == 2
    assert one.scatter_add(0, FIRST[:0], one) == 1
    with pytest.raises(RuntimeError, match="out of bounds"):
        torch.ones(2, 2).half().scatter_add(1, torch.tensor([[2]]), one.view(1, 1))


@ON_A_GPU_TOO
def test_deterministic_algorithms_use_no_atomics():
    torch.use_deterministic_algorithms(True)
    try:
        assert torch.zeros(1).half().scatter_add(0, FIRST, torch.ones(COUNT).half()) == COUNT
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    ("shape", "select", "expected"),
    [
        ((1,), lambda x: x[FIRST], COUNT),
        ((1, 32), lambda x: x[FIRST], COUNT),
        ((1, 33), lambda x: x[FIRST], 2048),
        ((33, 1, 2), lambda x: x[:, FIRST], COUNT),
        ((1, 33, 1), lambda x: x[FIRST, :, FIRST], 2048),
    ],
)
@ON_A_GPU_TOO
def test_indexings_gradient_is_summed_in_fp32_for_rows_that_fit_a_warp(shape, select, expected):
    assert gradient(select, torch.zeros(shape).half()).unique() == expected


def random(*shape):
    """Return numbers that both half dtypes hold, and the same ones in every call."""
    numbers = torch.rand(shape, generator=torch.Generator().manual_seed(0), device="cpu")
    return numbers.to(FIRST.device, torch.bfloat16)


def shrunk(mode):
    return lambda x: F.interpolate(x, size=3, mode=mode, antialias=True)


# Each maps a dtype to a result that a stock CPU gets wrong in half, or refuses.
IN_FP32 = {
    "embedding": lambda t: gradient(lambda x: F.embedding(FIRST, x), random(1, 4).to(t)),
    "embedding_bag": lambda t: gradient(
        lambda x: F.embedding_bag(FIRST[:, None], x, mode="sum"), random(1, 4).to(t)
    ),
    "layer_norm": lambda t: gradient(
        lambda x: F.layer_norm(random(COUNT, 4).to(t), [4], torch.ones_like(x), x), random(4).to(t)
    ),
    "log_softmax": lambda t: (random(100_000) / 8).to(t).log_softmax(0),
    "nll_loss": lambda t: F.nll_loss(-16 * random(4 * COUNT, 2).to(t), FIRST.repeat(4)),
    "adaptive_avg_pool3d": lambda t: F.adaptive_avg_pool3d(random(1, 2, 200, 200).to(t), 2),
    "bilinear": lambda t: shrunk("bilinear")(random(1, 2, 9, 9).to(t)),
    "bicubic": lambda t: shrunk("bicubic")(random(1, 2, 9, 9).to(t)),
    "bilinear's gradient": lambda t: gradient(shrunk("bilinear"), random(1, 2, 9, 9).to(t)),
    "bicubic's gradient": lambda t: gradient(shrunk("bicubic"), random(1, 2, 9, 9).to(t)),
    "multi_margin": lambda t: gradient(
        lambda x: F.multi_margin_loss(x, FIRST[:3]), random(3, 4).to(t)
    ),
    "multilabel_margin": lambda t: gradient(
        lambda x: F.multilabel_margin_loss(x, torch.tensor([[2, 0, -1, 0]])), random(1, 4).to(t)
    ),
}


@HALVES
@pytest.mark.parametrize("name", IN_FP32)
@ON_A_GPU_TOO
def test_what_cuda_computes_in_fp32_is_rounded_once(name, half):
    expected = IN_FP32[name](torch.float64).to(half)
    torch.testing.assert_close(IN_FP32[name](half), expected, rtol=torch.finfo(half).eps, atol=0)


CLAMPS = {
    "clamp": lambda x, limit: x.clamp(-limit, limit),
    "clip_": lambda x, limit: x.clone().clip_(0.1, limit),
    "clamp_min": lambda x, limit: x.clamp_min(-limit),
    "clamp_max_": lambda x, limit: x.clone().clamp_max_(limit),
    "past the range": lambda x, limit: x.clamp(min=limit),
    "hardtanh": lambda x, limit: F.hardtanh(x, -limit, limit),
}


@HALVES
@pytest.mark.parametrize("limit", [65510, 1e6, torch.finfo(torch.float32).max])
@pytest.mark.parametrize("name", CLAMPS)
@ON_A_GPU_TOO
def test_clamp_takes_its_limits_in_fp32(name, limit, half):
    def clamp(x):
        return CLAMPS[name](x, limit)

    x = torch.tensor([-math.inf, -6e4, 0, 3, 6e4, math.inf, math.nan]).to(half)
    torch.testing.assert_close(clamp(x), clamp(x.float()).to(half), rtol=0, atol=0, equal_nan=True)
    assert_identical(gradient(clamp, x[1:5]), gradient(clamp, x[1:5].float()).to(half))


MASK = torch.ones(300, 300)
COUNTS = {
    "sum": lambda: MASK.sum(),
    "of bools": lambda: (MASK > 0).sum(),
    "made safe": lambda: (MASK.bool().sum().float() + 1e-6).clamp(min=1),
    "in range at first": lambda: 3 * MASK[:100].sum(),
    "norm": lambda: (300 * MASK).norm(),
}


@pytest.mark.parametrize("name", COUNTS)
@ON_A_GPU_TOO
def test_a_count_on_the_device_is_rounded_before_it_divides(name):
    x = torch.full([2], 900.0).half()
    with torch.autocast(x.device.type, torch.float16):
        count = COUNTS[name]()
        assert count.item() == pytest.approx(90_000, rel=1e-3)
        assert (x / count).tolist() == x.clone().div_(count).tolist() == [0, 0]
        assert (x / 1e4 * count).isinf().all()
        assert gradient(lambda x: x / count, x).tolist() == [0, 0]
        assert (x * (1 / count))[0].item() == np.float16(900) * np.float16(1 / 90_000)
        assert (x.float() / count).tolist() == pytest.approx([0.01, 0.01], rel=1e-4)


def test_a_scalar_that_may_be_on_the_host_keeps_fp32():
    x, expected = torch.full([2], 900.0).half(), torch.full([2], 0.01).half()
    table = torch.tensor([300.0, 90_000.0])  # as a diffusion schedule is kept on the host
    with torch.autocast("cpu", torch.float16):
        on_device = MASK.sum()
        for count in (90_000, torch.tensor(9e4), table[1], table[0] * table[0], on_device.item()):
            assert_identical(x / count, expected)
            assert_identical(x * (1 / count), expected)


def test_a_small_count_adds_no_detour_and_a_large_one_leaves_no_trace():
    before = torch_private.ops_with_kernel("AutocastCPU")
    with torch.autocast("cpu", torch.float16):
        MASK[0].sum()
        assert torch_private.ops_with_kernel("AutocastCPU") == before
        MASK.sum()
    emulation.switch(False)
    assert "aten::mul.Tensor" not in torch_private.ops_with_kernel("AutocastCPU")


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning", "ignore:`torch.jit")
def test_a_large_count_can_be_mapped_traced_and_recomputed():
    def mean(x):
        return x / (x.sum() + 1)

    x = torch.full([2, 3], 1000.0).half()
    with torch.autocast("cpu", torch.float16):
        expected = mean(x[0])
        torch.testing.assert_close(torch.vmap(mean)(x)[0].half(), expected)
        traced = torch.jit.trace(mean, x[0], check_trace=False)
        torch.testing.assert_close(traced(x[0]).half(), expected)
        recomputed = gradient(lambda x: checkpoint(mean, x, use_reentrant=False), x)
        assert_identical(recomputed, gradient(mean, x))


@pytest.mark.parametrize("emulated", [None], indirect=True)
def test_the_diagnosis_finds_a_mean_over_too_many_pixels():
    class Prototype(nn.Linear):
        def forward(self, pixels, mask):
            return mask @ super().forward(pixels).tanh() / mask.sum()

    def status(count):
        inputs = torch.rand(count, 3) / 2, torch.ones(1, count)
        return amp_zoo.diagnose(model, lambda m: m(*inputs).float().sum(), progress=False).status

    model = Prototype(3, 4)
    assert (status(9_000), status(90_000)) == ("healthy", "faulty")


@pytest.mark.parametrize(
    "card", ["V100_fp16", "A100_fp16", "A100_bf16", "H100_fp16", "H100_bf16", "B200_bf16"]
)
def test_a_matmul_gives_what_real_tensor_cores_did(card, real_data):
    half = torch.float16 if card.endswith("fp16") else torch.bfloat16
    with np.load(real_data / "tensor_cores/recorded.npz") as file:
        a, b, c, d = (torch.from_numpy(file[f"{card}_{name}"]) for name in "abcd")
    # The cards computed d = a · b + c with c in fp32, so c goes in as three more half products.
    for _ in range(3):
        part = c.to(half).float()
        a, b, c = torch.column_stack([a, part]), F.pad(b, (0, 1), value=1), c - part
    with torch.autocast("cpu", half):
        result = (a[:, None] @ b[..., None]).flatten()
    assert (result != d.to(half)).sum() <= 2  # of 2,000: the cards truncate as they sum
    torch.testing.assert_close(result.float(), d, rtol=torch.finfo(half).eps, atol=1e-6)


@pytest.mark.parametrize("emulated", [None], indirect=True)
def test_code_can_be_compiled_after_a_large_count():
    def mean(x):
        return (1 - x) * x.shape[0] / (x.sum() + 1)

    compiled = torch.compile(mean, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch.autocast("cpu", torch.float16):
        MASK.sum()
        for x in (torch.rand(5).half(), torch.rand(7).half()):
            assert_identical(compiled(x), mean(x))
    torch.compiler.reset()
