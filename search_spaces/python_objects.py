"""Converts Optuna distributions, Ray Tune domains and NumPy values to a search file's forms.

Objects are recognized by their class names, so that neither library is imported.
"""

import math
from collections.abc import Mapping
from typing import Any

from tidetune.search_spaces.document import MAX_DEPTH
from tidetune.search_spaces.errors import ConfigValidationError, KeyPath

_OPTUNA, _TUNE = "optuna.distributions", "ray.tune.search.sample"


def convert_python_objects(content: Mapping[str, Any]) -> dict[str, Any]:
    """Return `content` with plain values in `space`, `baseline` and `start_from`."""
    converted = dict(content)
    if isinstance(space := content.get("space"), Mapping):
        is_grid = str(content.get("sampler")).lower() == "grid"
        converted["space"] = {
            name: _convert_entry(entry, ("space", name), is_grid) for name, entry in space.items()
        }
    for key in converted.keys() & {"space", "baseline", "start_from"}:
        converted[key] = _to_plain_value(converted[key], (key,))
    return converted


def _is_instance(value: object, module: str, class_name: str) -> bool:
    return any(
        (cls.__module__, cls.__name__) == (module, class_name) for cls in type(value).__mro__
    )


def _convert_entry(entry: Any, path: KeyPath, is_grid: bool) -> Any:
    if _is_instance(entry, _OPTUNA, "BaseDistribution"):
        return _convert_optuna_distribution(entry, path)
    if _is_instance(entry, _TUNE, "Domain"):
        return _convert_tune_domain(entry, path)
    if isinstance(entry, Mapping) and entry.keys() == {"grid_search"}:
        if not is_grid:
            raise ConfigValidationError(
                path, "tune.grid_search needs `sampler: grid`. Set that, or use tune.choice."
            )
        return {"choice": list(entry["grid_search"])}
    if isinstance(entry, tuple):
        raise ConfigValidationError(
            path,
            "a tuple is ambiguous. Write a list for choices, {'value': [...]} for one value, or a "
            "range such as {'float': [0, 1]}.",
        )
    return entry


def _convert_optuna_distribution(distribution: Any, path: KeyPath) -> dict[str, Any]:
    if _is_instance(distribution, _OPTUNA, "CategoricalDistribution"):
        return {"choice": distribution.choices}
    for class_name, form in (("IntDistribution", "int"), ("FloatDistribution", "float")):
        if _is_instance(distribution, _OPTUNA, class_name):
            bounds = [distribution.low, distribution.high]
            return _build_range(form, bounds, distribution.log, distribution.step)
    raise ConfigValidationError(
        path,
        f"{type(distribution).__name__} cannot be converted. Use FloatDistribution, "
        "IntDistribution or CategoricalDistribution.",
    )


def _convert_tune_domain(domain: Any, path: KeyPath) -> dict[str, Any]:
    if _is_instance(domain, _TUNE, "Categorical"):
        return {"choice": domain.categories}
    if domain.is_function():
        raise ConfigValidationError(
            path,
            "tune.sample_from cannot be recorded. Give a range or choices, with `when` or "
            "`constraints` where the value depends on another hyperparameter.",
        )
    sampler, step = domain.get_sampler(), None
    if _is_instance(sampler, _TUNE, "Quantized"):
        sampler, step = sampler.sampler, sampler.q
    is_integer = _is_instance(domain, _TUNE, "Integer")
    is_log = _is_instance(sampler, _TUNE, "LogUniform")
    if not (is_log or _is_instance(sampler, _TUNE, "Uniform")):
        is_normal = _is_instance(sampler, _TUNE, "Normal")
        name = f"tune.{'q' if step else ''}randn" if is_normal else type(sampler).__name__
        raise ConfigValidationError(
            path, f"{name} cannot be converted. Give a bounded range, such as tune.uniform."
        )
    if is_integer and step in (None, 1):
        # Ray Tune excludes the upper bound of integers, unless q is above 1.
        return _build_range("int", [domain.lower, domain.upper - 1], is_log, None)
    if is_log and step:
        raise ConfigValidationError(
            path,
            f"tune.{'qlograndint' if is_integer else 'qloguniform'} cannot be converted, because "
            "the step of a log range is a factor. Remove q, or write {'log': [8, 256], 'step': 2}.",
        )
    low = math.ceil(domain.lower / step) * step if is_integer and step else domain.lower
    return _build_range("int" if is_integer else "float", [low, domain.upper], is_log, step)


def _build_range(form: str, bounds: list[float], log: bool, step: float | None) -> dict[str, Any]:
    if log:
        return {"int": bounds, "log": True} if form == "int" else {"log": bounds}
    is_default_step = step is None or (form == "int" and step == 1)
    return {form: bounds} if is_default_step else {form: bounds, "step": step}


def _to_plain_value(value: Any, path: KeyPath) -> Any:
    """Leave other objects unchanged, for validation to reject."""
    if len(path) > MAX_DEPTH:
        raise ConfigValidationError(path[:2], f"a search may nest at most {MAX_DEPTH} levels deep.")
    if isinstance(value, type):
        return value
    if isinstance(value, Mapping):
        return {key: _to_plain_value(item, (*path, key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_plain_value(item, (*path, index)) for index, item in enumerate(value)]
    if _is_instance(value, _OPTUNA, "BaseDistribution") or _is_instance(value, _TUNE, "Domain"):
        raise ConfigValidationError(
            path, "a distribution must be a whole entry of `space`. Give it its own name there."
        )
    return value.tolist() if hasattr(value, "tolist") else value
