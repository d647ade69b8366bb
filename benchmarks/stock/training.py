"""A plain PyTorch loop, with tidetune's optimizer, schedule, precision and backend flags."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from importlib import import_module
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from benchmarks.harness.packing import Packing
from benchmarks.stock.data import PreparedData, prepare_data
from tidetune.training.devices import has_bf16, prepare_device
from tidetune.training.schedules import compute_learning_rate

Params = Mapping[str, Any]
_OPTIMIZERS = {"adamw": torch.optim.AdamW, "adam": torch.optim.Adam}
_EVAL_BATCH_SIZE = 128


class ActorContext:
    """State that a reused actor caches between trials: datasets, data loaders and their workers."""

    def __init__(self, prepared: PreparedData, packing: Packing) -> None:
        self.device, self._workers = prepare_device(packing.threads), packing.loaders
        # Import only `prepared.model`, as a user's script would.
        module = import_module(f"benchmarks.stock.{prepared.model}")
        self.recipe = getattr(module, f"{prepared.model.title()}Recipe")(prepared)
        self._loaders: dict[tuple[int, int], Any] = {}

    def get_loader(self, split: str, params: Params, **options: Any) -> Any:
        samples = self.recipe.get_dataset(split, params)
        batch_size = params["batch_size"] if split == "train" else _EVAL_BATCH_SIZE
        if (id(samples), batch_size) not in self._loaders:
            self._loaders[id(samples), batch_size] = self.recipe.loader_class(
                samples,
                batch_size,
                num_workers=self._workers,
                persistent_workers=self._workers > 0,
                multiprocessing_context="fork" if self._workers else None,
                pin_memory=self.device.type == "cuda",
                **options or {"shuffle": split == "train"},
            )
        return self._loaders[id(samples), batch_size]


class StockTrial:
    def __init__(self, context: ActorContext, params: Params, epochs: int, seed: int) -> None:
        self._context, self._params, self._epochs = context, params, epochs
        self._recipe, self._device = context.recipe, context.device
        torch.manual_seed(seed)
        self.model = self._recipe.build_model(params).to(self._device)
        self._optimizer = _OPTIMIZERS[params["optimizer"]](
            self.model.parameters(), weight_decay=params["weight_decay"], fused=True
        )
        self._bf16 = getattr(self._recipe.task, "mixed_precision", False) and has_bf16(self._device)
        self._sample_count, self._samples_seen = len(self._recipe.get_dataset("train", params)), 0

    def run_epoch(self) -> dict[str, float]:
        self.train_batches(self._context.get_loader("train", self._params))
        return self.run_validation()

    def train_batches(self, batches: Iterable[Any]) -> int:
        """Returns the number of samples."""
        self.model.train()
        initial_count = self._samples_seen
        for batch in self._move_to_device(batches):
            self._optimizer.zero_grad()
            outputs, loss = self._run_forward(batch)
            loss.backward()
            if clip := self._params["clip"]:
                torch.nn.utils.clip_grad_norm_(self.model.parameters(), clip, foreach=True)
            start, self._samples_seen = (
                self._samples_seen / self._sample_count,
                self._samples_seen + len(outputs),
            )
            lr = compute_learning_rate(
                self._params, self._epochs, start, self._samples_seen / self._sample_count
            )
            self._optimizer.param_groups[0]["lr"] = lr
            self._optimizer.step()
        return self._samples_seen - initial_count

    @torch.inference_mode()
    def run_validation(self) -> dict[str, float]:
        self.model.eval()
        batches = self._move_to_device(self._context.get_loader("validation", self._params))
        results = [self._run_forward(batch) for batch in batches]
        outputs = torch.cat([outputs for outputs, _ in results]).cpu().numpy()
        loss = float(sum(len(outputs) * loss for outputs, loss in results)) / len(outputs)
        scores = self._recipe.compute_scores(outputs, self._params)
        return {"loss": loss} | {name: float(value) for name, value in scores.items()}

    def _move_to_device(self, batches: Iterable[Any]) -> Iterator[dict[str, Tensor]]:
        for batch in map(self._recipe.get_tensors, batches):
            yield {
                name: tensor.to(self._device, non_blocking=True) for name, tensor in batch.items()
            }

    def _run_forward(self, batch: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        with torch.autocast(self._device.type, torch.bfloat16, self._bf16):
            outputs = self.model(batch).float()
        return outputs, self._recipe.task.loss(outputs, batch, self._params)


def create_training_step(location: str, params: Params, packing: Packing) -> Callable[[], float]:
    """A `StepFactory` that counts samples. The sampler is unbounded, so there is no epoch end."""
    context = ActorContext(prepare_data(location, params), packing)
    trial = StockTrial(context, params, epochs=10**6, seed=0)
    samples = context.recipe.get_dataset("train", params)
    sampler = torch.utils.data.RandomSampler(samples, num_samples=10**9)
    batches = iter(context.get_loader("train", params, sampler=sampler))
    on_gpu = context.device.type == "cuda"

    def run_step() -> float:
        # Synchronize only every 16 batches, so that the host can queue work ahead of the GPU.
        sample_count = trial.train_batches(islice(batches, 16 if on_gpu else 1))
        if on_gpu:
            torch.cuda.synchronize()
        return sample_count

    return run_step
