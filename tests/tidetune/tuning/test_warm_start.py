import pytest

from tests.runners import build_blob_config, invoke_cli, resume_in_process, search_in_process
from tidetune.api.config_loader import load_config
from tidetune.core.errors import InputError
from tidetune.storage.record.repository import RecordRepository


def test_source_is_tried_first_and_not_needed_to_resume(blobs, tmp_path):
    source = search_in_process(build_blob_config(blobs, name="old"), blobs, tmp_path)
    content = build_blob_config(blobs, warm_start=["old"], budget={"trials": 4})
    content["space"]["width"] = {"int": [2, 64]}
    trials = search_in_process(content, blobs, tmp_path).trials()
    best_score = max(trial["score"] for trial in source.trials())
    best_params = [trial["params"] for trial in source.trials() if trial["score"] == best_score]
    assert any(trials[1]["params"] == pytest.approx(params) for params in best_params)
    assert invoke_cli("delete", "old", "--yes", "--store", tmp_path).code == 0
    assert len(resume_in_process("toy", blobs, tmp_path, trials=6).trials()) == 6


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"warm_start": "absent"}, "absent"),
        ({"warm_start": "x", "sampler": "tpe"}, "cannot use it"),
    ],
)
def test_unusable_source_is_rejected(blobs, tmp_path, keys, cause):
    with pytest.raises(InputError, match=f"(?s)warm_start.*{cause}"):
        load_config(build_blob_config(blobs, **keys), RecordRepository(tmp_path))
