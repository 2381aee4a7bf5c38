"""What each metric is called, with its unit, wherever a person reads it."""

TITLES = {
    "epe": "EPE (px)",
    "bad1": "bad-1 (%)",
    "bad2": "bad-2 (%)",
    "d1": "D1 (%)",
    "trusted": "trusted (%)",
    "bad2_trusted": "bad-2 if trusted",
    "thin": "thin found (%)",
    "depth_error_m": "depth error (m)",
    "auc": "AUC",
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "sensitivity": "sensitivity",
    "specificity": "specificity",
    "precision": "precision",
    "npv": "NPV",
    "f1": "F1",
    "pr_auc": "PR-AUC",
    "brier": "Brier score",
    "calibration_slope": "calibration slope",
}
_OTHERS = {
    "log_loss": "log loss",
    "dim": "bad-2 in dim light (%)",
    "blank": "blank pixels trusted (%)",
    "clipped": "clipped pixels trusted and wrong (%)",
}


def title_of(metric: str) -> str:
    return (TITLES | _OTHERS).get(metric, metric.replace("_", " "))
