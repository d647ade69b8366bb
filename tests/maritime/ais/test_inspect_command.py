import json
import subprocess
import sys

LINES = ["Schiff,time,lat,lon", "a,04/03/2024 13:00,50,4", "a,04/03/2024 13:01,91,181"]
OPTIONS = ["--column", "vessel=Schiff", "--date-order", "dmy", "--timezone", "Europe/Paris"]
NO_TORCH_OR_RAY_CLI = (
    "import sys; sys.modules.update(torch=None, ray=None); "
    "from tidetune.cli.main import main; main()"
)


def run_inspect(*arguments):
    command = [sys.executable, "-c", NO_TORCH_OR_RAY_CLI, "data", "inspect", "ais", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_json_output_has_documented_keys(write):
    summary = json.loads(run_inspect(write(LINES), *OPTIONS, "--json").stdout)
    del summary["notes"]
    assert summary == {
        "positions": 1,
        "vessels": 1,
        "start": "2024-03-04T12:00:00+00:00",
        "end": "2024-03-04T12:00:00+00:00",
        "dropped": {"positions not available": 1},
    }


def test_text_output_lists_drop_reasons(write):
    assert "positions not available" in run_inspect(write(LINES), *OPTIONS).stdout


def test_invalid_input_prints_one_error_line(write):
    result = run_inspect(write(LINES), "--column", "boat=Schiff")
    assert (result.returncode, result.stdout) == (2, "")
    (message,) = result.stderr.splitlines()
    assert "OURS is one of vessel" in message
