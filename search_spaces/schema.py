"""The search file schema. Attribute docstrings become the field descriptions in editors."""

import re
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    ValidationError,
    WithJsonSchema,
)

from tidetune.search_spaces.errors import ConfigValidationError, format_suggestion

NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}"
MAX_WARM_START_SOURCES = 20
_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION_PATTERN = (
    r"(\d+(?:\.\d+)?)\s*(s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:(?:ou)?rs?)?|d(?:ays?)?)\s*"
)


def _parse_duration(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if not re.fullmatch(f"(?:{_DURATION_PATTERN})+", value.strip().lower()):
        raise ValueError("write a time such as 90s, 30m, 1h30m or 2d")
    return sum(
        float(n) * _SECONDS_PER_UNIT[unit[0]]
        for n, unit in re.findall(_DURATION_PATTERN, value.lower())
    )


def coerce_number(value: Any) -> Any:
    """Convert a numeric string to a number. YAML 1.1 libraries serialize 1e-5 as a string."""
    if isinstance(value, str) and re.fullmatch(r"[-+]?\d{1,15}", value):
        return int(value)
    if isinstance(value, str) and re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", value):
        return float(value)
    return value


def _to_lowercase(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _parse_section_flag(value: Any) -> Any:
    """Map `true` to a section with default values and `false` to None."""
    return ({} if value else None) if isinstance(value, bool) else value


def _replace_null(factory: Callable[[], Any]) -> BeforeValidator:
    """Replace a null value, such as a section whose keys are commented out, with `factory()`."""
    return BeforeValidator(lambda value: factory() if value is None else value)


def _to_list(value: Any) -> Any:
    return value if isinstance(value, list) else [] if value is None else [value]


def _parse_search_name(name: Any) -> str:
    if name is None or not re.fullmatch(NAME_PATTERN, str(name)):
        raise ValueError("use up to 64 letters, digits, dots, dashes and underscores")
    return str(name)


def _deduplicate_sources(names: list[str]) -> list[str]:
    if len(unique_names := list(dict.fromkeys(names))) > MAX_WARM_START_SOURCES:
        raise ValueError(f"list at most {MAX_WARM_START_SOURCES} searches")
    return unique_names


SearchName = Annotated[str, BeforeValidator(_parse_search_name)]
Count = Annotated[int, Field(strict=True, ge=1, le=1_000_000), BeforeValidator(coerce_number)]
Seconds = Annotated[
    float,
    Field(ge=0, allow_inf_nan=False),
    BeforeValidator(_parse_duration),
    WithJsonSchema({"type": ["string", "number"]}),
]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)


class Budget(Section):
    trials: Count | None = None
    """Trials, the baseline included. Default: 32, or every point of a grid."""
    epochs: Count | None = None
    """Epochs in a full trial. Default: the model's, or 1 for a training function."""
    time: Annotated[Seconds, Field(gt=0)] | None = None
    """Time limit for trials, such as 2h. The baseline and confirmation still finish."""


class Stopping(Section):
    """With neither key, pruning adapts to the search's curves. Either key selects ASHA."""

    after: Count | None = None
    """ASHA's first rung. Default: a ninth of the epochs, at least 2."""
    factor: Annotated[Count, Field(ge=2)] | None = None
    """1 in `factor` trials passes each rung, and each rung is at `factor` times the epoch."""


class Confirm(Section):
    finalists: Annotated[Count, Field(le=20)] = 3
    """How many of the best trials are retrained beside the baseline."""
    seeds: Annotated[Count, Field(ge=2, le=100)] = 3
    """New seeds for each finalist and the baseline, and the number that a close contest adds."""
    max_seeds: Annotated[Count, Field(le=1000)] | None = None
    """The limit on the seeds of a close contest. Default: 3 times `seeds`."""
    margin: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
    """The score difference within which a cheaper trial is equivalent. Default: 0.5% of best."""

    @property
    def seed_counts(self) -> list[int]:
        """The seed counts at which a finalist is compared with the baseline."""
        max_seeds = max(self.seeds, self.max_seeds or 3 * self.seeds)
        return [*range(self.seeds, max_seeds, self.seeds), max_seeds]


class Screen(Section):
    candidates: Annotated[Count, Field(le=1000)] = 24
    """Configurations to screen on shared encoders, outside the trial budget."""
    cohort: Annotated[Count, Field(ge=2, le=64)] = 12
    """Candidates that share one set of encoders."""
    epochs: Count | None = None
    """Epochs for each cohort. Default: those of a full trial."""
    nominate: Count = 3
    """How many of the best candidates become the next trials, which train end to end."""


class Resources(Section):
    gpus: Annotated[float, Field(ge=0, le=64)] | None = None
    """A trial's fraction of a GPU, such as 0.25, or a training function's number of GPUs on one
    node. Default, if the cluster has any: measured, or one for each of a function's processes."""
    processes: Annotated[Count, Field(le=64)] = 1
    """Processes that call a training function in each trial, as a torch.distributed group."""
    cpus: Count = 1
    """Cores for each trial, shared by its processes."""
    concurrent: Count | None = None
    """Maximum number of concurrent trials. Default: as many as the resources allow."""
    memory: Annotated[ByteSize, Field(gt=0)] | None = None
    """Decoded data that each node may hold, such as 8GB. Default: half of its memory."""


class SearchFile(Section):
    name: SearchName | None = None
    """The search's name. Default: the file's."""
    model: Annotated[str, AfterValidator(lambda name: name if ":" in name else name.lower())]
    """maft, mfgcn, a training function as train:train_model, or a task as my_module:MyTask."""
    data: str | None = None
    """A dataset or plain Parquet: a path from this file, or s3://bucket/prefix."""
    generate: Annotated[dict[str, int | float], _replace_null(dict)] = {}
    """Without `data`: options for the model's generator, such as {groups: 500}."""
    objective: dict[str, Annotated[Literal["max", "min"], BeforeValidator(_to_lowercase)]] = {}
    """Each metric with max or min. Several give a Pareto front."""
    budget: Annotated[Budget, _replace_null(dict)] = Budget()
    seed: Annotated[int, Field(strict=True, ge=0, lt=2**32), BeforeValidator(coerce_number)] = 0
    space: Annotated[dict[str, Any], _replace_null(dict)]
    """Each hyperparameter's value, choices, range or branches. Omitted ones keep the default."""
    constraints: Annotated[list[str], BeforeValidator(_to_list)] = []
    """Expressions that every trial satisfies, such as "layers * width <= 1000"."""
    start_from: Annotated[list[Any], BeforeValidator(_to_list)] = []
    """Hyperparameters to try first, or names of earlier searches whose best trial to try first."""
    warm_start: Annotated[
        list[SearchName], BeforeValidator(_to_list), AfterValidator(_deduplicate_sources)
    ] = []
    """Names of up to 20 earlier searches whose trials the sampler learns from."""
    baseline: Annotated[dict[str, Any] | None, _replace_null(dict)] = {}
    """Baseline hyperparameters that differ from the model's defaults. A training function has a
    baseline only if this gives every searched value."""
    sampler: Annotated[Literal["gp", "tpe", "random", "grid"], BeforeValidator(_to_lowercase)] = (
        "gp"
    )
    """gp is a Gaussian process of the score, given the hyperparameters and the epoch."""
    stopping: Annotated[Stopping | None, BeforeValidator(_parse_section_flag)] = Stopping()
    """When weak trials are pruned, or false to disable. Default: on, except for a grid."""
    screen: Annotated[Screen | None, BeforeValidator(_parse_section_flag)] = None
    """Screening, or false. Default: on for 24 or more fine-tuned trials without pruning."""
    keep: Count = 3
    """Checkpoints kept for the whole search."""
    confirm: Annotated[Confirm | None, BeforeValidator(_parse_section_flag)] = Confirm()
    """How the best trial is confirmed on new seeds and held-out groups, or false."""
    resources: Annotated[Resources, _replace_null(dict)] = Resources()
    save_every: Seconds = 30
    """Time between saves of a running trial's state, which `resume` continues from."""
    stall_timeout: Annotated[Seconds, Field(ge=5)] | None = None
    """Time without a finished batch or task call after which a run fails. Default: 30m or more,
    and 1d between a training function's reports."""


SECTIONS: dict[str | int, type[Section]] = {
    "budget": Budget,
    "stopping": Stopping,
    "screen": Screen,
    "confirm": Confirm,
    "resources": Resources,
}


def convert_validation_error(error: ValidationError) -> list[ConfigValidationError]:
    errors = []
    for detail in error.errors():
        path = detail["loc"]
        if detail["type"] == "extra_forbidden":
            section = SECTIONS[path[0]] if len(path) > 1 else SearchFile
            message = f"unknown key. {format_suggestion(path[-1], section.model_fields)}"
        elif detail["type"] == "missing":
            message = f"this key is missing. Add `{path[-1]}:`."
        elif detail["type"] == "model_type":
            keys = ", ".join(SECTIONS[path[0]].model_fields)
            message = f"cannot take {detail['input']!r:.60}. Give a mapping with any of: {keys}."
        elif path == ("objective",):
            message = "give each metric with its direction, as in {accuracy: max}."
        else:
            fix = detail["msg"].removeprefix("Value error, ").replace("Input should", "it should")
            message = f"cannot take {detail['input']!r:.60}: {fix}."
        errors.append(ConfigValidationError(path, message))
    return errors
