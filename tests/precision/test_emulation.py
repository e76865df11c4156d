import contextlib
import itertools
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_leaves

from amp_zoo.precision import torch_private
from amp_zoo.precision.cpu.cuda_rules import CUDA_RULES, CUDNN_OPS, NAMED_TENSOR_RULES, Rule
from amp_zoo.precision.cpu.emulation import emulation
from tests.helpers import assert_identical
from tests.precision.op_samples import CALLS, CUDA_ONLY, UNRULED_CALLS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

HALVES = [torch.float16, torch.bfloat16]
ALL_RULES = CUDA_RULES | NAMED_TENSOR_RULES
RULED_HERE = {name.split("::")[1] for name in torch_private.ops_with_kernel("AutocastCUDA")}
ALL_CALLS = {name: call for name, call in CALLS.items() if name in RULED_HERE} | UNRULED_CALLS
NEEDS_A_DRIVER = {"gru_cell"}  # fake tensors cannot run it; the header test covers its rule
if torch.__version__ < "2.12":
    NEEDS_A_DRIVER |= {"_convolution", "_convolution.deprecated"}


@contextlib.contextmanager
def fake_cuda_autocast(dtype):
    with FakeTensorMode(shape_env=ShapeEnv()), torch.autocast("cuda", dtype, enabled=False):
        torch.set_autocast_enabled("cuda", True)
        yield


@contextlib.contextmanager
def emulated_autocast(dtype):
    with emulation.switched(True), torch.autocast("cpu", dtype):
        yield


def outcomes(call, half, device):
    """The output dtypes for fp32 inputs, half inputs, and both mixtures."""
    results = []
    for dtypes in itertools.product([torch.float32, half], repeat=2):
        stream = itertools.chain(dtypes[:1], itertools.repeat(dtypes[1]))

        def tensor(*shape, stream=stream):
            return torch.rand(shape, device=device, dtype=next(stream))

        try:
            results.append([x.dtype for x in tree_leaves(call(tensor))])
        except RuntimeError as error:
            if "unsafe to autocast" not in str(error):
                raise
            results.append("banned")
    return results


def test_table_lists_each_op_that_the_installed_torch_rules():
    assert torch_private.ops_with_kernel("AutocastCUDA") - CUDNN_OPS <= set(ALL_RULES)
    assert {name.split("::")[1] for name in CUDA_RULES} == set(CALLS) | CUDA_ONLY


@pytest.mark.parametrize(
    ("macro", "rule"),
    [
        ("LOWER_PRECISION_FP", Rule.HALF),
        ("FP32", Rule.FP32),
        ("FP32_SET_OPT_DTYPE", Rule.FP32_RESULT),
        ("PROMOTE", Rule.WIDEST),
    ],
)
def test_table_agrees_with_the_installed_header(macro, rule):
    header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text()
    body = header.split(f"#define AT_FORALL_{macro}(_)")[1].split("\n\n")[0]
    names = [entry.replace(", ", ".") for entry in re.findall(r"_\((.+?)\)", body)]
    assert len(names) > 5
    assert {name: ALL_RULES.get(f"aten::{name}") for name in names} == dict.fromkeys(names, rule)


@pytest.mark.parametrize("half", HALVES)
@pytest.mark.parametrize("name", sorted(set(ALL_CALLS) - NEEDS_A_DRIVER))
def test_dtypes_equal_those_of_fake_cuda_tensors(name, half):
    with fake_cuda_autocast(half):
        expected = outcomes(ALL_CALLS[name], half, "cuda")
    with emulated_autocast(half):
        assert outcomes(ALL_CALLS[name], half, "cpu") == expected


@pytest.mark.cuda
@pytest.mark.parametrize("name", sorted(ALL_CALLS))
def test_dtypes_equal_those_of_a_real_gpu(name):
    with torch.autocast("cuda", torch.float16):
        expected = outcomes(ALL_CALLS[name], torch.float16, "cuda")
    with emulated_autocast(torch.float16):
        assert outcomes(ALL_CALLS[name], torch.float16, "cpu") == expected


def test_grid_sample_runs_in_its_widest_input():
    with emulated_autocast(torch.float16):
        found = outcomes(CALLS["grid_sampler"], torch.float16, "cpu")
    assert found == [[torch.float32]] * 3 + [[torch.float16]]


def test_each_module_of_a_resnet_has_cudas_dtype():
    def dtypes(device):
        seen = []
        with torch.device(device):
            model, images = torchvision.models.resnet18(), torch.rand(2, 3, 32, 32)
        for module in model.modules():
            module.register_forward_hook(lambda module, args, output: seen.append(output.dtype))
        with torch.no_grad():
            model(images)
        return seen

    with fake_cuda_autocast(torch.float16):
        expected = dtypes("cuda")
    with emulated_autocast(torch.float16):
        assert dtypes("cpu") == expected


@pytest.mark.parametrize("half", HALVES)
def test_a_convolution_rounds_its_operands_and_result_in_both_directions(half):
    x = torch.randn(2, 64, 6, 6, requires_grad=True)
    weight = torch.randn(4, 64, 3, 3, requires_grad=True)
    incoming = torch.randn(2, 4, 4, 4).to(half)
    with emulation.switched(True):
        with torch.autocast("cpu", half):
            y = F.conv2d(x, weight)
        y.backward(incoming)

    rounded = [tensor.detach().to(half).float().requires_grad_() for tensor in (x, weight)]
    expected = F.conv2d(*rounded)
    expected.backward(incoming.float())
    assert_identical(y, expected.to(half))
    assert_identical([x.grad, weight.grad], [r.grad.to(half).float() for r in rounded])


def test_products_accumulate_in_fp32_but_overflow_as_fp16():
    with emulated_autocast(torch.float16):
        ones = torch.ones(1, 4096)
        assert (ones @ ones.T).item() == 4096  # an fp16 accumulator would stick at 2048
        assert (ones @ (16 * ones.T)).isinf()


def test_mixed_dtypes_outside_autocast_still_raise():
    with emulation.switched(True), pytest.raises(RuntimeError, match="dtype"):
        torch.ones(2, 2).half() @ torch.ones(2, 2)


def test_blocks_written_for_cuda_hold():
    decorated_earlier = torch.autocast("cuda", enabled=False)(torch.mm)

    class Fp32Product(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
        def forward(ctx, x):
            return x @ x

    x = torch.ones(2, 2)
    with emulated_autocast(torch.float16):
        with torch.autocast("cuda", enabled=False):
            assert (x @ x).dtype == torch.float32
        assert decorated_earlier(x, x).dtype == torch.float32
        assert Fp32Product.apply(x.half()).dtype == torch.float32
        assert torch.is_autocast_enabled()
        assert (x @ x).dtype == torch.float16


def test_emulation_leaves_no_trace():
    def fingerprint():
        with torch.autocast("cpu", torch.float16):
            dtypes = (x := torch.ones(2).half()).exp().dtype, x.quantile(0.5).dtype
        kernels = torch_private.ops_with_kernel("AutocastCPU")
        return dtypes, kernels, torch.is_autocast_enabled, torch.autocast.__init__

    before = fingerprint()
    with pytest.raises(KeyError), emulation.switched(True):
        nn.Linear(2, 2)(torch.ones(2))
        raise KeyError
    assert fingerprint() == before
    assert before[0] == (torch.float16, torch.float32)


@pytest.mark.parametrize("norm", [None, "ortho", "forward"])
@pytest.mark.parametrize("size", ["", "2", "n"])
@pytest.mark.parametrize("kind", ["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"])
def test_an_fp16_fft_has_cudas_dtype_and_the_values_of_fp32(kind, size, norm):
    fft = getattr(torch.fft, kind + size)
    x = torch.randn(2, 4, 5 if kind in ("irfft", "hfft") else 8).half().requires_grad_()
    exact = x.detach().float().requires_grad_()
    expected = fft(exact, norm=norm)
    expected.abs().sum().backward()
    with FakeTensorMode():
        dtype = fft(torch.ones(x.shape, dtype=x.dtype, device="cuda")).dtype
    with emulation.switched(True):
        result = fft(x, norm=norm)
        result.abs().sum().backward()
    assert result.dtype == dtype
    assert (result.to(expected.dtype) - expected).norm() < 2e-3 * expected.norm()
    assert (x.grad - exact.grad).norm() < 1e-2 * exact.grad.norm()


def test_an_fp16_fft_needs_powers_of_two_and_overflows_before_it_is_normalised():
    with emulation.switched(True):
        with pytest.raises(RuntimeError, match="powers of two"):
            torch.fft.rfft2(torch.ones(48, 64).half())
        assert torch.fft.rfft(torch.ones(48).half(), n=64).shape == (33,)
        assert torch.fft.rfft2(torch.ones(256, 256).half(), norm="ortho").real[0, 0].isinf()
        with torch.inference_mode():
            assert torch.fft.rfft(torch.ones(4).half()).dtype == torch.complex32


def test_the_result_of_an_fp16_fft_can_be_computed_with():
    def features(x):
        z = torch.fft.fft(x)
        return [z.angle(), z / 2, z / z.abs(), z.sum(), z.mean(), z.sqrt(), z**2, x / 3]

    x = torch.rand(8).half()
    expected = features(x.float())
    with emulation.switched(True):
        for result, exact in zip(features(x), expected, strict=True):
            assert result.dtype in (torch.float16, torch.complex32)
            torch.testing.assert_close(result.to(exact.dtype), exact, rtol=5e-3, atol=5e-3)


@pytest.mark.parametrize("half", HALVES)
@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_an_rnn_rounds_its_input_weights_and_output(kind, is_packed, half):
    def output(rnn, x):
        return rnn(nn.utils.rnn.pack_padded_sequence(x, [5, 3]) if is_packed else x)[0].data

    rnn, x = kind(4, 6, num_layers=2), torch.randn(5, 2, 4)
    with emulated_autocast(half):
        result = output(rnn, x)
    assert_identical(result, output(rnn.to(half).float(), x.to(half).float()).to(half))


def test_a_cuda_decorator_built_without_a_gpu_does_what_its_source_says():
    @torch.autocast("cuda")
    def enabled(x):
        return x @ x

    @torch.autocast("cuda", enabled=False)
    def disabled(x):
        return x @ x

    @torch.cuda.amp.autocast(False)
    def disabled_the_old_way(x):
        return x @ x

    if torch.cuda.is_available():
        pytest.skip("with a GPU, torch builds the decorators as they are written")
    x = torch.ones(2, 2)
    with emulation.switched(True):
        assert enabled(x).dtype == torch.float16
        with torch.autocast("cuda"):
            assert (x @ x).dtype == torch.float16
            assert disabled(x).dtype == disabled_the_old_way(x).dtype == torch.float32
