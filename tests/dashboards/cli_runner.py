"""Runs the `tidetune` CLI in a subprocess."""

import subprocess
import sys


def run_cli(*arguments, exit_code=0):
    command = [
        sys.executable,
        "-c",
        "from tidetune.cli.main import main; main()",
        *map(str, arguments),
    ]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == exit_code, result.stderr
    return result
