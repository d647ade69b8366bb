import pytest
import torch

from tests.runners import SimulatedCrash, invoke_cli, resume_in_process, search_in_process
from tidetune.cluster.runtime.gpu_packing import MemoryFootprint, select_trial_count
from tidetune.core import messages
from tidetune.maritime.maft.generate import generate_dataset
from tidetune.maritime.maft.task import MaftTask
from tidetune.training.local_runner import LocalRunner

SMALL = {"sensors": "aerial+ais", "pretrained": False, "layers": 1, "width": 16, "heads": 2}


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return generate_dataset(tmp_path_factory.mktemp("scenes"), groups=20, image_size=32, workers=1)


def test_encoders_and_head_match_full_model(scenes):
    runner = LocalRunner(MaftTask, scenes)
    trainer = runner.create_trainer(SMALL, epochs=1)
    model, params = trainer.evaluator.model.eval(), trainer.evaluator.params
    encoders, head = runner.task.build_encoders(params), runner.task.build_head(params)
    weights = model.state_dict()
    assert not encoders.load_state_dict(weights, strict=False).missing_keys
    missing_keys = head.load_state_dict(weights, strict=False).missing_keys
    assert missing_keys == ["encoders.aerial.layers.0.mean", "encoders.aerial.layers.0.scale"]
    batch = next(trainer.train_loader.iter_batches(6))
    batch["present"][::2, 0] = False
    device = batch["present"].device
    outputs = head.to(device).eval()(encoders.to(device).eval()(batch))
    torch.testing.assert_close(outputs, model(batch), atol=1e-4, rtol=1e-3)


def test_diverged_member_does_not_affect_cohort(scenes):
    class NanLossTask(MaftTask):
        def loss(self, outputs, batch, params):
            scale = float("nan") if params["width"] == 8 else 1
            return scale * super().loss(outputs, batch, params)

    members = [SMALL, SMALL | {"width": 8}, SMALL | {"layers": 2}]
    first, diverged, third = LocalRunner(NanLossTask, scenes).screen_cohort(members, epochs=2)
    assert diverged is None
    assert 0 < first["loss"] < 5 and 0 < third["loss"] < 5


def test_screening_nominates_trials_and_resumes_without_repeats(scenes, tmp_path):
    space = SMALL | {"layers": {"int": [1, 3]}, "width": [8, 16, 32], "lr": {"log": [1e-4, 1e-2]}}
    content = {
        "name": "s",
        "model": "maft",
        "space": space,
        "baseline": {"layers": 1, "width": 64},
        "budget": {"trials": 3, "epochs": 1},
        "screen": {"candidates": 7, "cohort": 4, "nominate": 2},
        "confirm": False,
    }
    cohorts = []

    def crash_second_cohort(attempt, result):
        if isinstance(attempt.run, messages.CohortSpec):
            cohorts.append(attempt.run.cohort)
            if cohorts == [0, 1]:
                raise SimulatedCrash
        return result

    with pytest.raises(SimulatedCrash):
        search_in_process(content, scenes, tmp_path, intercept=crash_second_cohort)
    results = resume_in_process("s", scenes, tmp_path, intercept=crash_second_cohort)
    screened = results.get_screened_candidates()
    assert (cohorts, len(screened)) == ([0, 1, 1], 7)
    learning_rates = {(entry["cohort"], entry["params"]["lr"]) for entry in screened}
    assert len(learning_rates) == 2 and (0, 5e-4) in learning_rates
    scores = [entry["screened_metrics"]["macro_f1"] for entry in screened]
    assert scores == sorted(scores, reverse=True)
    assert [trial["params"] for trial in results.trials()[1:]] == [
        e["params"] for e in screened[:2]
    ]
    assert results.replay(1)["same"] or torch.cuda.is_available()
    assert "screened macro_f1" in invoke_cli("trials", "s", "--screened", "--store", tmp_path).out


def test_trials_run_beside_cohorts_and_leave_budget_for_nominees(scenes, tmp_path):
    content = {
        "model": "maft",
        "space": SMALL | {"layers": 1, "width": [8, 16], "dropout": {"float": [0, 0.5]}},
        "baseline": {"layers": 1, "width": 64},
        "budget": {"trials": 3, "epochs": 1},
        "screen": {"candidates": 2, "cohort": 2, "nominate": 1, "epochs": 2},
        "confirm": False,
    }
    labels = []

    def record_label(attempt, result):
        labels.append(getattr(attempt.run, "number", type(attempt.run).__name__))
        return result

    results = search_in_process(content, scenes, tmp_path, slots=4, intercept=record_label)
    assert labels == ["CohortSpec", 0, 1, "CohortSpec", 2, "HoldoutSpec"]
    assert results.trials()[2]["params"] == results.get_screened_candidates()[0]["params"]


@pytest.mark.parametrize(
    ("arguments", "candidates"),
    [
        (["maft"], 0),
        (["maft", "--set", "screen=true"], 24),
        (["maft", "--set", "stopping=false"], 24),
        (["maft", "--set", "stopping=false", "--trials", 8], 0),
        (["maft-quick", "--set", "stopping=false", "--trials", 24], 0),
        (["mfgcn", "--set", "stopping=false"], 0),
    ],
)
def test_screening_default_requires_large_search_and_trainable_encoders(arguments, candidates):
    assert invoke_cli("check", *arguments, "--json").json["screened"] == candidates


@pytest.mark.parametrize(
    ("max_count", "required", "saturated_at", "count"),
    [(8, 1, 99, 8), (8, 1, 2, 2), (8, 1, 1, 1), (3, 1, 99, 2), (8, 15, 99, 4), (8, 99, 99, 1)],
)
def test_trials_per_gpu_is_bounded_by_memory_and_throughput(
    max_count, required, saturated_at, count
):
    assert (
        select_trial_count(max_count, MemoryFootprint(required, 80), lambda n: min(n, saturated_at))
        == count
    )
