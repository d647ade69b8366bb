"""Render an export's model card: training data, scores, calibration and limitations."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tidetune.core.registry import BUILTIN_TASKS
from tidetune.core.utils.formatting import format_param, format_value
from tidetune.storage.exports import ONNX, ExportMetadata


def render_model_card(export: ExportMetadata, limitations: Sequence[str]) -> str:
    params = [(name, format_param(value)) for name, value in export.settings.items()]
    sections = {
        f"# {export.origin['search']}": _render_introduction(export),
        "## Scores": _render_scores(export),
        "## Calibration": _render_calibration(export),
        "## Data": _render_data(export),
        "## Hyperparameters": [_format_table(["Name", "Value"], params)],
        "## ONNX": _render_onnx(export),
        "## Limitations": [
            "\n".join(f"- {item}" for item in [*limitations, *_render_limitations(export)])
        ],
    }
    rendered = {title: list(paragraphs) for title, paragraphs in sections.items()}
    return "\n\n".join("\n\n".join([t, *parts]) for t, parts in rendered.items() if parts) + "\n"


def describe_test_scores(export: ExportMetadata) -> str:
    """Compare the export's test scores with those that the search reported."""
    scores, metric = export.scores, export.scores["metric"]
    recorded, actual = scores["search_test"], scores["test"]
    if export.origin["refit"]:
        return (
            "The refitted weights are not those that the search tested, so they have their own "
            "test scores. Choosing between the two by these scores would bias them."
        )
    if not recorded:
        return "The search did not test this trial, so the test split was read for the export."
    pairs = [(actual[name], recorded[name]) for name in actual.keys() & recorded.keys()]
    if all(a == b or (a and b and math.isclose(a, b, rel_tol=1e-4)) for a, b in pairs):
        return "The exported model gives the test scores that the search reported."
    metric = metric if metric in recorded else "loss"
    return (
        f"The exported model's test {metric} is {_format_cell(actual.get(metric))}, and the search "
        f"reported {_format_cell(recorded[metric])}. Hardware or precision can cause a small "
        "difference. A large one means that the task's code or pretrained weights have changed."
    )


def _format_cell(value: Any) -> str:
    return " ".join(format_value(value).split()).replace("|", "\\|")


def _format_table(headers: Sequence[str], rows: Iterable[Iterable[Any]]) -> str:
    lines = [headers, ["---"] * len(headers), *rows]
    return "\n".join(f"| {' | '.join(map(_format_cell, line))} |" for line in lines)


def _render_introduction(export: ExportMetadata) -> Iterator[str]:
    origin = export.origin
    role = "the winner" if origin["state"] == "succeeded" else "the best so far"
    yield (
        f"A `{export.model}` model: trial {origin['trial']}"
        f"{', ' + role + ',' if origin['winner'] else ''} of the search {origin['search']}. "
        f"Exported on {origin['exported_at'][:10]} by tidetune {origin['versions']['tidetune']}."
    )
    if origin["winner"]:
        yield f"The search's verdict is `{origin['verdict']}`. {origin['reason'] or ''}".strip()
    yield (
        "The weights were refitted: retrained on the training and validation splits together, with "
        f"the trial's hyperparameters, seed and schedule, to its best epoch, {origin['epochs']}."
        if origin["refit"]
        else f"The weights are the trial's own, at its best epoch, {origin['epochs']}, and have "
        "seen only the training split."
    )
    task = "" if export.model in BUILTIN_TASKS else f', task="{export.model}"'
    yield (
        f'```python\nimport tidetune\nmodel = tidetune.load("THIS_DIRECTORY"{task})\n'
        'predictions = model.predict("YOUR_DATASET")\n```'
    )


def _render_scores(export: ExportMetadata) -> Iterator[str]:
    scores = export.scores

    def format_recorded(name: str) -> str:
        value, ci = scores["search_test"].get(name), scores["search_test_intervals"].get(name)
        return _format_cell(value) + (
            f" ({_format_cell(ci[0])} to {_format_cell(ci[1])})" if ci else ""
        )

    names = sorted(scores["test"], key=lambda name: name != scores["metric"])
    rows = (
        [n, scores["test"][n], format_recorded(n), scores["search_validation"].get(n)]
        for n in names
    )
    yield _format_table(
        ["Metric", "Test, this model", "Test, the trial", "Validation, the trial"], rows
    )
    yield (
        f"{describe_test_scores(export)} Scores are of the uncalibrated outputs, "
        "and this model's were "
        f"computed in {scores['precision']}. Intervals are 95%, from resampling groups. Validation "
        "selected the hyperparameters and the epoch, so its scores are optimistically biased."
    )


def _render_calibration(export: ExportMetadata) -> Iterator[str]:
    if not (split_metrics := export.scores["calibration"]):
        return
    refit, flags = export.origin["refit"], export.output_kind == "flags"
    yield (
        f"Logits are divided by a temperature of {_format_cell(export.temperature)}, fitted by "
        "log loss on the validation split. It changes the probabilities, and no "
        f"{'alarm' if flags else 'predicted class'}."
    )
    if refit:
        yield (
            "The refit trained on that split, which leaves nothing to calibrate it on. The "
            f"temperature{' and thresholds are' if flags else ' is'} carried over from the trial's "
            "own weights, and may suit these less well. The validation row below is the trial's; "
            "only the test row is this model's."
        )
    rows = (
        [
            split,
            *(
                metrics[stage][name]
                for name in ("ece", "log_loss")
                for stage in ("before", "after")
            ),
        ]
        for split, metrics in split_metrics.items()
    )
    yield _format_table(
        ["Split", "ECE before", "ECE after", "Log loss before", "Log loss after"], rows
    )
    yield f"{describe_calibration(export)} ECE is over 15 equal bins of confidence" + (
        ", counting each flag of each sample as one prediction." if flags else "."
    )
    if flags:
        yield _format_table(
            ["Alarm", "Raised above this calibrated probability"], export.thresholds.items()
        )


def describe_calibration(export: ExportMetadata) -> str:
    before, after = (metrics["ece"] for metrics in export.scores["calibration"]["test"].values())
    change = "lowers" if after < before else "does not lower"
    return f"The temperature {change} the test ECE: {before:.3g} before, {after:.3g} after."


def _render_data(export: ExportMetadata) -> Iterator[str]:
    splits = export.data["splits"]
    labels = sorted({label for split in splits.values() for label in split["labels"]})
    rows = [[name, *(split[name] for split in splits.values())] for name in ("rows", "groups")]
    rows += [[name, *(s["labels"].get(name, 0) for s in splits.values())] for name in labels]
    yield f"The dataset's fingerprint is `{export.data['fingerprint']}`."
    yield _format_table(["", *splits], rows)
    yield f"The model's outputs are, in order: {', '.join(export.classes)}."
    if export.model in BUILTIN_TASKS and (notes := export.info.get("notes")):
        yield "\n".join(f"- {note}" for note in notes)


def _render_onnx(export: ExportMetadata) -> Iterator[str]:
    if onnx := export.origin["onnx"]:
        yield (
            f"`{ONNX}` computes in float32 and gives `{onnx['output']}`. On validation samples it "
            f"differed from PyTorch's float32 by at most {onnx['difference']:.1g}."
        )
        yield _format_table(["Input", "Type and shape"], onnx["inputs"].items())


def _render_limitations(export: ExportMetadata) -> Iterator[str]:
    groups = export.data["splits"]["test"]["groups"]
    yield (
        f"The test split has {groups:,} groups, from the same dataset as the training split. On "
        "other regions, seasons or sensors, neither the scores nor the calibration need hold."
    )
    if export.scores["precision"] == "bf16":
        yield "Hardware without bf16 computes in float32, and may break a near tie differently."
