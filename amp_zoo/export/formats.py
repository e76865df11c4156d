"""Trace a module into the bytes of a `.onnx` or `.pt2` file, and run such bytes again."""

import contextlib
import importlib.util
import io
import json
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from amp_zoo.errors import UserError
from amp_zoo.precision.torch_private import sizes_may_be_one

log = logging.getLogger(__name__)

Runner = Callable[[Sequence[Tensor]], Sequence[Tensor]]

_ONNX_PACKAGES = ("onnx", "onnxscript", "onnxruntime")


def require_packages(format: str) -> None:
    """Refuse a format whose packages are not installed."""
    missing = [name for name in _ONNX_PACKAGES if not importlib.util.find_spec(name)]
    if format == "onnx" and missing:
        raise UserError(f"export.format=onnx needs {', '.join(missing)}: pip install '.[onnx]'")


def serialise(
    module: nn.Module,
    example: Sequence[Tensor],
    format: str,
    inputs: Sequence[str],
    outputs: Sequence[str],
    names: Mapping[str, Sequence[str]],
    any_size: bool,
) -> bytes:
    """Export `module(*example)`. With `any_size`, the images' height and width are variables."""
    sides = {1: torch.export.Dim.DYNAMIC, 2: torch.export.Dim.DYNAMIC}
    shapes = (tuple(sides for _ in example),) if any_size else None
    with _exporters_quiet(), sizes_may_be_one():
        program = torch.export.export(module, tuple(example), dynamic_shapes=shapes, strict=False)
        _remove_stack_traces(program)
        if format == "onnx":
            from amp_zoo.export import onnx_files

            return onnx_files.convert(program, inputs, outputs, names)
        program.example_inputs = None
        content = io.BytesIO()
        torch.export.save(
            program, content, extra_files={key: json.dumps(x) for key, x in names.items()}
        )
    if any_size:
        _warn_of_smallest_side(program)
    return content.getvalue()


def _remove_stack_traces(program: torch.export.ExportedProgram) -> None:
    """Remove where each op was called, as that holds paths of this machine."""
    for module in program.graph_module.modules():  # a branch or loop has a graph of its own
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)


def _warn_of_smallest_side(program: torch.export.ExportedProgram) -> None:
    """Warn if torch has put a lower limit on the image's sides, which a `.pt2` file enforces."""
    image = program.graph.find_nodes(op="placeholder")[-1].meta["val"]
    limits = {str(symbol): limit for symbol, limit in program.range_constraints.items()}
    smallest = max((limits[str(x)].lower for x in image.shape[1:] if str(x) in limits), default=1)
    if smallest > 2:  # torch lets 0 and 1 pass a limit of 2
        log.warning("This file will refuse images with a side of under %d pixels.", smallest)


def open_runner(content: bytes, format: str, has_fp16: bool) -> Runner:
    """Open what `serialise` returned as a user would, and return a function that runs it."""
    if format == "pt2":
        with _exporters_quiet():
            module = torch.export.load(io.BytesIO(content)).module()

        def run_in_torch(images: Sequence[Tensor]) -> Sequence[Tensor]:
            result = module(*images)
            return list(result.values()) if isinstance(result, dict) else [result]

        return run_in_torch

    import onnx

    from amp_zoo.export import onnx_files, strict_fp16

    session = onnx_files.open_session(content)  # which refuses a file that users could not open
    model = onnx.load_from_string(content) if has_fp16 else None

    def run_in_onnx_runtime(images: Sequence[Tensor]) -> Sequence[Tensor]:
        feed = {
            x.name: image.numpy() for x, image in zip(session.get_inputs(), images, strict=True)
        }
        outputs = strict_fp16.run_node_by_node(model, feed) if model else session.run(None, feed)
        return [torch.from_numpy(output) for output in outputs]

    return run_in_onnx_runtime


@contextlib.contextmanager
def _exporters_quiet() -> Iterator[None]:
    """Hide the exporters' notes on their internals, and the graphs that they print on failure.

    A failure is still raised, and the result is judged by running it.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.ERROR)
        yield
