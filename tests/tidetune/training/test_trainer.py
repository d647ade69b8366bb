import math

import numpy as np
import pytest
import torch

from tests.toys import Blobs
from tidetune.core.task_loader import apply_task_defaults, get_default_params
from tidetune.training.data_loader import DataLoader
from tidetune.training.devices import seed_everything
from tidetune.training.local_runner import LocalRunner
from tidetune.training.shard_cache import ShardCache

CPU = torch.device("cpu")
PARAMS = {"width": 16, "lr": 0.02, "clip": 0.5, "warmup_epochs": 1, "batch_size": 50}
cpu_only = pytest.mark.skipif(torch.cuda.is_available(), reason="exact on a CPU only")


def train_reference(dataset, params, epochs, seed):
    """A plain PyTorch training loop with the same seeds as `Trainer`."""
    task = apply_task_defaults(Blobs)(dataset.info)
    shards = [task.decode(table) for table in dataset.iter_tables("train")]
    x, y = (torch.tensor(np.concatenate([s[name] for s in shards])) for name in ("x", "label"))
    seed_everything(seed, 0)
    model = task.build(params)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=params["weight_decay"])
    sample_count = 0
    for epoch in range(epochs):
        order = seed_everything(seed, epoch + 1).permutation(len(x))
        for rows in torch.tensor(order).split(params["batch_size"]):
            cosine = (1 + math.cos(math.pi * sample_count / (epochs * len(x)))) / 2
            sample_count += len(rows)
            optimizer.param_groups[0]["lr"] = params["lr"] * min(1, sample_count / len(x)) * cosine
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model({"x": x[rows]}), y[rows]).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), params["clip"])
            optimizer.step()
    return model.state_dict()


def run_training(runner, params, epochs=3, seed=7):
    trainer = runner.create_trainer(params, epochs, seed)
    for _ in range(epochs):
        trainer.run_epoch()
    return trainer


def drop_redundant_bias(weights):
    """Batch norm cancels the preceding bias, so that bias's gradient is only rounding noise."""
    return {
        name: value for name, value in weights.items() if name not in ("0.bias", "1.running_mean")
    }


@cpu_only
def test_trainer_matches_reference_loop(blobs):
    expected = train_reference(
        blobs, get_default_params(apply_task_defaults(Blobs)) | PARAMS, epochs=3, seed=7
    )
    actual = run_training(LocalRunner(Blobs, blobs), PARAMS).evaluator.copy_weights()
    torch.testing.assert_close(*map(drop_redundant_bias, (actual, expected)), atol=1e-5, rtol=1e-4)


@pytest.mark.gpu
def test_cuda_graph_matches_eager_training(blobs):
    eager = type("Eager", (Blobs,), {"static_step": False})
    runs = [
        run_training(LocalRunner(task, blobs), PARAMS | {"dropout": 0.0}) for task in (Blobs, eager)
    ]
    weights = [drop_redundant_bias(run.evaluator.copy_weights()) for run in runs]
    torch.testing.assert_close(*weights, atol=1e-3, rtol=1e-2)


@pytest.mark.gpu
def test_train_epoch_has_no_host_synchronization(blobs):
    trainer = LocalRunner(Blobs, blobs).create_trainer(PARAMS, epochs=2)
    trainer.run_epoch()
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = trainer.train_epoch()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.is_cuda


@cpu_only
def test_restored_trainer_reproduces_final_weights(blobs):
    runner = LocalRunner(Blobs, blobs)
    first = runner.create_trainer(PARAMS, 3, seed=7)
    first.run_epoch()
    run_training(runner, {"width": 3}, seed=1)  # an unrelated run advances the global RNGs
    second = runner.create_trainer(PARAMS, 3, seed=7)
    second.load_state(first.dump_state())
    second.run_epoch(), second.run_epoch()
    expected = run_training(runner, PARAMS)
    torch.testing.assert_close(
        second.evaluator.copy_weights(), expected.evaluator.copy_weights(), atol=0, rtol=0
    )
    assert second.best.metrics == expected.best.metrics


def test_best_epoch_weights_are_restored(blobs):
    class PeakScoreTask(Blobs):
        scores = iter([0.2, 0.9, 0.3])

        def score(self, outputs, rows, fitted):
            return {"accuracy": next(self.scores)}

    trainer, weights = LocalRunner(PeakScoreTask, blobs).create_trainer(PARAMS, 3), []
    for _ in range(3):
        trainer.run_epoch()
        weights.append(trainer.evaluator.copy_weights())
    assert trainer.restore_best_epoch().epoch == 2
    torch.testing.assert_close(trainer.evaluator.copy_weights(), weights[1])


@pytest.mark.parametrize("fraction", [1, 0.5, 0.25, 0.01])
def test_loader_yields_each_row_once_within_memory_limit(blobs, fraction):
    source = ShardCache(apply_task_defaults(Blobs)(blobs.info), blobs)
    sizes = [stats.nbytes for stats in source.get_stats(blobs.get_shards(["train"]), ())]
    loader = DataLoader(source, blobs, ["train"], (), CPU, fraction * sum(sizes))
    expected = sorted(
        row for table in blobs.iter_tables("train") for row in table["id"].to_pylist()
    )
    orders = []
    for epoch in range(2):
        batches = list(loader.iter_batches(7, np.random.default_rng(epoch)))
        orders.append(torch.cat([batch["id"] for batch in batches]).tolist())
        assert sorted(orders[-1]) == expected
        assert min(len(batch["id"]) for batch in batches) > 1
    assert orders[0] != orders[1]
    max_block_bytes = max(
        sum(c.nbytes for c in block.values()) for block in loader._iter_blocks(None)
    )
    assert fraction == 1 or max_block_bytes <= max(fraction * sum(sizes) / 2, *sizes)


def test_mutating_batch_does_not_modify_cached_data(blobs):
    loader = LocalRunner(Blobs, blobs).loaders.get_loader(["train"], ())
    next(loader.iter_batches(1000))["x"].zero_()
    assert next(loader.iter_batches(1000))["x"].abs().min() > 0


def test_view_is_cached_per_view_settings_value(blobs):
    view_calls = []

    class ViewTask(Blobs):
        view_settings = ("width",)

        def view(self, arrays, params, training):
            view_calls.append(params)
            return arrays | {"x": arrays["x"] * 2}

    runner = LocalRunner(ViewTask, blobs)
    for params in ({"width": 2}, {"width": 3}, {"width": 2, "lr": 0.1}):
        run_training(runner, params, epochs=1)
    shards = len(blobs.get_shards(["train", "rank", "confirm"]))
    assert view_calls == [{"width": 2}] * shards + [{"width": 3}] * shards
