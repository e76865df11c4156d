"""Run code that insists on CUDA on the CPU, under the emulation of CUDA's autocast.

It is plain Python, so it needs no compiler and no CUDA build of torch. The script and its libraries
are told that there is a GPU, while torch and amp_zoo still see that there is none.

Unlike on a GPU, `x.cuda()` copies only what came from `cpu()`, and the memory counters leave out
workspaces and an optimiser's temporaries. CUDA extensions, Triton and CUDA graphs cannot run.
"""

import contextlib
import warnings
from collections.abc import Iterator

import torch

from amp_zoo.precision.cpu.emulation import emulation
from amp_zoo.probe.fake_cuda import distributed, driver
from amp_zoo.probe.fake_cuda.placement import Placement


@contextlib.contextmanager
def fake_cuda() -> Iterator[None]:
    """Send everything that is meant for CUDA to the CPU, until the block ends."""
    # Its ops need the emulation too, which is installed only once. A script's environment may lack
    # it, or have one that does not fit its torch.
    with contextlib.suppress(ImportError, RuntimeError):
        import torchvision  # noqa: F401

    with contextlib.ExitStack() as undo:
        undo.enter_context(emulation.switched(True))
        for patch in (*Placement().patches(), *driver.patches(), *distributed.patches()):
            undo.enter_context(patch)
        # Inductor would generate its own CPU kernels, which the emulation does not reach.
        undo.enter_context(torch.compiler.set_stance("force_eager"))
        undo.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "'pin_memory' argument is set as true but no accelerator")
        yield
