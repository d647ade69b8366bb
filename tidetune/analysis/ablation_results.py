"""Ablation runs aggregated over seeds, for the `ablate` command and the report."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tidetune.core.ablation import OVERALL, WINNER
from tidetune.core.rows import AblationRow, AblationRunRow
from tidetune.storage.record.reader import Record

COSTS = ("parameters", "latency_ms", "memory_mb")

_MISSING = "-"


def aggregate_ablations(record: Record, trial: int | None) -> list[dict[str, Any]]:
    """Return one result per epoch count for the ablations of `trial`, most epochs first."""
    runs = [run for run in record.get_ablation_runs() if run.trial == trial]
    return [
        _aggregate_runs(record.name, ablation, matching_runs)
        for ablation in reversed(record.get_ablations())
        if ablation.trial == trial
        and (matching_runs := [r for r in runs if r.epochs == ablation.epochs])
    ]


def format_table_cells(table: Mapping[str, Any]) -> tuple[list[str], list[list[str]]]:
    """Return the headers and the rows of an ablation `table` as text."""
    costs = COSTS if table["costs"] else ()
    compares_variants = any(row["variant"] != WINNER for row in table["rows"])
    rows = [
        [
            row["label"] + (" *" if compares_variants and row["variant"] == WINNER else ""),
            *(_format_mean_std(row["metrics"][name]) for name in table["metrics"]),
            *(_format_cost(row["costs"].get(name)) for name in costs),
            ", ".join(_format_run_counts(row)),
        ]
        for row in table["rows"]
    ]
    return ["", *table["metrics"], *costs, "seeds"], rows


def _aggregate_runs(
    name: str, ablation: AblationRow, runs: Sequence[AblationRunRow]
) -> dict[str, Any]:
    by_variant = defaultdict(list)
    for run in runs:
        by_variant[run.variant].append(run)
    layout, tables = ablation.layout, []
    for table in layout["tables"]:
        rows = [
            _build_row(row_spec, table["metrics"], by_variant[row_spec["variant"]], ablation)
            for row_spec in table["lines"]
            if row_spec["variant"] in by_variant
        ]
        # The winner is always trained, so omit a table whose only row is the winner.
        if len(rows) > 1 or any(row["variant"] != WINNER for row in rows):
            tables.append({key: table[key] for key in table if key != "lines"} | {"rows": rows})
    notes = [
        "Scores are on the test split, as the mean ± standard deviation over seeds. Each run picks "
        "its epoch, and anything else that is fitted, on validation data. * marks the winner's "
        "hyperparameters, retrained on the same seeds. They were not tuned for the other variants.",
        *layout["notes"],
    ]
    if ablation.costs:
        notes.append(
            f"Latency is the median for one sample, on {ablation.device}. "
            "Memory is the weights and the peak of that pass."
        )
    return {
        "search": name,
        "trial": ablation.trial,
        "epochs": ablation.epochs,
        "settings": layout["settings"],
        "notes": notes,
        "tables": tables,
        "failures": {run.variant: run.error for run in runs if run.error},
        "confusions": _sum_confusions(by_variant.get(WINNER, [])),
        "reliability": [
            {"label": row["label"], **curve}
            for table in tables[:1]
            for row in table["rows"]
            if (curve := _pool_reliability(by_variant[row["variant"]], row["scope"]))
        ],
        "runs": [
            {key: value for key, value in vars(run).items() if key != "counts"} for run in runs
        ],
    }


def _build_row(
    row_spec: Mapping[str, str],
    metrics: Sequence[str],
    runs: Sequence[AblationRunRow],
    ablation: AblationRow,
) -> dict[str, Any]:
    scores = [run.scores[row_spec["scope"]] for run in runs if run.state == "completed"]
    return {
        **row_spec,
        "changes": ablation.layout["changes"][row_spec["variant"]],
        "seeds": len(scores),
        "failed": len(runs) - len(scores),
        "metrics": {name: _compute_mean_std([score[name] for score in scores]) for name in metrics},
        "costs": ablation.costs.get(row_spec["variant"], {}),
    }


def _compute_mean_std(values: Sequence[float | None]) -> dict[str, float | None]:
    valid_values = [value for value in values if value is not None]
    return {
        "mean": statistics.fmean(valid_values) if valid_values else None,
        "std": statistics.stdev(valid_values) if len(valid_values) > 1 else None,
    }


def _sum_confusions(runs: Sequence[AblationRunRow]) -> list[dict[str, Any]]:
    """Return each confusion matrix, summed over seeds."""
    by_seed = [run.counts["confusions"] for run in runs if "confusions" in run.counts]
    return [
        {
            "classes": matrices[0]["classes"],
            "seeds": len(matrices),
            "counts": list(
                map(_sum_elementwise, zip(*(matrix["counts"] for matrix in matrices), strict=True))
            ),
        }
        for matrices in zip(*by_seed, strict=True)
    ]


def _pool_reliability(runs: Sequence[AblationRunRow], scope: str) -> dict[str, list[float]] | None:
    """Return the non-empty bins of the reliability diagram, pooled over seeds."""
    by_seed = [run.counts["reliability"] for run in runs if "reliability" in run.counts]
    if not by_seed or scope != OVERALL:
        return None
    sums = (
        _sum_elementwise([counts[key] for counts in by_seed])
        for key in ("rows", "confidence", "correct")
    )
    bins = [totals for totals in zip(*sums, strict=True) if totals[0]]
    return {
        "rows": [rows for rows, _, _ in bins],
        "confidence": [confidence / rows for rows, confidence, _ in bins],
        "accuracy": [correct / rows for rows, _, correct in bins],
    }


def _sum_elementwise(lists: Sequence[Sequence[float]]) -> list[float]:
    return [sum(values) for values in zip(*lists, strict=True)]


def _format_mean_std(mean_std: Mapping[str, float | None]) -> str:
    parts = [f"{mean_std[key]:.3f}" for key in ("mean", "std") if mean_std[key] is not None]
    return " ± ".join(parts) or _MISSING


def _format_cost(value: float | None) -> str:
    if value is None:
        return _MISSING
    return f"{value:,}" if isinstance(value, int) else f"{value:,.2f}"


def _format_run_counts(row: Mapping[str, Any]) -> Iterator[str]:
    if row["seeds"]:
        yield str(row["seeds"])
    if row["failed"]:
        yield f"{row['failed']} failed"
