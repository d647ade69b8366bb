"""MAFT from torchvision's ResNet-18 and `nn.TransformerEncoder`, with a `DataLoader`."""

import io
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision.models import resnet18

from benchmarks.stock.data import PreparedData
from tidetune.maritime.maft.nn.backbone import FEATURE_DIM, IMAGENET_MEAN, IMAGENET_STD
from tidetune.maritime.maft.nn.modality_dropout import drop_modalities
from tidetune.maritime.maft.nn.weights import resolve_resnet_weights
from tidetune.maritime.maft.sensors import IMAGE_CHANNELS, SENSORS
from tidetune.maritime.maft.task import MaftTask

Params = Mapping[str, Any]


class SceneDataset(Dataset):
    """Rows that have every sensor. Images stay uint8 until they are on the device."""

    def __init__(self, table: pa.Table, classes: list[str]) -> None:
        self.images = {sensor: table[sensor] for sensor in IMAGE_CHANNELS}
        self.ais = torch.tensor(table["ais"].to_pylist())
        self.labels = [classes.index(label) for label in table["label"].to_pylist()]

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> dict[str, Any]:
        sample = {"ais": self.ais[index], "label": self.labels[index]}
        for sensor, column in self.images.items():
            image = Image.open(io.BytesIO(column[index].as_py()))
            sample[sensor] = torch.from_numpy(np.atleast_3d(np.array(image)))
        return sample


class StockMaft(nn.Module):
    """Every image is encoded, and the tokens of dropped sensors are then masked."""

    def __init__(self, params: Params, class_count: int, training_ais: Tensor) -> None:
        super().__init__()
        width, dropout, pre_norm = params["width"], params["dropout"], params["norm"] == "pre"
        self.modality_dropout = params["modality_dropout"]
        self.register_buffer("pixel_mean", 255 * torch.tensor(IMAGENET_MEAN))
        self.register_buffer("pixel_std", 255 * torch.tensor(IMAGENET_STD))
        self.register_buffer("ais_mean", training_ais.mean(0))
        self.register_buffer("ais_scale", training_ais.var(0, correction=0).mean().rsqrt())
        self.resnets = nn.ModuleDict()
        for sensor in IMAGE_CHANNELS:
            self.resnets[sensor] = resnet = resnet18()
            if params["pretrained"]:
                resnet.load_state_dict(load_file(resolve_resnet_weights()))
            resnet.fc = nn.Linear(FEATURE_DIM, width)
        self.ais = nn.Sequential(
            *(nn.Linear(training_ais.shape[1], 64), nn.ReLU(), nn.BatchNorm1d(64)),
            nn.Dropout(dropout),
            *(nn.Linear(64, 128), nn.ReLU(), nn.BatchNorm1d(128)),
            nn.Dropout(dropout),
            nn.Linear(128, width),
        )
        self.cls_token = nn.Parameter(0.02 * torch.randn(width))
        self.modality_embeddings = nn.Parameter(0.02 * torch.randn(1 + len(SENSORS), width))

        def build_layer() -> nn.TransformerEncoderLayer:
            return nn.TransformerEncoderLayer(
                width, params["heads"], 4 * width, dropout, batch_first=True, norm_first=pre_norm
            )

        self.transformer = nn.TransformerEncoder(
            build_layer(), 1, nn.LayerNorm(width) if pre_norm else None, enable_nested_tensor=False
        )
        # TransformerEncoder would initialize every layer as a copy of the first.
        self.transformer.layers.extend(build_layer() for _ in range(params["layers"] - 1))
        self.classifier = nn.Linear(width, class_count)

    def forward(self, batch: Mapping[str, Tensor]) -> Tensor:
        tokens = [
            resnet(((batch[sensor] - self.pixel_mean) / self.pixel_std).permute(0, 3, 1, 2))
            for sensor, resnet in self.resnets.items()
        ]
        tokens.append(self.ais((batch["ais"] - self.ais_mean) * self.ais_scale))
        cls_token = self.cls_token.expand_as(tokens[0])
        sequence = torch.stack([cls_token, *tokens], dim=1) + self.modality_embeddings
        padding_mask = None
        if self.training and self.modality_dropout:
            present = torch.ones_like(sequence[:, 1:, 0], dtype=torch.bool)
            keep_mask = drop_modalities(present, self.modality_dropout, SENSORS.index("ais"))
            padding_mask = nn.functional.pad(~keep_mask, (1, 0))
        return self.classifier(self.transformer(sequence, src_key_padding_mask=padding_mask)[:, 0])


class MaftRecipe:
    loader_class = DataLoader

    def __init__(self, prepared: PreparedData) -> None:
        self.task, self._classes = MaftTask(prepared.info), prepared.info["classes"]
        self._datasets = {
            split: SceneDataset(table, self._classes) for split, table in prepared.splits.items()
        }

    def get_dataset(self, split: str, params: Params) -> SceneDataset:
        return self._datasets[split]

    def build_model(self, params: Params) -> nn.Module:
        model = StockMaft(params, len(self._classes), self._datasets["train"].ais)
        return model.to(memory_format=torch.channels_last)

    def get_tensors(self, batch: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        return batch

    def compute_scores(self, outputs: np.ndarray, params: Params) -> dict[str, float]:
        return self.task.score(
            outputs, {"label": np.array(self._datasets["validation"].labels)}, {}
        )
