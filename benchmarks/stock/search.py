"""The stock search as a command: `python -m benchmarks.stock.search SEARCH.json EPOCHS.json`."""

import json
import sys
from pathlib import Path

from tidetune.cluster.runtime.session import open_ray_session, override_environment

# Disable Tune's file loggers and state snapshots: they cost time and are never read.
_TUNE_ENVIRONMENT = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000",
}


def main(search_path: Path, epochs_path: Path) -> None:
    with open_ray_session(), override_environment(_TUNE_ENVIRONMENT):
        from benchmarks.stock import tuning  # Ray reads the environment variables on import

        rows = tuning.run_search(
            json.loads(search_path.read_text()), str(epochs_path.with_name("tune"))
        )
    epochs_path.write_text(json.dumps(rows))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
