"""A stand-in `cuda:0` on a machine with no GPU: torch's CUDA dispatch over CPU kernels.

With this folder on PYTHONPATH, every Python process installs it. It needs g++ and a CUDA build
of torch. `STANDIN_CAPABILITY=7.5` makes it an older card.

It runs for real: CUDA's autocast and its cache, GradScaler, every `is_cuda` branch, autograd's
device thread, the DataLoader's pinning thread, Dynamo and AOTAutograd. It raises as CUDA does for
tensors on two devices, for a CPU generator, and in a forked worker.

It cannot show: speed, memory, CUDA's own rounding, dtypes that only CUDA's kernels lack, cuDNN,
NCCL, a second GPU, streams and races. `torch.compile` stops before Inductor, so there are no CUDA
graphs. Tests of sparse tensors, RNN cells and attention skip.

An op that raises "no NVIDIA driver" reaches CUDA past the dispatcher: add it to `ALSO_RELAYED`.
"""

import contextlib
import ctypes
import hashlib
import importlib.metadata
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import types
import warnings
from pathlib import Path

HERE = Path(__file__).parent
SAME_DEVICE, TAKES_HOST_TENSORS, SEEDED, WIDEN = 1, 2, 4, 8
# These have no CUDA kernel of their own, but would call into CUDA's libraries.
ALSO_RELAYED = {"aten::copy_", "aten::convolution", "aten::convolution_backward"}
ALSO_RELAYED |= {"aten::ldexp.Tensor", "aten::ldexp_", "aten::ldexp.out"}
INDEXING = {"aten::copy_", "aten::index.Tensor", "aten::_index_put_impl_"}
# In half, these are slow or missing on a CPU, and present on CUDA.
WIDENED = {"convolution", "convolution_backward", "mm", "addmm", "bmm", "baddbmm", "addbmm", "mv"}
WIDENED |= {"addmv", "trace", "avg_pool3d", "grid_sampler_2d", "grid_sampler_2d_backward"}
WIDENED |= {"nms", "roi_align", "_roi_align_backward"}
OBSERVER = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_int64)
library = None  # the relay, once it is installed
graph_calls = 0  # of compiled forward graphs, so far
compile_modes = []  # the `mode` of each torch.compile, which is otherwise ignored


def _torch_folder() -> Path:
    return Path(importlib.util.find_spec("torch").origin).parent


def obstacle() -> str | None:
    """Return why the stand-in cannot be built here, or None if it can."""
    if not (_torch_folder() / "lib/libtorch_cuda.so").exists():
        return "the stand-in needs a CUDA build of torch"
    return None if shutil.which("g++") else "the stand-in needs g++"


def build() -> Path:
    """Compile the relay, once for each version of it and of torch. That takes about 20 s."""
    root, source = _torch_folder(), HERE / "standin.cpp"
    digest = hashlib.sha256(source.read_bytes() + bytes(root)).hexdigest()[:12]
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "amp_zoo"
    target = cache / f"standin-{importlib.metadata.version('torch')}-{digest}.so"
    if not target.exists():
        import yaml

        cache.mkdir(parents=True, exist_ok=True)
        table = root.parent / "torchgen/packaged/ATen/native/native_functions.yaml"
        entries = yaml.load(table.read_text(), yaml.CSafeLoader)
        lax = [x["func"].split("(")[0] for x in entries if x.get("device_check") == "NoCheck"]
        target.with_suffix(".json").write_text(json.dumps([f"aten::{name}" for name in lax]))
        partial = target.with_suffix(f".{os.getpid()}")  # other processes may be building too
        command = ["g++", "-std=c++20", "-O1", "-shared", "-fPIC", "-w", source, "-o", partial]
        command += [f"-I{root}/include", f"-L{root}/lib", f"-Wl,-rpath,{root}/lib"]
        command += ["-Wl,--no-as-needed", "-lc10", "-ltorch_cpu", "-ltorch_cuda"]
        subprocess.run(command, check=True)
        partial.replace(target)
    ctypes.CDLL(str(root / "lib/libtorch_global_deps.so"), ctypes.RTLD_GLOBAL)
    return target


def install() -> None:
    global library
    assert "torch" not in sys.modules, "install() must come before `import torch`"
    target = build()
    library = ctypes.CDLL(str(target))
    library.standin_claim_device()
    import torch

    _patch_torch_cuda(torch)
    import torchvision  # noqa: F401  (it brings CUDA kernels too)

    lax = set(json.loads(target.with_suffix(".json").read_text()))
    names = set(torch._C._dispatch_get_registrations_for_dispatch_key("CUDA")) | ALSO_RELAYED
    with warnings.catch_warnings(action="ignore"), _quiet_stderr():
        for whole in names:
            name, _, overload = whole.partition(".")
            space, short = name.split("::")
            if space not in ("aten", "torchvision"):
                continue
            op = getattr(getattr(getattr(torch.ops, space), short), overload or "default")
            flags = SAME_DEVICE * (whole not in lax) | TAKES_HOST_TENSORS * (whole in INDEXING)
            flags |= SEEDED * (torch.Tag.nondeterministic_seeded in op.tags)
            flags |= WIDEN * (short in WIDENED and not overload)
            library.standin_relay(name.encode(), overload.encode(), flags)


def _patch_torch_cuda(torch) -> None:
    """The few Python calls that go to the driver and not through the dispatcher."""
    cuda, generator = torch.cuda, torch.Generator()
    library.standin_set_generator(ctypes.c_void_p(generator._cdata))
    major, minor = map(int, os.environ.get("STANDIN_CAPABILITY", "9.0").split("."))
    card = types.SimpleNamespace(
        name="stand-in", major=major, minor=minor, total_memory=80 << 30, multi_processor_count=132
    )
    cuda._initialized, cuda.default_generators = True, (generator,)
    cuda._get_device_properties = lambda index: card
    cuda._device_count_nvml = torch._C._cuda_getDeviceCount = lambda: 1
    cuda._exchange_device, cuda._maybe_exchange_device = (lambda index: 0), (lambda index: 0)
    cuda.graphs._cuda_isCurrentStreamCapturing = lambda: False
    cuda.max_memory_allocated = lambda device=None: 1  # memory is not modelled
    cuda.current_stream = lambda device=None: torch.accelerator.current_stream()
    torch._C._cuda_getDevice = lambda: 0
    for name in [
        "setDevice",
        "synchronize",
        "emptyCache",
        "resetPeakMemoryStats",
        "clearCublasWorkspaces",
    ]:
        setattr(torch._C, f"_cuda_{name}", lambda *_: None)
    torch.backends.cudnn.enabled = False

    def clone(storage):  # deepcopy goes through this, which would ask CUDA's allocator
        whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        return whole.clone().untyped_storage()

    torch.UntypedStorage.clone = clone
    torch.compile = _without_inductor(torch.compile)


def _without_inductor(stock):
    """Inductor would need Triton and a driver. All that comes before it still runs."""

    def compile_for_stand_in(*args, mode=None, **options):
        compile_modes.append(mode)
        return stock(*args, **{"backend": _counting_backend} | options)

    return compile_for_stand_in


def _counting_backend(graph, inputs):
    import torch

    compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def call(*args):
        global graph_calls
        graph_calls += 1
        return compiled(*args)

    return call


@contextlib.contextmanager
def observed(function):
    """Call `function(op, arguments, bytes)` after each kernel, on the thread that launched it."""
    import torch

    untraced = torch.compiler.disable(lambda op, text, n: function(op.decode(), text.decode(), n))
    callback = OBSERVER(untraced)
    library.standin_observe(callback)
    try:
        yield
    finally:
        library.standin_observe(None)


def poison(on: bool = True) -> None:
    """As after a device-side assert: every later call to the device raises."""
    library.standin_poison(on)


@contextlib.contextmanager
def _quiet_stderr():
    saved, null = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    os.dup2(null, 2)
    try:
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved), os.close(null)
