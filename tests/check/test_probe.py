"""The probe's arithmetic, against torch's own."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.bias import causal_lower_right
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from amp_zoo.probe import attention, ops
from tests.check.helpers import CPU_PRELUDE, run_script, watch_script, write

FLASH, CUDNN = "_scaled_dot_product_flash_attention", "_scaled_dot_product_cudnn_attention"
# The kernel, the queries, the keys, the key's heads, and the kernel's other arguments.
ATTENTIONS = {
    "plain": (FLASH, 5, 7, 4, {}),
    "scaled": (FLASH, 5, 5, 4, {"scale": 2.0}),
    "causal": (FLASH, 6, 6, 4, {"is_causal": True}),
    "causal_with_a_cache": (FLASH, 3, 7, 4, {"is_causal": True}),
    "causal_from_the_first_key": (CUDNN, 3, 7, 4, {"is_causal": True}),
    "shared_keys": (FLASH, 5, 5, 2, {}),
    "bias": (CUDNN, 5, 7, 4, {"attn_bias": torch.linspace(-3, 3, 14).view(2, 1, 1, 7)}),
    "query_that_sees_nothing": (CUDNN, 2, 2, 4, {"attn_bias": torch.eye(2).triu(1).log()}),
}


@pytest.mark.parametrize("most_scores", [1 << 20, 100])
@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_in_fp32_is_torchs(name, most_scores, monkeypatch):
    monkeypatch.setattr(attention, "_MOST_SCORES", most_scores)
    kernel, queries, keys, heads, options = ATTENTIONS[name]
    query, gradient = torch.randn(2, 2, 4, queries, 8)
    key, value = torch.randn(2, 2, heads, keys, 8)
    given = {"query": query, "key": key, "value": value, **options}
    output, _ = attention.in_fp32(kernel, given)
    gradients = attention.in_fp32(f"{kernel}_backward", given | {"grad_out": gradient})

    mask, is_causal = options.get("attn_bias"), options.get("is_causal", False)
    if is_causal and kernel == FLASH:
        mask, is_causal = causal_lower_right(queries, keys), False
    inputs = [x.clone().requires_grad_() for x in (query, key, value)]
    expected = F.scaled_dot_product_attention(
        *inputs, mask, is_causal=is_causal, scale=options.get("scale"), enable_gqa=True
    )
    close = {"rtol": 1e-4, "atol": 1e-4}
    torch.testing.assert_close(output, expected, **close)
    torch.testing.assert_close(gradients, torch.autograd.grad(expected, inputs, gradient), **close)


def test_attentions_log_sum_exp_is_that_of_torchs_kernel():
    query, key, value = torch.randn(3, 2, 4, 6, 8)
    expected = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
        query, key, value, 0, True
    )
    given = {"query": query, "key": key, "value": value, "is_causal": True}
    torch.testing.assert_close(attention.in_fp32(FLASH, given), tuple(expected))


class Counting(TorchDispatchMode):
    flops = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        self.flops += ops.count_flops(op, args, kwargs or {}, result)
        return result


LAYERS = {
    "linear": (lambda: nn.Linear(6, 5), (3, 4, 6)),
    "linear_without_bias": (lambda: nn.Linear(6, 5, bias=False), (4, 6)),
    "batched": (lambda: lambda x: x @ x.mT, (3, 4, 6)),
    "batched_with_bias": (lambda: lambda x: torch.baddbmm(x[..., :4], x, x.mT), (3, 4, 6)),
    "conv1d": (lambda: nn.Conv1d(4, 6, 3, dilation=2), (2, 4, 11)),
    "strided": (lambda: nn.Conv2d(4, 6, (3, 2), stride=2, padding=1), (2, 4, 9, 7)),
    "conv3d": (lambda: nn.Conv3d(2, 3, 2), (2, 2, 4, 5, 3)),
    "frozen": (lambda: nn.Conv2d(4, 6, 3).requires_grad_(False), (2, 4, 9, 7)),
    "transposed": (lambda: nn.ConvTranspose2d(4, 6, 3, stride=2), (2, 4, 5, 3)),
    "no_matmul": (lambda: nn.LayerNorm(6), (4, 6)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_flops_are_those_that_torch_counts(name):
    build, shape = LAYERS[name]
    layer, x = build(), torch.randn(shape, requires_grad=True)
    with FlopCounterMode(display=False) as theirs:
        layer(x).sum().backward()
    with Counting() as ours:
        layer(x).sum().backward()
    assert ours.flops == theirs.get_total_flops()


def test_a_grouped_convolution_has_the_flops_of_its_groups():
    """torch's counter forgets the groups in the weight's gradient."""
    x = torch.randn(2, 6, 9, 7, requires_grad=True)
    with FlopCounterMode(display=False) as theirs:
        nn.Conv2d(2, 4, 3)(x[:, :2]).sum().backward()
    with Counting() as ours:
        nn.Conv2d(6, 12, 3, groups=3)(x).sum().backward()
    assert ours.flops == 3 * theirs.get_total_flops()


def test_the_gradients_error_is_that_of_two_plain_runs():
    code = """
        model[1] = nn.GELU()
        loss_of(dtype=torch.{}).backward()
        gradient = torch.cat([x.grad.flatten() for x in model.parameters()])
    """
    exact = run_script(write(code.format("float32"), prelude=CPU_PRELUDE)[0])["gradient"]
    path, _ = write(code.format("bfloat16"), prelude=CPU_PRELUDE)
    report, variables = watch_script(path, emulate=False)
    error = (variables["gradient"] - exact).norm() / exact.norm()
    assert f"the gradient to {error:.2%}" in " ".join(report.checked)
