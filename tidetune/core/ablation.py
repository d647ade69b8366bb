"""The ablation plan: variants to compare with a search's winner, and their result tables."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

WINNER = "winner"
"""The name of the variant with no hyperparameter overrides."""

OVERALL = "overall"
"""The scope of a run's scores on the unmodified test split."""

Assessor = Callable[[Any, Any, Any, Mapping[str, Any]], tuple[dict[str, dict], dict[str, Any]]]
"""Maps the task and the arguments of its `score` to scores by scope and the run's `counts`."""

Estimator = Callable[[Any, Mapping[str, Any], Mapping[str, Any], int], Mapping[str, Any]]
"""Maps the task, params, arrays by split and a seed to validation and test outputs."""


@dataclass
class Variant:
    """A model to train on each seed. It is sent to workers, so its functions must be picklable."""

    overrides: dict[str, Any]
    """The hyperparameters that differ from the winner's."""
    estimator: Estimator | None = None
    """If set, it is fitted instead of the task's model."""
    conditions: Mapping[str, Callable[[Any], Any]] = field(default_factory=dict)
    """Additional evaluation scopes, each mapped to its transform of a test batch."""
    reuses_winner_view: bool = False
    """Whether the winner's data view is a superset of this variant's and can be reused."""
    is_slow: bool = False
    """Slow runs are scheduled first, to avoid a straggler at the end."""


@dataclass(frozen=True)
class RowSpec:
    name: str
    """The key by which a user selects this row."""
    label: str
    variant: str
    scope: str = OVERALL


@dataclass(frozen=True)
class TableSpec:
    group: str
    """The key by which a user selects this table. Several tables may have the same key."""
    title: str
    metrics: Sequence[str]
    lines: Sequence[RowSpec]
    note: str = ""
    costs: bool = False
    """Whether the table also has parameter count, latency and memory columns."""
    charted: Sequence[str] = ()
    """For a sweep, the metrics to plot against `lines`."""


@dataclass
class AblationPlan:
    params: dict[str, Any]
    """The winner's hyperparameters."""
    assessor: Assessor
    deployment_overrides: dict[str, Any] = field(default_factory=dict)
    """Overrides that give the end-to-end model, on which inference costs are measured."""
    notes: list[str] = field(default_factory=list)
    tables: list[TableSpec] = field(default_factory=list)
    variants: dict[str, Variant] = field(default_factory=lambda: {WINNER: Variant({})})

    def add_variant(self, name: str, label: str, variant: Variant) -> RowSpec:
        """Register `variant` and return its row. A duplicate reuses the earlier variant's runs."""
        variant.overrides = {
            key: value for key, value in variant.overrides.items() if value != self.params[key]
        }
        for existing_name, existing in self.variants.items():
            if (existing.overrides, existing.estimator) == (variant.overrides, variant.estimator):
                return RowSpec(name, label, existing_name)
        self.variants[name] = variant
        return RowSpec(name, label, name)

    def get_params(self, variant: str) -> dict[str, Any]:
        return self.params | self.variants[variant].overrides

    def get_selections(self) -> dict[str, set[str]]:
        """Map each table's `group`, then each row's `name`, to the variants that it selects."""
        selections: dict[str, set[str]] = {table.group: set() for table in self.tables}
        for table in self.tables:
            for line in table.lines:
                for name in (table.group, line.name):
                    selections.setdefault(name, set()).add(line.variant)
        return selections

    def build_layout(self) -> dict[str, Any]:
        """Return the JSON stored in the record, so that results can be read without the task."""
        return {
            "settings": self.params,
            "notes": self.notes,
            "changes": {name: variant.overrides for name, variant in self.variants.items()},
            "tables": [asdict(table) for table in self.tables],
        }
