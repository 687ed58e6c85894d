"""The metrics and the prediction interval of a regression."""

from collections.abc import Mapping
from math import ceil
from typing import Any

import numpy as np

from hopool.methods.numerics.arrays import Array

INTERVAL_COVERAGE = 0.9
PREDICTION_COLUMNS = ("prediction", "lower", "upper")
REGRESSION_METRICS = ("mae", "rmse", "r2", "constant_mae", "constant_rmse", "constant_r2", "coverage")


def compute_errors(predictions: Array | float, values: Array) -> dict[str, Any]:
    """Return `mae`, `rmse` and `r2`, which is None if all `values` are equal.

    >>> compute_errors(np.array([1.0, 2.0]), np.array([0.0, 4.0]))["r2"]
    0.375
    """
    errors = values - predictions
    mean_square = float(np.mean(errors**2))
    r2 = 1 - mean_square / float(values.var()) if np.ptp(values) else None
    return {"mae": float(np.abs(errors).mean()), "rmse": mean_square**0.5, "r2": r2}


def compute_regression_metrics(
    predictions: Array, values: Array, constant: float | None = None, half_width: float | None = None
) -> dict[str, Any]:
    """Return the errors of `predictions` and of `constant` (default: the mean), and the interval's coverage."""
    constant_errors = compute_errors(values.mean() if constant is None else constant, values)
    metrics = compute_errors(predictions, values) | {f"constant_{key}": value for key, value in constant_errors.items()}
    if half_width is not None:
        metrics["coverage"] = float((np.abs(values - predictions) <= half_width).mean())
    return metrics


def compute_half_width(held_out_errors: Array) -> float:
    """Return the conformal bound, which a new error from the same distribution is within at `INTERVAL_COVERAGE`.

    With under 9 errors, it is the largest and covers less.
    """
    errors = np.sort(np.abs(held_out_errors))
    return float(errors[min(ceil(INTERVAL_COVERAGE * (len(errors) + 1)), len(errors)) - 1])


def format_number(value: float) -> str:
    """Format `value` with at least three significant digits.

    >>> format_number(289_123.4), format_number(0.012345)
    ('289,123', '0.0123')
    """
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def format_regression_metrics(metrics: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Return the label and the formatted value of each metric, beside the constant prediction's."""
    formatted = [
        (label, f"{format_number(metrics[key])} (constant: {format_number(metrics[f'constant_{key}'])})")
        for key, label in {"mae": "MAE", "rmse": "RMSE", "r2": "R2"}.items()
        if metrics[key] is not None
    ]
    if "coverage" in metrics:
        formatted.append((f"coverage of the {INTERVAL_COVERAGE:.0%} interval", f"{metrics['coverage']:.1%}"))
    return formatted
