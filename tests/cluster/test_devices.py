"""Explicit device selection, tested without a GPU."""

import warnings
from dataclasses import replace

import pytest
import torch

from tests.runners import build_blob_config, create_worker, search_in_process
from tidetune.training.backend import DeviceError
from tidetune.training.devices import require_device


def test_gpus_0_ignores_a_visible_gpu(blobs, tmp_path, monkeypatch):
    content = build_blob_config(blobs, resources={"gpus": 0}, budget={"trials": 1, "epochs": 1})
    results = search_in_process(content, blobs, tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert require_device(1, uses_gpu=False).type == "cpu"
    assert results.score()["accuracy"] == results.best()["score"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a usable GPU")
def test_worker_does_not_fall_back_to_the_cpu(blobs, tmp_path):
    with pytest.raises(DeviceError, match=r"is unusable: .*(CUDA|driver).*`resources.gpus: 0`"):
        search_in_process(
            build_blob_config(blobs),
            blobs,
            tmp_path,
            worker=lambda context: create_worker(replace(context, uses_gpu=True)),
        )


def test_device_error_includes_the_cause_from_a_warning(monkeypatch):
    def launch_kernel(*args, **kwargs):
        warnings.warn("sm_60 is not compatible\nwith this build.", stacklevel=1)
        raise RuntimeError("CUDA error: no kernel image\nCompile with TORCH_USE_CUDA_DSA.")

    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch, "ones", launch_kernel)
    with pytest.raises(DeviceError, match="no kernel image sm_60 is not compatible with this"):
        require_device(1, uses_gpu=True)
