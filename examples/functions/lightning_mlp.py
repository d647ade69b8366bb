"""A Lightning script: an MLP on scikit-learn's digits."""

import lightning as L
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tidetune.integrations.lightning import ReportCallback


class Classifier(L.LightningModule):
    def __init__(self, width, lr):
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10))

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.layers(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("accuracy", (self.layers(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.hparams.lr)


def create_loaders():
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    return [
        DataLoader(TensorDataset(images[rows].float() / 16, labels[rows]), batch_size=128)
        for rows in (slice(1200), slice(1200, None))
    ]


def train_model(params, trial):
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    callback = ReportCallback(trial)
    trainer = L.Trainer(max_epochs=trial.max_epochs, callbacks=[callback], **options)
    trainer.fit(Classifier(**params), *create_loaders(), ckpt_path=callback.resume_path)
