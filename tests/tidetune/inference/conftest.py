import pytest
import safetensors.torch
import torch

from tests.tidetune.inference.helpers import export_one_trial
from tidetune.maritime.maft import generate as maft
from tidetune.maritime.maft.nn.backbone import Backbone
from tidetune.maritime.maft.nn.weights import WEIGHTS_ENV_VAR
from tidetune.maritime.mfgcn import generate as mfgcn

SMALL_MAFT = {"layers": 1, "width": 16, "heads": 2}


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    return maft.generate_dataset(tmp_path_factory.mktemp("scenes"), groups=16, image_size=32)


@pytest.fixture(scope="session")
def frozen_export(tmp_path_factory, scenes):
    """Uses unique pretrained weights, deleted after export so that loading cannot read them."""
    directory = tmp_path_factory.mktemp("frozen")
    torch.manual_seed(7)
    safetensors.torch.save_file(Backbone().resnet.state_dict(), directory / "resnet")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(WEIGHTS_ENV_VAR, str(directory / "resnet"))
        export = export_one_trial(
            directory, "maft", scenes, 6, encoders="frozen", lr=0.01, **SMALL_MAFT
        )
    (directory / "resnet").unlink()
    return export


@pytest.fixture(scope="session")
def finetuned_export(tmp_path_factory, scenes):
    params = SMALL_MAFT | {"pretrained": False, "sensors": "sar+ais"}
    return export_one_trial(tmp_path_factory.mktemp("finetuned"), "maft", scenes, 1, **params)


@pytest.fixture(scope="session")
def mfgcn_export(tmp_path_factory):
    directory = tmp_path_factory.mktemp("mfgcn")
    dataset = mfgcn.generate_dataset(directory / "data", segments=30, abnormal_share=0.5)
    params = {"width": 8, "graphs": 2, "window": 2, "depth": 1, "lr": 0.01, "batch_size": 128}
    return export_one_trial(directory, "mfgcn", dataset, 4, **params)


@pytest.fixture(scope="session")
def custom_export(tmp_path_factory, blobs):
    directory = tmp_path_factory.mktemp("custom")
    return export_one_trial(directory, "tests.toys:Blobs", blobs, 5, width=16, lr=0.03)


@pytest.fixture(params=["frozen_export", "finetuned_export", "mfgcn_export", "custom_export"])
def any_export(request):
    return request.getfixturevalue(request.param)
