"""Ablations of a search's best trial (MAFT paper, section 5.3). Does not import torch."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations
from typing import TYPE_CHECKING, Any

import numpy as np

from tidetune.core.ablation import OVERALL, WINNER, AblationPlan, RowSpec, TableSpec, Variant
from tidetune.maritime.maft import metrics
from tidetune.maritime.maft.sensors import SENSORS, parse_sensors
from tidetune.maritime.maft.task import Arrays, MaftTask, Settings

if TYPE_CHECKING:
    from torch import Tensor

_METRICS = ("accuracy", "macro_f1", "ece")


def build_plan(params: Settings, info: Mapping[str, Any]) -> AblationPlan:
    ablation_plan = AblationPlan(
        dict(params), evaluate_variant, deployment_overrides={"encoders": "finetune"}
    )
    # The best trial's `modality_dropout` may be near 0, so also compare 0 with the paper's value.
    paper_rate = MaftTask.settings["modality_dropout"]["default"]
    dropout_lines = [
        ablation_plan.add_variant(
            "no-dropout", "No modality dropout", Variant({"modality_dropout": 0.0})
        ),
        ablation_plan.add_variant(
            "papers-dropout",
            f"Modality dropout {paper_rate}",
            Variant({"modality_dropout": paper_rate}),
        ),
    ]
    dropout_lines = [line for line in dropout_lines if line.variant != WINNER]
    ablation_plan.tables.append(_build_fusion_table(ablation_plan, dropout_lines))
    sensors = parse_sensors(params["sensors"])
    subsets = {
        "+".join(subset): subset
        for size in range(1, len(sensors) + 1)
        for subset in combinations(sensors, size)
    }
    ablation_plan.tables.append(_build_retraining_table(ablation_plan, subsets))
    description = f"the winner's settings (modality dropout {params['modality_dropout']:.2g})"
    ablation_plan.tables.append(_build_masking_table(ablation_plan, subsets, WINNER, description))
    ablation_plan.tables += [
        _build_masking_table(ablation_plan, subsets, entry.variant, entry.label.lower())
        for entry in dropout_lines
    ]
    return ablation_plan


def evaluate_variant(
    task: MaftTask, outputs: np.ndarray, rows: Arrays, fitted: Settings
) -> tuple[dict[str, dict], dict[str, Any]]:
    counts = {
        "confusions": metrics.compute_confusion_matrices(
            outputs, rows["label"], task.info["classes"]
        ),
        "reliability": metrics.compute_reliability(outputs, rows["label"]),
    }
    return {OVERALL: task.score(outputs, rows, fitted)}, counts


def _build_fusion_table(plan: AblationPlan, dropout_lines: Sequence[RowSpec]) -> TableSpec:
    early_fusion = Variant({"fusion": "early", "encoders": "finetune"}, is_slow=True)
    early_label, note = "Early fusion", ""
    if plan.params["encoders"] == "frozen":
        # A learning rate tuned for a small head would destroy a ResNet's pretrained weights.
        early_fusion.overrides["lr"] = MaftTask.settings["lr"]
        early_label += f", CNN trained at lr {early_fusion.overrides['lr']:g}"
        note = "The winner's ResNets are frozen. Every model's costs include its ResNets."
    lines = [
        plan.add_variant("attention", "MAFT (attention)", Variant({"fusion": "attention"})),
        *dropout_lines,
        plan.add_variant("mid", "Mid fusion", Variant({"fusion": "mid"})),
        plan.add_variant("decision", "Decision ensemble", Variant({"fusion": "decision"})),
    ]
    if parse_sensors(plan.params["sensors"]) != ("ais",):
        lines.append(plan.add_variant("early", early_label, early_fusion))
    return TableSpec("fusion", "Fusion", _METRICS, lines, note, costs=True)


def _build_retraining_table(plan: AblationPlan, subsets: Mapping[str, Sequence[str]]) -> TableSpec:
    *proper_subsets, full_set = subsets
    lines = [
        plan.add_variant(name, name, Variant({"sensors": name}, reuses_winner_view=True))
        for name in proper_subsets
    ]
    note = "A model is trained on each subset, as in the paper."
    lines.append(RowSpec(full_set, full_set, WINNER))
    return TableSpec("sensors", "Sensors, retrained", _METRICS, lines, note)


def _build_masking_table(
    plan: AblationPlan, subsets: Mapping[str, Sequence[str]], variant: str, description: str
) -> TableSpec:
    conditions = {name: partial(_mask_sensors, subset) for name, subset in subsets.items()}
    plan.variants[variant] = replace(plan.variants[variant], conditions=conditions)
    lines = [RowSpec(variant, name, variant, scope=name) for name in subsets]
    note = "The model is trained on every sensor, and tested with only these enabled."
    return TableSpec("switched-off", f"Sensors switched off: {description}", _METRICS, lines, note)


def _mask_sensors(sensors: Sequence[str], batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
    present = batch["present"]
    return {**batch, "present": present & present.new_tensor([s in sensors for s in SENSORS])}
