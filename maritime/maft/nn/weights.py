"""Locate ResNet-18's ImageNet weights. Does not import torch, so a search can check them early."""

import os
from pathlib import Path

from huggingface_hub import (
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    try_to_load_from_cache,
)
from safetensors import SafetensorError, safe_open

from tidetune.core.errors import InputError

WEIGHTS_ENV_VAR = "TIDETUNE_RESNET18_WEIGHTS"
REPOSITORY = "timm/resnet18.tv_in1k"
FILENAME = "model.safetensors"
HUB_TIMEOUT_SECONDS = 10

# These shapes distinguish ResNet-18 from deeper ResNets and other models. None means absent.
_EXPECTED_SHAPES = {
    "conv1.weight": [64, 3, 7, 7],
    "layer4.1.conv1.weight": [512, 512, 3, 3],
    "layer4.2.conv1.weight": None,
}


def resolve_resnet_weights() -> Path:
    """Return the path in `WEIGHTS_ENV_VAR`, or else the Hub's file, downloading it if uncached."""
    if local_path := os.environ.get(WEIGHTS_ENV_VAR):
        hint = f"Set {WEIGHTS_ENV_VAR} to a copy of {FILENAME} from {REPOSITORY}, or unset it."
        return _validate_weights(Path(local_path).expanduser(), hint)
    cached_path = try_to_load_from_cache(REPOSITORY, FILENAME)
    path = cached_path if isinstance(cached_path, str) else _download_weights()
    return _validate_weights(Path(path), "Delete it, and it will be downloaded again.")


def _download_weights() -> str:
    try:
        # `hf_hub_download` retries with backoff; one metadata request fails fast when offline.
        get_hf_file_metadata(hf_hub_url(REPOSITORY, FILENAME), timeout=HUB_TIMEOUT_SECONDS)
        return str(hf_hub_download(REPOSITORY, FILENAME))
    except Exception as error:  # the exception types depend on the huggingface_hub version
        raise InputError(
            f"The pretrained weights {REPOSITORY} could not be downloaded from Hugging Face "
            f"({type(error).__name__}). Check the network and HF_HUB_OFFLINE, or set "
            f"{WEIGHTS_ENV_VAR} to a copy of that model's {FILENAME}, or train from scratch "
            "with `pretrained: false` under `space`."
        ) from error


def _validate_weights(path: Path, hint: str) -> Path:
    try:
        with safe_open(path, "numpy") as file:
            names = set(file.keys()) & set(_EXPECTED_SHAPES)
            shapes = {name: file.get_slice(name).get_shape() for name in names}
    except (OSError, SafetensorError) as error:
        raise InputError(f"The weights file {path} cannot be read ({error}). {hint}") from error
    if any(shapes.get(name) != shape for name, shape in _EXPECTED_SHAPES.items()):
        raise InputError(f"The weights file {path} does not contain a ResNet-18. {hint}")
    return path
