import json
import os
import sys
from itertools import product

import numpy as np
import pytest

import tidetune
from tests.runners import invoke_cli
from tests.tidetune.inference import tasks
from tests.tidetune.inference.helpers import build_variant, export_one_trial
from tidetune.inference import onnx_export
from tidetune.inference.onnx_export import import_onnx_runtime
from tidetune.maritime.mfgcn.data.nodes import build_node_kinds
from tidetune.storage.exports import MODEL_CARD, ONNX


def assert_onnx_parity(content, model, inputs, samples, tolerance):
    session = onnx_export.import_onnx_runtime().InferenceSession(content)
    expected = model.probabilities(samples)
    assert expected.std(axis=0).max() > 3 * tolerance
    for size in (1, 2, len(expected)):
        feed = {node.name: inputs[node.name][:size] for node in session.get_inputs()}
        assert session.run(["probabilities"], feed)[0] == pytest.approx(
            expected[:size], abs=tolerance
        )


def assert_maft_parity(model, rows, tolerance):
    """Sensors masked by `present` keep their input values, which must not affect the output."""
    subsets = np.array(list(product((True, False), repeat=4))[:-1])
    arrays = model.decode_rows(rows.take(np.arange(len(subsets)) % len(rows))) | {
        "present": subsets
    }
    content, _ = onnx_export.to_onnx(model, rows)
    assert_onnx_parity(content, model, arrays, model.adapter.build_view(arrays), tolerance)


def assert_mfgcn_parity(content, model, rows):
    kinds, nodes = build_node_kinds(model.info, model.settings), model.samples(rows)["nodes"]
    subsets = list(product((True, False), repeat=len(kinds)))
    nodes = nodes[np.linspace(0, len(nodes) - 1, 4 * len(subsets)).astype(int)]
    for sample, subset in zip(nodes, 4 * subsets, strict=True):
        for kind, present in zip(kinds, subset, strict=True):
            sample[:, kind.columns] *= 1 if present else np.nan
    assert_onnx_parity(content, model, {"nodes": nodes.astype(np.float32)}, {"nodes": nodes}, 1e-5)


def test_frozen_maft_parity_for_all_sensor_subsets(frozen_export):
    assert_maft_parity(
        frozen_export.load_model(bf16=False), frozen_export.test_rows, onnx_export.TOLERANCE
    )


def test_finetuned_maft_parity_for_all_sensor_subsets(finetuned_export):
    assert_maft_parity(finetuned_export.load_model(bf16=False), finetuned_export.test_rows, 1e-5)


def test_mfgcn_parity_for_all_sensor_subsets(mfgcn_export, tmp_path):
    out = tmp_path / "out"
    assert (
        invoke_cli("export", "one", "--out", out, "--onnx", "--store", mfgcn_export.store).code == 0
    )
    model, content = tidetune.load(out), (out / ONNX).read_bytes()
    assert_mfgcn_parity(content, model, mfgcn_export.test_rows)
    metadata = (
        onnx_export.import_onnx_runtime()
        .InferenceSession(content)
        .get_modelmeta()
        .custom_metadata_map
    )
    assert json.loads(metadata["thresholds"]) == model.thresholds
    assert "float32 [batch, 2, " in (out / MODEL_CARD).read_text()
    assert b"model.py" not in content


@pytest.mark.slow
@pytest.mark.parametrize("fusion", ["early", "mid", "decision"])
def test_maft_parity_for_fusion_variants(finetuned_export, fusion):
    model = build_variant(finetuned_export.load_model(), fusion=fusion, sensors="all")
    assert_maft_parity(model, finetuned_export.test_rows, 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "params",
    [
        {"similarity": "manhattan", "pooling": "min", "depth": 2, "margin_weight": 1.0},
        {"similarity": "euclidean", "pooling": "max", "window": 1, "skip": True},
        {"water": "gru", "window": 5},
        {"branches": "lstm"},
    ],
    ids=str,
)
def test_mfgcn_parity_for_architecture_variants(mfgcn_export, params):
    model = build_variant(mfgcn_export.load_model(), **params)
    assert_mfgcn_parity(
        onnx_export.to_onnx(model, mfgcn_export.test_rows)[0], model, mfgcn_export.test_rows
    )


def test_custom_model_omits_unused_inputs(custom_export):
    model = custom_export.load_model()
    content, metadata = onnx_export.to_onnx(model, custom_export.test_rows)
    assert metadata["inputs"] == {"x": "float32 [batch, 8]"}
    samples = model.samples(custom_export.test_rows)
    assert_onnx_parity(content, model, samples, samples, 1e-5)


def test_conversion_rejects_output_mismatch(custom_export, monkeypatch):
    model = custom_export.load_model()
    monkeypatch.setattr(model.adapter, "build_network", lambda _: build_variant(model).module)
    with pytest.raises(tidetune.InputError, match="differs from PyTorch"):
        onnx_export.to_onnx(model, custom_export.test_rows)


def test_failed_conversion_leaves_no_directory(blobs, tmp_path):
    export = export_one_trial(tmp_path, f"{tasks.__name__}:UntraceableTask", blobs, 1, lr=0.01)
    result = invoke_cli(
        "export", "one", "--out", tmp_path / "out", "--onnx", "--store", export.store
    )
    assert "cannot convert" in result.expect_error()
    assert sorted(os.listdir(tmp_path)) == ["export", "store"]


def test_missing_extra_reports_install_command(custom_export, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    result = invoke_cli(
        "export", "one", "--out", tmp_path / "out", "--onnx", "--store", custom_export.store
    )
    assert 'pip install ".[onnx]"' in result.expect_error()


def test_telemetry_is_disabled_if_runtime_is_already_imported(monkeypatch):
    runtime, calls = import_onnx_runtime(), []
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    monkeypatch.setattr(runtime, "disable_telemetry_events", lambda: calls.append("disabled"))
    import_onnx_runtime()
    assert calls == ["disabled"]
