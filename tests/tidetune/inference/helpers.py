"""Helpers that run and export single-trial searches."""

from dataclasses import dataclass, replace
from pathlib import Path

import safetensors.torch
import torch

import tidetune
from tests.runners import search_in_process
from tidetune.storage.datasets.reader import Dataset
from tidetune.storage.exports import WEIGHTS


@dataclass(frozen=True)
class ExportedSearch:
    dataset: Dataset
    results: tidetune.Results
    store: Path
    directory: Path
    summary: dict

    def load_model(self, **options):
        return tidetune.load(self.directory, task=self.summary["model"], **options)

    @property
    def test_rows(self):
        return next(self.dataset.iter_tables("test"))


def export_one_trial(directory, model, dataset, epochs, **params):
    spec = {"name": "one", "model": model, "data": dataset.uri, "confirm": False}
    spec |= {"space": params, "baseline": params, "budget": {"trials": 1, "epochs": epochs}}
    results = search_in_process(spec, dataset, directory / "store")
    summary = results.export(directory / "export")
    return ExportedSearch(dataset, results, directory / "store", directory / "export", summary)


def build_variant(model, device="cpu", bf16=False, **params):
    """Rebuild `model` with `params`, new weights and non-trivial BatchNorm statistics to fold."""
    params = model.settings | params
    torch.manual_seed(0)
    module = model.task.build(params)
    for name, buffer in module.named_buffers():
        if "running_" in name:
            buffer += 0.2 * torch.rand_like(buffer)
    files = {WEIGHTS: safetensors.torch.save(module.state_dict())}
    files |= model.adapter.get_extra_files(params)
    export = replace(model.export, settings=params)
    return tidetune.Model(export, files, type(model.task), torch.device(device), bf16)
