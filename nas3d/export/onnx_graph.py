"""PyTorch to ONNX."""

from __future__ import annotations

import io
import warnings
from collections.abc import Mapping, Sequence

import onnx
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
    model = onnx.load_from_string(file.getvalue())
    # The exporter leaves some output sizes unnamed; inference with constant folding finds them.
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")
    model = onnx.shape_inference.infer_shapes(model, data_prop=True)
    del model.graph.value_info[:]
    return model.SerializeToString()
