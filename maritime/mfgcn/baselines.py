"""scikit-learn baselines on MF-GCN's inputs, fitted per task and selected by validation AP."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy.special import logit
from sklearn.ensemble import (
    AdaBoostClassifier,
    HistGradientBoostingClassifier,
    HistGradientBoostingRegressor,
    RandomForestClassifier,
)
from sklearn.impute import SimpleImputer
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

from tidetune.maritime.mfgcn.data.segments import Arrays
from tidetune.maritime.mfgcn.metrics import compute_ap
from tidetune.maritime.mfgcn.task import MfgcnTask, Params

ArraysBySplit = dict[str, np.ndarray]
Scorer = Callable[[np.ndarray], np.ndarray]

MAX_SVM_SAMPLES = 10_000
"""Maximum training samples for the SVM, whose fit time is quadratic in the sample count."""

_BOOSTING_PARAMS = {"max_iter": 1000, "max_features": 0.3, "l2_regularization": 1.0}


@dataclass(frozen=True)
class FitData:
    """Train and validation data for one task and feature set. Excludes the test split."""

    inputs: ArraysBySplit
    margins: ArraysBySplit
    weight: np.ndarray
    seed: int

    @property
    def abnormal(self) -> np.ndarray:
        return self.margins["train"] < 0


Learner = Callable[[FitData], Scorer]


def fit_boosting(data: FitData, leaves: int, on_margins: bool = False) -> Scorer:
    """Gradient boosting with early stopping. `on_margins` regresses margins, as MF-GCN can."""
    estimator = HistGradientBoostingRegressor if on_margins else HistGradientBoostingClassifier
    model = estimator(
        max_leaf_nodes=leaves, early_stopping=True, random_state=data.seed, **_BOOSTING_PARAMS
    )
    inputs = data.inputs
    targets = {
        split: -np.tanh(margins / 2) if on_margins else margins < 0
        for split, margins in data.margins.items()
    }
    validation_args = {"X_val": inputs["validation"], "y_val": targets["validation"]}
    model.fit(inputs["train"], targets["train"], data.weight, **validation_args)
    return model.predict if on_margins else model.decision_function


def fit_forest(data: FitData) -> Scorer:
    model = RandomForestClassifier(criterion="entropy", min_samples_leaf=2, random_state=data.seed)
    model.fit(data.inputs["train"], data.abnormal, data.weight)
    return lambda inputs: logit(model.predict_proba(inputs)[:, 1].clip(1e-6, 1 - 1e-6))


def fit_adaboost(data: FitData) -> Scorer:
    tree = DecisionTreeClassifier(max_depth=4, max_features="sqrt")
    model = AdaBoostClassifier(tree, n_estimators=200, learning_rate=0.5, random_state=data.seed)
    preprocessor = _build_preprocessor().fit(data.inputs["train"])
    model.fit(preprocessor.transform(data.inputs["train"]), data.abnormal, data.weight)
    return make_pipeline(preprocessor, model).decision_function


def fit_svm(data: FitData, penalty: float) -> Scorer:
    rows = subsample_rows(data.abnormal, MAX_SVM_SAMPLES, data.seed)
    model = make_pipeline(_build_preprocessor(), SVC(C=penalty))
    return model.fit(data.inputs["train"][rows], data.abnormal[rows]).decision_function


def subsample_rows(abnormal: np.ndarray, max_rows: int, seed: int) -> np.ndarray:
    """Sample at most `max_rows` indices, reserving up to half for the minority class."""
    order = np.random.default_rng(seed).permutation(len(abnormal))
    minority, majority = sorted((order[abnormal[order]], order[~abnormal[order]]), key=len)
    return np.concatenate([minority[: max_rows // 2], majority])[:max_rows]


def _build_preprocessor() -> Pipeline:
    """Match MF-GCN's preprocessing: standardize, clip, and add missing-value indicators."""
    clipper = FunctionTransformer(partial(np.clip, a_min=-6, a_max=6))
    return make_pipeline(SimpleImputer(add_indicator=True), StandardScaler(), clipper)


METHODS: Mapping[str, Sequence[tuple[str, Learner]]] = {
    "forest": [("window", fit_forest), ("newest", fit_forest)],
    "adaboost": [("window", fit_adaboost), ("newest", fit_adaboost)],
    "gbdt": [
        ("window", partial(fit_boosting, leaves=31)),
        ("newest", partial(fit_boosting, leaves=31)),
        ("newest", partial(fit_boosting, leaves=8)),
    ],
    "gbdt-margins": [
        ("window", partial(fit_boosting, leaves=31, on_margins=True)),
        ("newest", partial(fit_boosting, leaves=8, on_margins=True)),
    ],
    "svm": [
        (inputs, partial(fit_svm, penalty=penalty))
        for inputs in ("window", "newest")
        for penalty in (1, 10)
    ],
}
"""Candidates per method, with features from the full `window` or only its `newest` step."""


def score_best_candidate(
    candidates: Iterable[tuple[ArraysBySplit, Learner]],
    splits: Mapping[str, Arrays],
    task: int,
    seed: int,
) -> ArraysBySplit:
    """Return validation and test scores of the candidate with the highest validation AP."""
    fit_splits = ("train", "validation")
    margins = {split: splits[split]["margins"][:, task] for split in fit_splits}

    def fit_candidate(
        inputs: ArraysBySplit, learner: Learner
    ) -> tuple[np.ndarray, Scorer, np.ndarray]:
        has_values = ~np.isnan(inputs["train"]).all(axis=0)
        inputs = {
            split: values[:, has_values].astype(np.float32) for split, values in inputs.items()
        }
        fit_inputs = {split: inputs[split] for split in fit_splits}
        scorer = learner(FitData(fit_inputs, margins, splits["train"]["weight"], seed))
        return scorer(inputs["validation"]), scorer, inputs["test"]

    validation, scorer, test = max(
        (fit_candidate(*candidate) for candidate in candidates),
        key=lambda result: compute_ap(result[0], margins["validation"] < 0),
    )
    return {"validation": validation, "test": scorer(test)}


def predict_baseline(
    method: str, task: MfgcnTask, params: Params, splits: Mapping[str, Arrays], seed: int
) -> ArraysBySplit:
    """Return [sample, task] scores per split, a substitute for the model's logits."""
    model: Any = task.build(params)
    columns = np.r_[tuple(kind.columns for kind in model.kinds)]  # selected sensors only
    nodes = {split: rows["nodes"][..., columns] for split, rows in splits.items()}
    inputs = {
        "window": {split: values.reshape(len(values), -1) for split, values in nodes.items()},
        "newest": {split: values[:, -1] for split, values in nodes.items()},
    }
    candidates = [(inputs[name], learner) for name, learner in METHODS[method]]
    scores = [
        score_best_candidate(candidates, splits, index, seed) for index in range(len(task.tasks))
    ]
    return {split: np.stack([values[split] for values in scores], axis=1) for split in scores[0]}
