"""Reports a Lightning Trainer's epochs from inside a training function."""

from pathlib import Path
from typing import TYPE_CHECKING

from tidetune.core.utils.optional_imports import import_optional
from tidetune.training.functions.trial import Trial

if TYPE_CHECKING:
    from lightning import pytorch as pl
else:
    pl = import_optional("lightning.pytorch", "lightning", "The Lightning callback")

CHECKPOINT_NAME = "checkpoint.ckpt"


class ReportCallback(pl.Callback):
    """Reports every logged scalar after each epoch, which lets the search prune the trial.

    Pass `max_epochs=trial.max_epochs` to the Trainer, and `ckpt_path=callback.resume_path` to
    `fit`. The objective must be logged in every epoch.
    """

    def __init__(self, trial: Trial) -> None:
        self._trial = trial

    @property
    def resume_path(self) -> Path | None:
        directory = self._trial.resume_directory
        return directory and directory / CHECKPOINT_NAME

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Lightning calls this after the epoch's validation."""
        self._trial.report(
            {name: value for name, value in trainer.callback_metrics.items() if value.numel() == 1},
            checkpoint=lambda directory: trainer.save_checkpoint(directory / CHECKPOINT_NAME),
        )
