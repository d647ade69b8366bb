"""Gradient boosting on scikit-learn's breast cancer data, ten trees at a time."""

import joblib
from sklearn.datasets import load_breast_cancer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import log_loss


def train_model(params, trial):
    features, labels = load_breast_cancer(return_X_y=True)
    model = HistGradientBoostingClassifier(**params, warm_start=True, random_state=trial.seed)
    if trial.resume_directory:
        model = joblib.load(trial.resume_directory / "model.joblib")
    for epoch in range(trial.start_epoch, trial.max_epochs):
        model.set_params(max_iter=10 * (epoch + 1)).fit(features[::2], labels[::2])
        metrics = {"log_loss": log_loss(labels[1::2], model.predict_proba(features[1::2]))}
        trial.report(metrics, lambda path: joblib.dump(model, path / "model.joblib"))
