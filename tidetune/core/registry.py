"""The registry of built-in tasks."""

import importlib
import inspect
from dataclasses import dataclass
from types import ModuleType


@dataclass(frozen=True)
class BuiltinTask:
    class_name: str
    size_option: str
    """The generator parameter that sets the dataset size."""
    estimate_size: int


BUILTIN_TASKS = {
    "maft": BuiltinTask("MaftTask", "groups", 20),
    "mfgcn": BuiltinTask("MfgcnTask", "segments", 100),
}


def import_builtin_module(model: str, module: str) -> ModuleType:
    """Import a submodule of the built-in `model`, such as `task` or `generate`."""
    return importlib.import_module(f"tidetune.maritime.{model}.{module}")


def get_generator_defaults(model: str) -> dict[str, float]:
    """Return the valid keys of a search file's `generate` section, with their defaults."""
    parameters = inspect.signature(
        import_builtin_module(model, "generate").generate_dataset
    ).parameters
    return {name: p.default for name, p in parameters.items() if type(p.default) in (int, float)}
