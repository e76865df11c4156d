"""Convert a traced program to ONNX, and open the result. This needs the `onnx` extra."""

import json
from collections.abc import Mapping, Sequence

import onnxruntime
import torch
from onnxscript import ir, optimizer

OPSET = 18  # the first whose Resize antialiases


def convert(
    program: torch.export.ExportedProgram,
    inputs: Sequence[str],
    outputs: Sequence[str],
    names: Mapping[str, Sequence[str]],
) -> bytes:
    """Return the content of an `.onnx` file, with each list of `names` as JSON in its metadata."""
    converted = torch.onnx.export(
        program,
        input_names=inputs,
        output_names=outputs,
        opset_version=OPSET,
        verbose=False,
        optimize=False,
    )
    assert converted is not None
    # Autocast casts each weight as it is used. The file holds it cast, at half the size.
    optimizer.fold_constants(converted.model, should_fold=_is_cast_to_fp16)
    converted.optimize()
    _round_fused_weights(converted.model)
    converted.model.metadata_props.update({key: json.dumps(x) for key, x in names.items()})
    model = converted.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # the exporter's notes, as large as a small network
    for image in model.graph.input:
        for side, name in zip(image.type.tensor_type.shape.dim[1:], ("H", "W"), strict=True):
            if side.dim_param:
                side.dim_param = name
    return model.SerializeToString()


def _is_cast_to_fp16(node: ir.Node) -> bool:
    return node.op_type == "Cast" and node.attributes["to"].value == ir.DataType.FLOAT16


def _round_fused_weights(model: ir.Model) -> None:
    """Round the weights of fp16 layers again: folding a BatchNorm into one leaves them in fp32."""
    for node in model.graph.all_nodes():
        is_layer = node.op_type in ("Conv", "ConvTranspose", "Gemm")
        if is_layer and node.outputs[0].dtype == ir.DataType.FLOAT16:
            for weight in node.inputs[1:]:
                if weight is not None and weight.const_value is not None:
                    rounded = weight.const_value.numpy().astype("float16")
                    weight.const_value = ir.tensor(rounded, name=weight.name)
                    weight.dtype = ir.DataType.FLOAT16


def open_session(content: bytes) -> onnxruntime.InferenceSession:
    """Open a model in ONNX Runtime, on the CPU."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4  # its errors are raised too
    return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
