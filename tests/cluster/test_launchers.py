"""Preflight checks and code packaging before job submission."""

import io
import zipfile

import pytest

from tidetune.api.config_loader import load_config
from tidetune.api.preflight import build_checks
from tidetune.cluster.launchers.code_bundle import build_code_bundle
from tidetune.cluster.launchers.ray_jobs import JobsApi
from tidetune.core.errors import InputError
from tidetune.core.task_loader import TaskSource
from tidetune.storage.record.repository import RecordRepository


class StubJobsApi(JobsApi):
    """A stub cluster with only a head node of `node_type`."""

    def __init__(self, node_type):
        super().__init__("127.0.0.1:1")
        self.node_type = node_type

    def _send_request(self, method, path, **options):
        nodes = [{"state": "ALIVE", "resources_total": {"CPU": 4}}]
        status = {"autoscalerReport": {"activeNodes": {self.node_type: 1}}}
        return {"data": {"result": {"result": nodes}, "clusterStatus": status}}


def test_missing_gpu_is_rejected_only_without_autoscaler(tmp_path):
    records = RecordRepository(tmp_path)
    config = load_config("maft", records, overrides=["resources.gpus=1"])
    assert (
        "autoscaler" in build_checks(records, config, None, StubJobsApi("headgroup"))["resources"]()
    )
    with pytest.raises(InputError, match="has no GPU"):
        build_checks(records, config, None, StubJobsApi("node" + "Ab" * 28))["resources"]()


@pytest.mark.parametrize("address", ["ray://127.0.0.1:1", "http://me:hunter2@127.0.0.1:1"])
def test_jobs_api_rejects_non_http_or_credentialed_address(address):
    with pytest.raises(InputError, match="Jobs API") as raised:
        JobsApi(address)
    assert "hunter2" not in str(raised.value)


def test_bundle_includes_only_imported_task_source(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    files = {
        "shipped_lab/task.py": "from tests.toys import Blobs\ndef later():\n    import shipped_net",
        "shipped_lab/keys.env": "",
        "shipped_net.py": "",
        "private_settings.py": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    TaskSource("shipped_lab.task:Blobs").load_class()
    names = zipfile.ZipFile(io.BytesIO(build_code_bundle("shipped_lab.task"))).namelist()
    assert {"tidetune/cli/job_entrypoint.py", "tidetune/storage/record/migrations/env.py"} < set(
        names
    )
    task_files = [name for name in names if not name.startswith("tidetune/")]
    assert task_files == ["shipped_lab/task.py", "shipped_net.py"]
