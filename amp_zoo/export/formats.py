"""Trace a module into the bytes of a `.onnx` or `.pt2` file, and run such bytes again."""

import contextlib
import importlib.util
import io
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

from amp_zoo.errors import UserError
from amp_zoo.precision.torch_private import sizes_may_be_one

log = logging.getLogger(__name__)

Runner = Callable[[Sequence[Tensor]], Sequence[Tensor]]

ONNX_OPSET = 18  # the first whose Resize antialiases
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
    any_size: bool,
) -> bytes:
    """Export `module(*example)`. With `any_size`, the images' height and width are variables."""
    sides = {1: torch.export.Dim.DYNAMIC, 2: torch.export.Dim.DYNAMIC}
    shapes = (tuple(sides for _ in example),) if any_size else None
    with _exporters_quiet(), sizes_may_be_one():
        program = torch.export.export(module, tuple(example), dynamic_shapes=shapes, strict=False)
        _remove_stack_traces(program)
        if format == "onnx":
            return _as_onnx(program, inputs, outputs)
        program.example_inputs = None
        content = io.BytesIO()
        torch.export.save(program, content)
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


def _as_onnx(
    program: torch.export.ExportedProgram, inputs: Sequence[str], outputs: Sequence[str]
) -> bytes:
    converted = torch.onnx.export(
        program, input_names=inputs, output_names=outputs, opset_version=ONNX_OPSET, verbose=False
    )
    assert converted is not None
    model = converted.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # the exporter's notes, as large as a small network
    for image in model.graph.input:
        for side, name in zip(image.type.tensor_type.shape.dim[1:], ("H", "W"), strict=True):
            if side.dim_param:
                side.dim_param = name
    return model.SerializeToString()


def open_runner(content: bytes, format: str) -> Runner:
    """Open what `serialise` returned as a user would, and return a function that runs it."""
    if format == "pt2":
        with _exporters_quiet():
            module = torch.export.load(io.BytesIO(content)).module()

        def run_in_torch(images: Sequence[Tensor]) -> Sequence[Tensor]:
            result = module(*images)
            return list(result.values()) if isinstance(result, dict) else [result]

        return run_in_torch

    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4  # its errors are raised too
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])

    def run_in_onnx_runtime(images: Sequence[Tensor]) -> Sequence[Tensor]:
        feed = {
            x.name: image.numpy() for x, image in zip(session.get_inputs(), images, strict=True)
        }
        return [torch.from_numpy(output) for output in session.run(None, feed)]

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
