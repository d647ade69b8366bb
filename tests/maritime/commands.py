import json

from typer.testing import CliRunner

from tidetune.cli.main import app


def run_data_command(*args, expected_exit_code=0):
    """Run `tidetune data` in process. Return stderr on failure, else stdout, parsed if --json."""
    result = CliRunner().invoke(app, ["data", *map(str, args)], catch_exceptions=False)
    assert result.exit_code == expected_exit_code, result.output
    if expected_exit_code:
        return result.stderr
    return json.loads(result.stdout) if "--json" in args else result.stdout
