"""Convert an exported model to ONNX and verify its outputs against PyTorch."""

import copy
import json
import logging
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from tidetune.core.errors import InputError
from tidetune.core.utils.optional_imports import import_optional
from tidetune.inference.model import Model
from tidetune.training.shard_cache import Arrays

TOLERANCE = 2e-3
"""Maximum error in a probability. A frozen MAFT rounds its features to float16, up or down."""

_TRACE_BATCH_SIZE, _CHECK_BATCH_SIZES = 3, (1, 8)


def import_onnx_runtime() -> Any:
    """Import onnxruntime. Raise if it, onnx or onnxscript is not installed."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read once, at import
    *_, runtime = (
        import_optional(name, "onnx", "--onnx") for name in ("onnx", "onnxscript", "onnxruntime")
    )
    if os.environ["ORT_DISABLE_TELEMETRY"] == "1":
        runtime.disable_telemetry_events()  # the caller may have imported onnxruntime earlier
    return runtime


class _OnnxWrapper(nn.Module):
    """Maps a list of input tensors, ordered as `names`, to calibrated probabilities."""

    def __init__(self, model: Model, names: Sequence[str]) -> None:
        super().__init__()
        self.network = model.adapter.build_network(copy.deepcopy(model.module)).cpu()
        self._names, self._kind = list(names), model.export.output_kind
        self._temperature = model.temperature

    def forward(self, inputs: list[Tensor]) -> Tensor:
        outputs = self.network(dict(zip(self._names, inputs, strict=True)))
        if self._kind == "values":
            return outputs
        logits = outputs.reshape(outputs.shape[0], -1) / self._temperature
        return logits.softmax(1) if self._kind == "classes" else logits.sigmoid()


def to_onnx(model: Model, rows: pa.Table) -> tuple[bytes, dict[str, Any]]:
    """Return the serialized model and its `inputs`, `output` and maximum `difference` on `rows`.

    `model`, the reference for `difference`, must compute in float32, as the ONNX model does.
    """
    runtime, arrays = import_onnx_runtime(), model.decode_rows(rows)
    inputs, samples = model.adapter.build_inputs(arrays), model.adapter.build_view(arrays)
    is_values = model.export.output_kind == "values"
    output = "outputs" if is_values else "probabilities"
    content = _convert_model(model, _take_samples(inputs, _TRACE_BATCH_SIZE), output)
    session = runtime.InferenceSession(content, providers=["CPUExecutionProvider"])
    feed = {node.name: inputs[node.name] for node in session.get_inputs()}
    difference = 0.0
    for size in _CHECK_BATCH_SIZES:
        (actual,) = session.run(None, _take_samples(feed, size))
        expected = (model.outputs if is_values else model.probabilities)(
            _take_samples(samples, size)
        )
        deviation = np.abs(actual - expected).max() / max(1, np.abs(expected).max())
        if not deviation <= TOLERANCE:
            raise InputError(
                f"The ONNX model differs from PyTorch's by {deviation:.2g} on a batch of {size}. "
                "Export without --onnx."
            )
        difference = max(difference, float(deviation))
    shapes = {name: f"{array.dtype} {['batch', *array.shape[1:]]}" for name, array in feed.items()}
    shapes = {name: shape.replace("'", "") for name, shape in shapes.items()}
    return content, {"inputs": shapes, "output": output, "difference": difference}


def _take_samples(arrays: Arrays, count: int) -> Arrays:
    """Take the first `count` samples, wrapping around if `arrays` has fewer."""
    return {name: array.take(range(count), 0, mode="wrap") for name, array in arrays.items()}


def _convert_model(model: Model, inputs: Arrays, output: str) -> bytes:
    tensors, batch = [torch.tensor(array) for array in inputs.values()], torch.export.Dim.DYNAMIC
    try:
        with _suppress_warnings(), torch.no_grad():
            # Only strict=True keeps `len(batch)` symbolic, which a dynamic batch size requires.
            traced = torch.export.export(
                _OnnxWrapper(model, list(inputs)).eval(),
                (tensors,),
                dynamic_shapes=([{0: batch}] * len(tensors),),
                strict=True,
            ).run_decompositions({torch.ops.aten.cdist.default: _compute_cdist})
            program = torch.onnx.export(
                traced, input_names=list(inputs), output_names=[output], verbose=False
            )
    except Exception as error:  # tracing runs user code, which may raise any exception
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        reason = str(cause).strip().partition("\n")[0].rstrip(".")
        raise InputError(
            f"PyTorch cannot convert this model to ONNX: {reason}. Export without --onnx, or "
            "keep the model's `forward` to common operators that do not branch on its data."
        ) from error
    assert program is not None
    graph = program.model.graph
    for value in [value for value in graph.inputs if not value.uses()]:
        graph.inputs.remove(value)  # unused batch entries, such as the labels
    for value in (*graph.inputs, *graph.outputs):
        assert value.shape is not None
        value.shape[0] = "batch"
    for node in graph:
        node.metadata_props.clear()  # contains stack traces with local paths
    program.model.metadata_props.update(
        classes=json.dumps(model.classes), thresholds=json.dumps(model.thresholds)
    )
    return program.model_proto.SerializeToString()


def _compute_cdist(left: Tensor, right: Tensor, p: float = 2.0, mode: int | None = None) -> Tensor:
    """Decompose `torch.cdist`, for which ONNX has no operator."""
    return torch.linalg.vector_norm(left[..., :, None, :] - right[..., None, :, :], p, dim=-1)


@contextmanager
def _suppress_warnings() -> Iterator[None]:
    """Suppress the converter's warnings and logs, which concern PyTorch internals."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous_level)
