"""`check` fails where the search would, and names the task's file and line."""

import inspect
from typing import ClassVar

import numpy as np
import pytest

from tests.runners import build_blob_config, invoke_cli, write_search_file
from tests.toys import Blobs
from tidetune.api.config_loader import load_config, load_recorded_config
from tidetune.core.errors import InputError, TaskError
from tidetune.core.task_loader import apply_task_defaults
from tidetune.maritime.maft.task import MaftTask
from tidetune.storage.record.repository import RecordRepository
from tidetune.training.input_checks import wrap_task_errors

MEMBERS = [
    "__init__",
    "check",
    "decode",
    "view",
    "summarise",
    "build",
    "initialise",
    "loss",
    "fit",
    "score",
    "details",
]


class CheckedTask(Blobs):
    settings: ClassVar = Blobs.settings | {"cutoff": {"default": 0.5, "affects": ["recall"]}}
    metrics: ClassVar = {"accuracy": "max", "recall": "max"}


def raise_error(*_):
    raise ValueError("broken member")


@pytest.fixture
def run_check(blobs, tmp_path):
    def run(**overrides):
        content = build_blob_config(blobs, model=f"{__name__}:CheckedTask", **overrides)
        path = write_search_file(tmp_path / "s.yaml", content)
        return invoke_cli("check", path, "--json", "--no-estimate", "--store", tmp_path / "store")

    return run


@pytest.fixture
def patch_task(monkeypatch):
    task_class = apply_task_defaults(CheckedTask)
    return lambda name, value: monkeypatch.setattr(task_class, name, value)


@pytest.mark.parametrize("member", MEMBERS)
def test_exception_names_user_line(run_check, patch_task, blobs, member):
    patch_task(member, raise_error)
    message = run_check().expect_error()
    assert f"{__file__}, line {inspect.getsourcelines(raise_error)[1] + 1}" in message
    assert "ValueError: broken member" in message
    assert (blobs.uri in message) == (member == "decode")


@pytest.mark.parametrize(
    ("scores", "expected"),
    [({"hit_rate": 1}, "not return the objective accuracy"), ({"accuracy": np.nan}, "is nan")],
)
def test_unscorable_objective_is_rejected(run_check, patch_task, scores, expected):
    patch_task("score", lambda *_: scores)
    message = run_check().expect_error()
    assert expected in message
    assert __file__ in message


def test_exception_from_ray_actor_names_user_line(blobs, tmp_path):
    config = load_config(build_blob_config(blobs), RecordRepository(tmp_path))
    text = f'Traceback:\n  File "{tmp_path}/task.py", line 7, in view\nKeyError: 3'
    with pytest.raises(InputError) as caught, wrap_task_errors(config, blobs):
        error = TaskError("KeyError: 3")
        error.add_note(text)
        raise error
    assert f"in view ({tmp_path}/task.py, line 7): KeyError: 3\n" in str(caught.value)


def test_unscorable_confirmation_half_is_rejected(run_check, patch_task, blobs):
    confirm_id = blobs.read_shard(blobs.get_shards(["confirm"])[0])["id"][0].as_py()
    patch_task("targets", ("label", "id"))
    patch_task(
        "score", lambda _, __, rows, ___: {"accuracy": np.nan if confirm_id in rows["id"] else 1}
    )
    assert "that confirm trials" in run_check(confirm={"seeds": 2}).expect_error()


def test_space_is_rejected_only_if_every_sample_fails(run_check):
    assert run_check(space={"fault": ["raise", "none"]}).json["dry_run"]
    assert "With fault=raise" in run_check(space={"fault": "raise"}).expect_error()


def test_ineffective_hyperparameter_cannot_be_searched(run_check):
    assert "cutoff cannot affect" in run_check(space={"cutoff": [0.1, 0.9]}).expect_error()
    assert run_check(space={"cutoff": 0.1, "width": [2, 3]}).code == 0


def test_recorded_ineffective_hyperparameter_still_loads(tmp_path):
    content = {
        "model": "mfgcn",
        "objective": {"f1": "max"},
        "space": {"alarm_threshold": [0.1, 0.9]},
    }
    row = load_config(content, RecordRepository(tmp_path)).to_row(str(tmp_path))
    row.spec["objective"] = content["objective"] = {"ap": "max"}
    assert load_recorded_config(row).searched_names == ["alarm_threshold"]
    path = write_search_file(tmp_path / "s.yaml", content)
    assert "alarm_threshold cannot affect" in invoke_cli("check", path).expect_error()


def test_mixed_precision_is_opt_in():
    members = {
        name: getattr(Blobs, name)
        for name in ("settings", "metrics", "decode", "build", "loss", "score")
    }
    assert not apply_task_defaults(type("MinimalTask", (), members)).mixed_precision
    assert MaftTask.mixed_precision
