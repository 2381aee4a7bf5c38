"""PyTorch to ONNX."""

from __future__ import annotations

import io
import tempfile
import warnings
from collections.abc import Mapping, Sequence

import onnx
import onnxruntime
import torch
from torch import Tensor, nn

OPSET = 17  # TensorRT 8 misreads the reductions of opset 18


def export_onnx(module: nn.Module, inputs: Mapping[str, Tensor], outputs: Sequence[str]) -> bytes:
    """A graph for the shapes of `inputs`, with its weights inside."""
    file = io.BytesIO()
    with torch.no_grad(), warnings.catch_warnings():
        # The newer exporter cannot be held to opset 17. This one warns of its age, and that
        # shapes become constants, which is what we want.
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module,
            tuple(inputs.values()),
            file,  # type: ignore[arg-type]
            input_names=list(inputs),
            output_names=list(outputs),
            opset_version=OPSET,
            dynamo=False,
        )
    return _fold_constants(file.getvalue()).SerializeToString()


def _fold_constants(exported: bytes) -> onnx.ModelProto:
    """The exporter computes pads and sizes inside the graph. Folded, every shape is static."""
    with tempfile.TemporaryDirectory() as folder:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = f"{folder}/folded.onnx"
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        onnxruntime.InferenceSession(exported, options, providers=["CPUExecutionProvider"])
        model = onnx.load(options.optimized_model_filepath)
    del model.opset_import[:], model.graph.value_info[:]
    model.opset_import.add(domain="", version=OPSET)
    onnx.checker.check_model(model)
    return model
