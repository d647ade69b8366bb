"""Data-parallel training on the search's `data`, with a verdict on held-out groups.

Run this file to write digits.parquet, and then `tidetune search distributed_mlp.yaml`.
"""

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import tidetune


def build_model(params):
    return nn.Sequential(nn.Linear(64, params["width"]), nn.ReLU(), nn.Linear(params["width"], 10))


def is_correct(model, split):
    images, labels = split.to_torch("pixels", "label").tensors
    return model(images.to(next(model.parameters()).device)).argmax(1).cpu() == labels


def evaluate_checkpoint(params, directory, split):
    model = build_model(params)
    model.load_state_dict(torch.load(directory / "model.pt", map_location="cpu"))
    return {"accuracy": is_correct(model, split)}


@tidetune.add_evaluator(evaluate_checkpoint)
def train_model(params, trial):
    device = "cuda" if torch.cuda.is_available() else "cpu"  # each rank's own GPU
    model = build_model(params).to(device)
    if trial.resume_directory:
        model.load_state_dict(torch.load(trial.resume_directory / "model.pt", map_location=device))
    parallel_model = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=params["lr"])
    rows = trial.get_split("train").to_torch("pixels", "label")
    sampler = DistributedSampler(rows, seed=trial.seed)
    for epoch in range(trial.start_epoch, trial.max_epochs):
        sampler.set_epoch(epoch)
        for images, labels in DataLoader(rows, batch_size=32, sampler=sampler):
            optimizer.zero_grad()
            outputs = parallel_model(images.to(device))
            nn.functional.cross_entropy(outputs, labels.to(device)).backward()
            optimizer.step()
        trial.report(
            {"accuracy": is_correct(model, trial.get_split("validation")).float().mean()},
            checkpoint=lambda directory: torch.save(model.state_dict(), directory / "model.pt"),
        )


if __name__ == "__main__":
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    pq.write_table(pa.table({"pixels": list(images / 16), "label": labels}), "digits.parquet")
