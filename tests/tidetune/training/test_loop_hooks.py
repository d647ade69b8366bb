"""The built-in optimizers, gradient accumulation, and a task's optional training members."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler

from tests.tidetune.training.test_trainer import cpu_only, run_training
from tests.toys import Blobs
from tidetune.core.errors import InputError
from tidetune.training.local_runner import LocalRunner
from tidetune.training.optimizers import FusedOptimizer

PARAMS = {"width": 8, "lr": 0.02, "batch_size": 50}
SAMPLE_COUNT = 480


def define_task(base=Blobs, **members):
    return type("HookTask", (base,), members)


class LinearBlobs(Blobs):
    """Has no batch norm or dropout, so a gradient does not depend on how batches are split."""

    def build(self, settings):
        model = super().build(settings)
        model[1] = model[3] = torch.nn.Identity()
        return model


class CountingOptimizer(torch.optim.Optimizer):
    """Keeps Python numbers in its state and in its groups."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr, "step_count": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["step_count"] += 1
            for parameter in group["params"]:
                state = self.state[parameter]
                state["norm"] = state.get("norm", 1.0) + parameter.grad.norm().item()
                parameter -= group["lr"] * parameter.grad / state["norm"] / group["step_count"]


def add_noise(self, batch, settings):
    return batch | {"x": batch["x"] + 0.1 * torch.randn_like(batch["x"]) * np.random.rand()}


def count_classes(self, samples):
    return {"counts": np.bincount(samples["label"], minlength=2)}


def favor_class_one(self, rows, settings, summary):
    """Class 1 has 90% of the weight."""
    return (np.array([0.1, 0.9]) / summary["counts"])[rows["label"]]


def record_batches(dataset, members, epochs, **options):
    """Return each epoch's training batches, concatenated."""
    batches = []
    task = define_task(augment_batch=lambda _, batch, __: batches.append(batch) or batch, **members)
    trainer = LocalRunner(task, dataset, **options).create_trainer(PARAMS, epochs)
    results = []
    for _ in range(epochs):
        trainer.train_epoch()
        results.append({name: torch.cat([batch[name] for batch in batches]) for name in batches[0]})
        batches.clear()
    return results


def build_grouped_optimizer(self, model, settings):
    groups = [{"params": model[0].parameters(), "lr": 0.001}, {"params": model[4].parameters()}]
    return torch.optim.NAdam(groups, lr=settings["lr"])


def build_one_cycle(self, optimizer, settings, step_count):
    return lr_scheduler.OneCycleLR(optimizer, settings["lr"], total_steps=step_count)


def record_learning_rates(task, dataset, params, epochs, **options):
    """Return the rate of each parameter group, at each optimizer step."""
    trainer = LocalRunner(task, dataset, **options).create_trainer(params, epochs)
    rates = []
    trainer._optimizer.register_step_pre_hook(
        lambda optimizer, *_: rates.append([float(group["lr"]) for group in optimizer.param_groups])
    )
    for _ in range(epochs):
        trainer.run_epoch()
    return np.array(rates)


@pytest.mark.parametrize(
    ("name", "reference", "options"),
    [
        ("adam", torch.optim.Adam, {}),
        ("adamw", torch.optim.AdamW, {}),
        ("sgd", torch.optim.SGD, {"momentum": 0.8}),
        ("sgd", torch.optim.SGD, {"momentum": 0.0}),
    ],
)
def test_fused_optimizer_matches_torch(name, reference, options):
    options = options | {"lr": 0.1, "weight_decay": 0.2}
    results = []
    for create_optimizer in (
        lambda parameters: FusedOptimizer(parameters, options | {"optimizer": name}),
        lambda parameters: reference(parameters, **options),
    ):
        torch.manual_seed(0)
        parameters = [
            torch.randn(5, 3, dtype=dtype, requires_grad=True)
            for dtype in (torch.float32, torch.float64, torch.float32)
        ]
        optimizer = create_optimizer(parameters)
        for step in range(5):
            optimizer.zero_grad()
            # The last parameter has a gradient only in odd steps.
            sum(value.sin().sum() for value in parameters[: 2 + step % 2]).backward()
            optimizer.step()
        results.append(parameters)
    torch.testing.assert_close(*results)


def test_training_does_not_import_the_compiler(blobs):
    script = """
import sys
from tests.toys import Blobs
from tidetune.storage.datasets.reader import open_dataset
from tidetune.training.local_runner import LocalRunner

trainer = LocalRunner(Blobs, open_dataset(sys.argv[1])).create_trainer({"clip": 1.0}, 2)
trainer.run_epoch()
trainer.load_state(trainer.dump_state())
print(trainer.epoch, "torch._dynamo" in sys.modules)
"""
    output = subprocess.check_output([sys.executable, "-c", script, blobs.uri], text=True)
    assert output.split() == ["1", "False"]


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_accumulation_matches_a_larger_batch(blobs, optimizer):
    # The last step of each epoch accumulates batches of 25, 25, 25 and 5 samples.
    runner = LocalRunner(LinearBlobs, blobs)
    params = PARAMS | {"optimizer": optimizer, "clip": 0.1, "warmup_epochs": 1}
    large, accumulated = (
        run_training(runner, params | {"batch_size": 100 // count, "accumulation_steps": count})
        for count in (1, 4)
    )
    assert large.train_loader.sample_count == SAMPLE_COUNT
    torch.testing.assert_close(accumulated.evaluator.copy_weights(), large.evaluator.copy_weights())
    assert accumulated.best.metrics == pytest.approx(large.best.metrics, rel=1e-5)


RESUME_CASES = {
    "sgd": ({}, {"optimizer": "sgd", "momentum": 0.8, "accumulation_steps": 2}),
    "augmentation": ({"augment_batch": add_noise}, {}),
    "weights": ({"summarise": count_classes, "compute_sample_weights": favor_class_one}, {}),
    "groups": ({"build_optimizer": build_grouped_optimizer}, {"warmup_epochs": 3}),
    "python-state": (
        {"build_optimizer": lambda _, model, settings: CountingOptimizer(model.parameters(), 0.5)},
        {},
    ),
    "one-cycle-adam": ({"build_scheduler": build_one_cycle, "scheduler_interval": "step"}, {}),
    "one-cycle-sgd": (
        {"build_scheduler": build_one_cycle, "scheduler_interval": "step"},
        {"optimizer": "sgd"},
    ),
    "multi-step": (
        {"build_scheduler": lambda _, optimizer, *__: lr_scheduler.MultiStepLR(optimizer, [1, 3])},
        {},
    ),
    "plateau": (
        {
            "build_scheduler": lambda _, optimizer, *__: lr_scheduler.ReduceLROnPlateau(
                optimizer, factor=0.5, patience=1, threshold=0.9
            )
        },
        {},
    ),
}


@cpu_only
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("case", RESUME_CASES)
def test_option_changes_training_and_resumes_exactly(blobs, case):
    members, overrides = RESUME_CASES[case]
    runner, params = LocalRunner(define_task(**members), blobs), PARAMS | overrides
    expected = run_training(runner, params, epochs=4).evaluator.copy_weights()
    state = None
    for _ in range(4):
        trainer = runner.create_trainer(params, 4, seed=7)
        if state:
            trainer.load_state(state)
        trainer.run_epoch()
        state = trainer.dump_state()
    torch.testing.assert_close(trainer.evaluator.copy_weights(), expected, atol=0, rtol=0)
    default = run_training(LocalRunner(Blobs, blobs), PARAMS, epochs=4).evaluator.copy_weights()
    assert not torch.allclose(default["4.weight"], expected["4.weight"], atol=1e-3)


def test_builtin_schedule_scales_each_parameter_group(blobs):
    task = define_task(build_optimizer=build_grouped_optimizer)
    rates = record_learning_rates(task, blobs, PARAMS | {"batch_size": 240}, epochs=2)
    cosine = (1 + np.cos(np.pi * np.arange(4) / 4)) / 2
    np.testing.assert_allclose(rates, np.outer(cosine, [0.001, 0.02]))


@pytest.mark.parametrize(
    ("interval", "exponents"), [("epoch", [0, 0, 0, 1, 1, 1]), ("step", [0, 1, 2, 3, 4, 5])]
)
def test_scheduler_steps_once_per_interval(blobs, interval, exponents):
    def build_scheduler(self, optimizer, settings, step_count):
        assert step_count == exponents[-1] + 1
        return lr_scheduler.ExponentialLR(optimizer, 0.5)

    task = define_task(build_scheduler=build_scheduler, scheduler_interval=interval)
    rates = record_learning_rates(task, blobs, PARAMS | {"accumulation_steps": 4}, epochs=2)
    np.testing.assert_allclose(rates[:, 0], 0.02 * 0.5 ** np.array(exponents))


def test_scheduler_stays_within_step_count_on_streamed_data(blobs):
    """`OneCycleLR` raises beyond `total_steps`, and every streamed block adds a partial batch."""
    task = define_task(build_scheduler=build_one_cycle, scheduler_interval="step")
    rates = record_learning_rates(task, blobs, PARAMS, epochs=2, memory_limit=4000)
    assert len(rates) > 10
    assert rates[-1] < rates[0] < rates.max()


def test_class_weights_set_the_class_frequencies(blobs):
    members = {"summarise": count_classes, "compute_sample_weights": favor_class_one}
    first, second = record_batches(blobs, members, epochs=2)
    for samples in (first, second):
        assert len(samples["label"]) == SAMPLE_COUNT
        assert samples["label"].float().mean() == pytest.approx(0.9, abs=0.05)
    assert not torch.equal(first["id"], second["id"])


@pytest.mark.parametrize("memory_limit", [float("inf"), 8000], ids=["resident", "streamed"])
def test_weights_apply_across_shards(blobs, memory_limit):
    """Row IDs ascend through the shards, so weighting within each block would fail."""
    ids = np.concatenate([table["id"].to_numpy() for table in blobs.iter_tables("train")])
    edges = np.quantile(ids, [1 / 3, 2 / 3])
    members = {
        "targets": ("label", "id"),
        "compute_sample_weights": lambda _, rows, *__: np.array([1, 0, 3])[
            np.digitize(rows["id"], edges)
        ],
    }
    epochs = record_batches(blobs, members, epochs=5, memory_limit=memory_limit)
    sampled_ids = np.concatenate([samples["id"] for samples in epochs])
    counts = np.bincount(np.digitize(sampled_ids, edges))
    assert counts[1] == 0
    assert counts / (5 * SAMPLE_COUNT) == pytest.approx([0.25, 0, 0.75], abs=0.03)


def test_augmentation_reaches_the_loss_in_training_only(blobs):
    def flip_labels(self, batch, settings):
        batch["label"] = 1 - batch["label"]
        return batch

    trainer = LocalRunner(define_task(augment_batch=flip_labels), blobs).create_trainer(
        PARAMS | {"width": 32}, 8
    )
    assert [trainer.run_epoch()["accuracy"] for _ in range(8)][-1] < 0.3


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"scheduler_interval": "batch"}, "scheduler_interval is 'batch'"),
        ({"build_optimizer": lambda *_: [1]}, "build_optimizer returned list"),
        ({"settings": Blobs.settings | {"optimizer": "lion"}}, "'lion' is not built in"),
        ({"compute_sample_weights": lambda *_: [1, 2]}, r"shape \(2,\) for 480 rows"),
        ({"compute_sample_weights": lambda _, rows, *__: rows["label"] - 1}, "returned -1.0"),
        ({"compute_sample_weights": lambda _, rows, *__: rows["label"] * np.nan}, "returned nan"),
        ({"compute_sample_weights": lambda _, rows, *__: rows["label"] * 0}, "0 for every"),
        ({"augment_batch": lambda *_: None}, "augment_batch returned NoneType"),
    ],
)
def test_invalid_member_is_named(blobs, members, message):
    with pytest.raises(InputError, match=message):
        run_training(LocalRunner(define_task(**members), blobs), PARAMS, epochs=1)
