"""A script computes the same bits with the check as without, and holds no more memory."""

import gc
import threading
import weakref

import pytest
import torch
from torch import nn

import amp_zoo
from tests.check.helpers import (
    CPU_PRELUDE,
    NORM,
    check_script,
    compared_the_model,
    faults_of,
    run_script,
    watch_script,
    write,
)
from tests.helpers import assert_identical

pytestmark = pytest.mark.filterwarnings("ignore:amp_zoo. :RuntimeWarning")

STATEFUL = """
import argparse, collections, functools, io, itertools, queue, random
import numpy as np
random.seed(0), np.random.seed(0)
calls = []
{state}
class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = model[0], model[2]
        self.register_buffer("mean", torch.zeros(16))
    def forward(self, x):
        calls.append(None)
        h = self.first(x).relu()
        {forward}
        return self.last(h)
network = Network()
for i in range(6):
    step(loss_of(network))
    if i % 3 == 0:
        with torch.no_grad():
            loss_of(network)
result = network.state_dict(), torch.rand(2), random.random(), np.random.rand(), len(calls)
"""
# What is set up once, and what each forward pass does with it.
STATES = {
    "namespace": ("args = argparse.Namespace(n=0)", "args.n += 1; h = h * (1 + args.n / 9)"),
    "iterator": ("count = itertools.count()", "h = h * (1 + next(count) / 9)"),
    "generator": ("noise = (torch.randn(16) for _ in range(8))", "h = h + next(noise)"),
    "queue": ("q = queue.Queue(); q.put(1.0)", "k = q.get(); q.put(0.9 * k); h = h * k"),
    "file": ("file = io.BytesIO(bytes(range(1, 9)))", "h = h / file.read(1)[0]"),
    "cached_function": (
        "shift = functools.cache(lambda n: torch.randn(16))",
        "h = h + shift(len(calls) // 2)",
    ),
    "numpy_mean": (
        "mean = np.zeros(16, 'f')",
        "mean[:] += 0.1 * h.detach().float().mean(0).numpy(); h = h - torch.tensor(mean)",
    ),
    "memory_shared_with_numpy": (
        "array = np.zeros(16, 'f'); shared = torch.from_numpy(array)",
        "h = h + shared; array[:] += 0.1",
    ),
    "deque": (
        "bank = collections.deque([torch.zeros(16)], 3)",
        "h = h - torch.stack(list(bank)).mean(0); bank.append(h.detach().mean(0))",
    ),
    "long_list": (
        "bank = [torch.zeros(16)] * 1024",
        "h = h - bank[-1]; bank.append(h.detach().mean(0)); del bank[0]",
    ),
    "ring_buffer": (
        "ring = torch.zeros(3, 16)",
        "h = h - ring.mean(0); ring[len(calls) % 3] = h.detach().mean(0)",
    ),
    "buffer_replaced": ("", "self.mean = 0.5 * self.mean + h.detach().mean(0); h = h - self.mean"),
    "weight_clamped": ("", "self.last.weight.data.clamp_(-0.1, 0.1)"),
    "weight_set_from_first_batch": (
        "",
        "len(calls) > 1 or self.last.bias.data.copy_(-h.detach().mean())",
    ),
    "python_random": ("", "h = h * random.uniform(0.5, 1) if random.random() < 0.7 else h"),
    "numpy_random": ("", "h = h * np.random.beta(2, 2)"),
    "torch_generator": (
        "own = torch.Generator().manual_seed(1)",
        "h = h + torch.randn(16, generator=own)",
    ),
    "random_ops": (
        "",
        "h = F.rrelu(F.dropout(h - 0.1).float(), training=True)[torch.randperm(32)]",
    ),
    "batch_norm": ("norm = nn.BatchNorm1d(16, momentum=None)", "h = norm(h) + norm.running_mean"),
    "spectral_norm": ("layer = nn.utils.spectral_norm(nn.Linear(16, 16))", "h = layer(h)"),
    "lazy_layer": ("layer = nn.LazyLinear(16)", "h = layer(h)"),
    "embedding_with_max_norm": (
        "table = nn.Embedding(8, 16, max_norm=1.0)",
        "h = h + table(torch.tensor([len(calls) - 1]))",
    ),
    "fake_quantisation": (
        "quantise = torch.ao.quantization.FusedMovingAvgObsFakeQuantize()",
        "h = quantise(h.float())",
    ),
    "gradient_hook": (
        "seen = [1.0]",
        "h = h * seen[-1]; h.requires_grad and h.register_hook(lambda g: seen.append(0.9))",
    ),
    "custom_function": (
        """
class Decay(torch.autograd.Function):
    factor = 1.0
    forward = staticmethod(lambda context, h: h.clone())
    @staticmethod
    def backward(context, gradient):
        Decay.factor *= 0.9
        return gradient * Decay.factor
""",
        "h = Decay.apply(h)",
    ),
}


@pytest.mark.parametrize("run", [watch_script, check_script])
@pytest.mark.parametrize("name", STATES)
def test_state_in_a_forward_pass_ends_on_the_same_bits(name, run):
    state, forward = STATES[name]
    path, _ = write(STATEFUL.format(state=state, forward=forward), prelude=CPU_PRELUDE)
    report, variables = run(path, emulate=False)
    assert report.healthy and compared_the_model(report), report
    assert_identical(variables["result"], run_script(path)["result"])
    assert len(variables["calls"]) == 8


@pytest.mark.parametrize("name", ["deque", "random_ops", "batch_norm", "custom_function"])
def test_the_search_for_a_fault_changes_nothing_either(name):
    state, forward = STATES[name]
    code = STATEFUL.format(state=NORM + state, forward=f"{forward}; h = h + Norm()(h.half())")
    path, marked = write(code, prelude=CPU_PRELUDE)
    report, variables = check_script(path, emulate=False)
    assert {x.location for x in report.findings} == set(marked), report
    assert_identical(variables["result"], run_script(path)["result"])


def test_a_loader_thread_keeps_its_random_numbers():
    """The thread draws in the middle of each forward pass and each backward pass."""
    path, _ = write(
        NORM
        + """
import concurrent.futures, random
import numpy as np
random.seed(0), np.random.seed(0)
drawn = []
with concurrent.futures.ThreadPoolExecutor(1) as loader:
    def draw(*_):
        load = lambda: (torch.rand(1).item(), random.random(), np.random.rand())
        drawn.append(loader.submit(load).result())
    network = nn.Sequential(model[0], Norm(), nn.Dropout(), model[2])
    network[0].register_forward_hook(draw)
    network[0].weight.register_hook(draw)
    for _ in range(3):
        step(loss_of(network))
""",
        prelude=CPU_PRELUDE,
    )
    report, variables = watch_script(path, emulate=False)
    assert report.findings and variables["drawn"] == run_script(path)["drawn"]
    assert len(set(variables["drawn"])) == 6


LOOPS = {
    "training": "step(loss)",
    "accumulating": "step(loss) if i == 59 else scaler.scale(loss).backward()",
    "validation_with_autograd_on": "pass",
    "updates_by_hand": "loss.backward(); [p.data.sub_(1e-4 * p.grad) for p in model.parameters()]",
    "inference": "torch.set_grad_enabled(False)",
}


@pytest.mark.parametrize("run", [watch_script, check_script])
@pytest.mark.parametrize("name", LOOPS)
def test_old_batches_are_freed(name, run):
    path, _ = write(
        f"""
        import weakref
        batches, losses = [], []
        with torch.enable_grad():
            for i in range(80):
                x = torch.randn(32, 8)
                batches.append(weakref.ref(x.untyped_storage()))
                loss = loss_of()
                {LOOPS[name]}
                losses.append(loss.detach())
        alive = sum(batch() is not None for batch in batches)
        """,
        prelude=CPU_PRELUDE,
    )
    assert run_script(path)["alive"] == 1
    assert run(path, emulate=False)[1]["alive"] <= 24


def test_plain_watch_holds_no_batch_of_a_finished_step():
    path, _ = write(
        """
        import weakref
        batches = []
        for _ in range(10):
            x = torch.randn(32, 8)
            batches.append(weakref.ref(x.untyped_storage()))
            step(loss_of())
        alive = [i for i, batch in enumerate(batches) if batch() is not None]
        """,
        prelude=CPU_PRELUDE,
    )
    assert watch_script(path, emulate=False)[1]["alive"] in ([9], [0, 9])  # one pass is kept


def test_a_model_that_the_script_drops_is_freed_while_it_is_watched():
    with amp_zoo.watch():
        model = nn.Linear(512, 512)
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(2):
            with torch.autocast("cpu", torch.bfloat16):
                model(torch.randn(4, 512)).float().square().mean().backward()
            optimizer.step()
        weights = weakref.ref(model.weight.untyped_storage())
        del model, optimizer
        gc.collect()
        is_freed = weights() is None
    assert is_freed


def torch_settings():
    backends = torch.backends
    return [
        *(backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32, backends.cudnn.benchmark),
        *(backends.cuda.matmul.fp32_precision, backends.cudnn.conv.fp32_precision),
        *(backends.mkldnn.enabled, backends.mha.get_fastpath_enabled()),
        backends.cuda.matmul.allow_fp16_reduced_precision_reduction,
        *(backends.cuda.flash_sdp_enabled(), backends.cuda.math_sdp_enabled()),
        *(torch.get_float32_matmul_precision(), torch.get_default_dtype(), torch.is_grad_enabled()),
        *(torch.get_autocast_dtype("cpu"), torch.is_autocast_enabled("cpu")),
        *(torch.is_autocast_cache_enabled(), torch.is_anomaly_enabled(), torch.get_num_threads()),
        torch.are_deterministic_algorithms_enabled(),
        (torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()),
        torch._C._dispatch_tls_local_include_set().raw_repr(),
        torch._C._dispatch_tls_local_exclude_set().raw_repr(),
        torch._dynamo.config.get_config_copy(),
        torch._dynamo.eval_frame._stance,
        threading.active_count(),
    ]


FIXED = """
network = nn.Sequential(model[0], Norm(), model[2])
for _ in range(4):
    step(loss_of(network))
"""


@pytest.mark.parametrize("emulate", [False, True])
def test_the_fix_leaves_torchs_settings_and_the_model_as_they_were(emulate):
    path, _ = write(NORM + FIXED, **{} if emulate else {"prelude": CPU_PRELUDE})
    before = torch_settings()
    report, variables = watch_script(path, emulate, fix=True)
    assert report.fixed and torch_settings() == before
    norm = variables["network"][1]
    assert vars(norm).keys() == vars(nn.Identity()).keys() and type(norm) is variables["Norm"]
    with torch.autocast("cpu", torch.float16):
        assert norm(torch.ones(2).half()).tolist() == [0, 0]  # it overflows again


@pytest.mark.parametrize(
    "export",
    [
        "torch.jit.script(network).save('model.pt'); loaded = torch.jit.load('model.pt')",
        "torch.jit.trace(network, x).save('model.pt'); loaded = torch.jit.load('model.pt')",
        "loaded = torch.export.export(network, (x,)).module()",
        "loaded = copy.deepcopy(network)",
    ],
    ids=["script", "trace", "export", "deepcopy"],
)
def test_a_fixed_model_can_be_exported(export):
    code = f"{NORM}{FIXED}{export}\ntorch.testing.assert_close(loaded(x), network(x))"
    report = faults_of(code, check_script, fix=True, steps=0)
    assert report.fixed and not report.ended_by_error and not report.not_checked, report


# Each runs before a training step, and leaves a `value`.
FEATURES = {
    "func_grad": "value = torch.func.grad(lambda x: loss_of(lambda _: model(x)))(x)",
    "per_sample_gradients": """
one = lambda weights, row: torch.func.functional_call(model, weights, row).sum()
with torch.autocast("cpu", torch.bfloat16):
    value = torch.vmap(torch.func.grad(one), (None, 0))(dict(model.named_parameters()), x)
""",
    "jvp": "with torch.autocast('cpu'): value = torch.func.jvp(model, (x,), (x,))",
    "forward_mode": """
from torch.autograd import forward_ad
with forward_ad.dual_level(), torch.autocast("cpu"):
    value = tuple(forward_ad.unpack_dual(model(forward_ad.make_dual(x, x))))
""",
    "hessian": "value = torch.autograd.functional.hessian("
    "lambda x: loss_of(lambda _: model(x).tanh()), x, vectorize=True)",
    "meta_device": """
with torch.device("meta"), torch.autocast("cpu"):
    layer = nn.Linear(8, 4).half()
    value = list(layer(torch.ones(2, 8).half()).shape)
layer.to_empty(device="cpu")
""",
    "lazy_batch_norm": "with torch.autocast('cpu'): value = nn.LazyBatchNorm1d()(model[0](x))",
    "tensor_subclass": """
class Tagged(torch.Tensor): pass
with torch.autocast("cpu"):
    value = model(x.as_subclass(Tagged)).as_subclass(torch.Tensor)
""",
    "parameter_subclass": """
class Marked(nn.Parameter): pass
model[0].bias = Marked(torch.ones(16))
value = loss_of()
""",
    "tv_tensors": """
from torchvision import tv_tensors
from torchvision.transforms import v2
image = v2.RandomResizedCrop(4)(tv_tensors.Image(torch.rand(3, 8, 8)))
with torch.autocast("cpu"):
    value = nn.Conv2d(3, 2, 1)(image.unsqueeze(0))
""",
    "nested": """
rows = torch.nested.nested_tensor([x[:3], x[:5]], layout=torch.jagged)
with torch.autocast("cpu"):
    value = model(rows).values()
""",
    "encoder_fast_path": """
encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1).eval()
with torch.no_grad():
    padding = torch.arange(16) > torch.tensor([[9], [12]])
    value = encoder(x.view(2, 16, 8), src_key_padding_mask=padding)
""",
    "packed_lstm": """
packed = nn.utils.rnn.pack_sequence([x[:5], x[5:8]])
with torch.autocast("cpu"):
    value = nn.LSTM(8, 4, 2, dropout=0.5)(packed)[0].data
value.float().sum().backward()
""",
    "sparse_gradients": """
table = nn.Embedding(4, 8, sparse=True)
loss_of(lambda x: model(x + table(torch.tensor([1]))), torch.bfloat16).backward()
torch.optim.SparseAdam(table.parameters()).step()
value = table.weight
""",
    "quantised": "value = torch.quantize_per_tensor(model(x).detach(), 0.1, 0, torch.qint8)"
    ".dequantize()",
    "float8": "with torch.autocast('cpu'): value = model(x).to(torch.float8_e4m3fn).float()",
    "bits": "with torch.autocast('cpu'): value = (model(x).view(torch.int16) & -4)"
    ".view(torch.bfloat16) * 2",
    "out_argument": "value = torch.empty(0).half(); torch.mul(x.half(), 2, out=value)",
    "resized": "value = (x.half() * 2).resize_(4, 4).add_(1).t_()",
    "weights_as_one_vector": """
flat = nn.utils.parameters_to_vector(model.parameters())
nn.utils.vector_to_parameters(0.9 * flat, model.parameters())
value = loss_of()
""",
    "pruning": "from torch.nn.utils import prune; "
    "prune.l1_unstructured(model[0], 'weight', 0.5); value = loss_of()",
    "parametrisation": "nn.utils.parametrizations.orthogonal(model[0]); value = loss_of()",
    "swapped_tensors": "value = nn.Parameter(torch.ones(16)); loss_of().item(); "
    "torch.utils.swap_tensors(value, model[0].bias)",
    "pickled": "torch.save(model, 'm.pt'); value = torch.load('m.pt', weights_only=False)(x)",
    "shared_memory": "value = loss_of(model.share_memory()).detach().share_memory_()",
    "dlpack": "value = torch.from_dlpack(x.half() * 2) + 1",
    "fx": "value = loss_of(torch.fx.symbolic_trace(model))",
    "flop_counter": """
from torch.utils.flop_counter import FlopCounterMode
with FlopCounterMode(display=False) as counter:
    step(loss_of())
value = counter.get_total_flops()
""",
    "anomaly_detection": "with torch.autograd.detect_anomaly(): step(value := loss_of())",
    "saved_tensor_hooks": "with torch.autograd.graph.save_on_cpu(): step(value := loss_of())",
    "selective_checkpoint": """
from torch.utils import checkpoint
saved = lambda: checkpoint.create_selective_checkpoint_contexts([torch.ops.aten.addmm.default])
value = loss_of(lambda x: checkpoint.checkpoint(model, x, use_reentrant=False, context_fn=saved))
step(value)
""",
    "optimiser_in_backward": """
own = torch.optim.SGD([model[2].bias], 1e-5)
with model[2].bias.register_post_accumulate_grad_hook(lambda _: own.step()):
    (value := loss_of(dtype=torch.bfloat16)).backward()
""",
    "cond": "value = torch.cond(x.sum() > 0, torch.sin, torch.cos, (x.half(),))",
}


@pytest.mark.parametrize("name", FEATURES)
@pytest.mark.slow
def test_torchs_features_work_as_they_do_unwatched(name):
    code = f"{FEATURES[name]}\nstep(loss_of())\nresult = value, model.state_dict()"
    path, _ = write(code, prelude=CPU_PRELUDE)
    expected = run_script(path)["result"]
    report, variables = check_script(path, emulate=False)
    assert not report.ended_by_error and not report.findings, report
    assert_identical(variables["result"], expected)
