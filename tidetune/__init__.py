"""Distributed hyperparameter search with statistical confirmation of the best trial.

import tidetune
results = tidetune.search("maft-quick", name="first")
print(results.best()["params"])
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tidetune.api.ablation import ablate
    from tidetune.api.records.comparison import compare_trials
    from tidetune.api.records.deletion import delete_searches
    from tidetune.api.records.listing import list_searches
    from tidetune.api.report import report
    from tidetune.api.results import Results, results
    from tidetune.api.search import resume, search
    from tidetune.core.errors import InputError, SearchFailedError, StorageError
    from tidetune.core.observer import Observer
    from tidetune.core.task import Task, TaskDefaults
    from tidetune.inference.model import Model, load
    from tidetune.maritime.mfgcn.streaming import watch
    from tidetune.storage.datasets.writer import write_dataset
    from tidetune.training.functions.held_out import add_evaluator
    from tidetune.training.functions.splits import Split
    from tidetune.training.functions.trial import Trial, TrialStopped

__all__ = [
    "InputError",
    "Model",
    "Observer",
    "Results",
    "SearchFailedError",
    "Split",
    "StorageError",
    "Task",
    "TaskDefaults",
    "Trial",
    "TrialStopped",
    "ablate",
    "add_evaluator",
    "compare_trials",
    "delete_searches",
    "list_searches",
    "load",
    "report",
    "results",
    "resume",
    "search",
    "watch",
    "write_dataset",
]

# Every command and worker imports this package, so public names are imported lazily.
_LAZY_IMPORTS = {
    "api.ablation": ("ablate",),
    "inference.model": ("Model", "load"),
    "api.records.comparison": ("compare_trials",),
    "api.records.deletion": ("delete_searches",),
    "api.records.listing": ("list_searches",),
    "api.report": ("report",),
    "api.results": ("Results", "results"),
    "api.search": ("resume", "search"),
    "maritime.mfgcn.streaming": ("watch",),
    "core.observer": ("Observer",),
    "core.task": ("Task", "TaskDefaults"),
    "storage.datasets.writer": ("write_dataset",),
    "training.functions.held_out": ("add_evaluator",),
    "training.functions.splits": ("Split",),
    "training.functions.trial": ("Trial", "TrialStopped"),
    "core.errors": ("InputError", "SearchFailedError", "StorageError"),
}


def __getattr__(name: str) -> Any:
    for module, names in _LAZY_IMPORTS.items():
        if name in names:
            return getattr(import_module(f"tidetune.{module}"), name)
    raise AttributeError(f"module 'tidetune' has no attribute {name!r}")
