import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import tomllib
from contextlib import suppress
from importlib.resources import files
from pathlib import Path

import boto3
import jsonschema
import psutil
import pytest
from packaging.requirements import Requirement
from ruamel.yaml import YAML

from tests import servers
from tidetune.core.errors import ConflictError, InputError
from tidetune.storage.stores import check_writable, open_store

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "cluster" / "deploy"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def load_yaml_documents(name):
    return list(YAML(typ="safe").load_all(DEPLOY / name))


def test_aws_config_matches_ray_schema_and_has_no_public_ip():
    (config,) = load_yaml_documents("aws.yaml")
    jsonschema.validate(
        config, json.loads((files("ray") / "autoscaler/ray-schema.json").read_text())
    )
    for node_type in config["available_node_types"].values():
        (interface,) = node_type["node_config"]["NetworkInterfaces"]
        assert interface["Groups"]
        assert interface["AssociatePublicIpAddress"] is False
        assert "IamInstanceProfile" in node_type["node_config"]


def test_kuberay_config_restricts_ingress_and_injects_credentials():
    cluster, network = load_yaml_documents("kuberay.yaml")
    head, (workers,) = cluster["spec"]["headGroupSpec"], cluster["spec"]["workerGroupSpecs"]
    assert cluster["spec"]["authOptions"] == {"mode": "token"}
    assert head["serviceType"] == "ClusterIP"
    cluster_pods = {"matchLabels": {"ray.io/cluster": cluster["metadata"]["name"]}}
    assert network["spec"]["podSelector"] == cluster_pods
    assert network["spec"]["ingress"] == [{"from": [{"podSelector": cluster_pods}]}]
    for group in (head, workers):
        (container,) = group["template"]["spec"]["containers"]
        assert container["envFrom"] == [{"secretRef": {"name": "tidetune-credentials"}}]


def test_image_includes_all_packages_and_matching_ray_version():
    ray_version = load_yaml_documents("kuberay.yaml")[0]["spec"]["rayVersion"]
    assert f"ARG RAY_VERSION={ray_version}\n" in (DEPLOY / "Dockerfile").read_text()
    requirements = map(Requirement, PROJECT["project"]["dependencies"])
    assert ray_version in next(item for item in requirements if item.name == "ray").specifier
    directories = [
        "tidetune",
        *(path.name for path in ROOT.glob("tidetune/*") if path.is_symlink()),
    ]
    assert {f"!{path}" for path in directories} <= set((ROOT / ".dockerignore").read_text().split())


@pytest.fixture
def restricted_bucket(bucket, minio, monkeypatch):
    """A bucket with a dataset and an unrelated object, accessed with the policy's permissions."""
    for key in ("datasets/harbour/manifest.json", "private/accounts"):
        open_store(bucket).put(key, b"content")
    text = (DEPLOY / "bucket-policy.json").read_text()
    policy = json.loads(text.replace("BUCKET", bucket.removeprefix("s3://")))
    for statement in policy["Statement"]:
        del statement["Principal"]  # MinIO attaches policies to users and sessions, not to roles
    credentials = (
        boto3.Session()
        .client("sts", endpoint_url=minio.url)
        .assume_role(
            RoleArn="arn:aws:iam::000000000000:role/tidetune-worker",
            RoleSessionName="tidetune",
            Policy=json.dumps(policy),
        )["Credentials"]
    )
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", credentials["AccessKeyId"])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", credentials["SecretAccessKey"])
    monkeypatch.setenv("AWS_SESSION_TOKEN", credentials["SessionToken"])
    return bucket


def test_bucket_policy_allows_store_operations(restricted_bucket):
    runs = open_store(f"{restricted_bucket}/runs")
    check_writable(runs)
    tag = runs.compare_and_swap("searches/a/record", b"first", None)
    runs.compare_and_swap("searches/a/record", b"second", tag)
    with pytest.raises(ConflictError):
        runs.put("searches/a/record", b"third", exclusive=True)
    assert (runs.list_directories("searches"), runs.list_sizes()) == (
        ["a"],
        {"searches/a/record": 6},
    )
    runs.delete("searches/a/record")
    with pytest.raises(FileNotFoundError):
        runs.get("searches/a/record")
    dataset = open_store(f"{restricted_bucket}/datasets/harbour")
    assert [dataset.get(key) for key in dataset.list_sizes()] == [b"content"]


def test_bucket_policy_denies_other_operations(restricted_bucket):
    store = open_store(restricted_bucket)
    for forbidden in (
        lambda: store.put("datasets/harbour/manifest.json", b""),
        lambda: store.delete("datasets/harbour/manifest.json"),
        lambda: store.get("private/accounts"),
        lambda: store.put("runs-old/record", b""),
        store.list_sizes,
    ):
        with pytest.raises(InputError, match="access is denied"):
            forbidden()


STUBS = {
    "scontrol": "#!/bin/bash\necho 127.0.0.1\n",
    "srun": """#!/bin/bash
while [[ $1 == --* ]]; do shift; done
exec "$@" --object-store-memory=80000000
""",
    # Stub search: submits a job that counts the nodes, and exits with a code to propagate.
    "tidetune": f"""#!{sys.executable}
import sys, time, requests
from ray.job_submission import JobSubmissionClient
address = sys.argv[sys.argv.index("--address") + 1]
print("arguments:", *sys.argv[1:3], sys.argv[-1])
print("without the token:", requests.get(address + "/api/jobs/").status_code)
client = JobSubmissionClient(address)
count = "import ray; ray.init(); print('nodes:', len(ray.nodes()))"
job = client.submit_job(entrypoint=f'python -c "{{count}}"')
while not client.get_job_status(job).is_terminal():
    time.sleep(0.5)
print(client.get_job_logs(job))
sys.exit(7)
""",
}


@pytest.fixture
def sbatch(tmp_path):
    """Runs slurm.sh with stub commands. On loopback, `ray start` can start only a head."""
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")  # disables cloud metadata queries

    def run_script(stubs):
        for name, content in stubs.items():
            (tmp_path / name).write_text(content)
            (tmp_path / name).chmod(0o755)
        with tempfile.TemporaryDirectory() as ray_tmpdir:  # Unix sockets need a short path
            environment = os.environ | {
                "PATH": f"{tmp_path}:{Path(sys.executable).parent}:{os.environ['PATH']}",
                "HOME": str(tmp_path),
                "SLURM_JOB_ID": "1",
                "SLURM_JOB_NODELIST": "nodes",
                "SLURM_CPUS_PER_TASK": "1",
                "TIDETUNE_FIRST_PORT": str(servers.find_free_port()),
                "RAY_TMPDIR": ray_tmpdir,
                "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
                "RAY_USAGE_STATS_REPORT_URL": "disabled://",
            }
            log = tmp_path / "slurm.out"
            with log.open("w") as output:
                job = subprocess.Popen(
                    [DEPLOY / "slurm.sh", "my search.yaml"],
                    env=environment,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
            try:
                job.wait(400)
                servers.wait_until(
                    lambda: not find_processes(ray_tmpdir), description="Ray shutdown"
                )
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(job.pid, signal.SIGKILL)
        return job.returncode, log.read_text()

    return run_script


def find_processes(path):
    commands = (process.info["cmdline"] or [] for process in psutil.process_iter(["cmdline"]))
    return [command for command in commands if path in " ".join(command)]


@pytest.mark.slow
def test_slurm_script_runs_ray_job_and_cleans_up(sbatch):
    code, log = sbatch(STUBS)
    assert code == 7, log
    for line in ("arguments: submit my search.yaml --wait", "without the token: 401", "nodes: 1"):
        assert line in log


def test_slurm_script_submits_after_all_nodes_join(sbatch):
    code, log = sbatch(
        {
            "scontrol": "#!/bin/bash\nprintf '%s\\n' a b c\n",
            "srun": '#!/bin/bash\necho "$@" >> ~/started\nexec sleep 600\n',
            "ray": """#!/bin/bash\nsed 's/.*/"node_id"/' ~/started\n""",
            "tidetune": "#!/bin/bash\nsort ~/started\n",
        }
    )
    head, *workers = (line for line in log.splitlines() if "ray start" in line)
    port = re.search(r"--nodelist=a .* --head --port=(\d+)", head)[1]
    joined = [re.search(r"--nodelist=(\w) .* --address=(\S+)", line).groups() for line in workers]
    assert (code, joined) == (0, [("b", f"a:{port}"), ("c", f"a:{port}")])


def test_slurm_script_exits_when_ray_fails_to_start(sbatch):
    code, log = sbatch(STUBS | {"ray": "#!/bin/bash\nexit 1\n"})
    assert code == 1
    assert "Ray did not start on every node" in log
