"""Run an ONNX model so that every fp16 value is truly rounded to fp16.

ONNX Runtime's CPU has few fp16 kernels. It runs the others in fp32, and passes their results on
unrounded, so it hides an overflow that a GPU would have. Here each node is a model of its own.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from amp_zoo.export.onnx_files import open_session


def run_node_by_node(model: onnx.ModelProto, inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    """Return the model's outputs, in their order."""
    graph = model.graph
    values: dict[str, Any] = {x.name: numpy_helper.to_array(x) for x in graph.initializer}
    values |= inputs
    last_reader = {name: n for n, node in enumerate(graph.node) for name in _names_read(node)}
    outputs = [output.name for output in graph.output]
    for number, node in enumerate(graph.node):
        feed = {name: values[name] for name in _names_read(node) if name in values}
        made = [name for name in node.output if name]
        alone = helper.make_model(
            helper.make_graph(
                [node],
                "node",
                [_declared(name, value) for name, value in feed.items()],
                [helper.make_empty_tensor_value_info(name) for name in made],
            ),
            ir_version=model.ir_version,
            opset_imports=model.opset_import,
            functions=model.functions,
        )
        values.update(
            zip(made, open_session(alone.SerializeToString()).run(None, feed), strict=True)
        )
        for name in feed:
            if last_reader[name] == number and name not in outputs:
                del values[name]
    return [values[name] for name in outputs]


def _names_read(node: onnx.NodeProto) -> Iterator[str]:
    """Yield a node's inputs, and those of the nodes in its branches or loop."""
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _names_read(inner)


def _declared(name: str, value: np.ndarray | list[np.ndarray]) -> onnx.ValueInfoProto:
    if isinstance(value, list):
        dtype = helper.np_dtype_to_tensor_dtype(value[0].dtype)
        return helper.make_tensor_sequence_value_info(name, dtype, None)
    return helper.make_tensor_value_info(
        name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape
    )
