"""The last step of a classifier: from sums over features to scores, probabilities and decisions."""

__lazy_modules__ = ["scipy.special"]

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce

import numpy as np
from scipy.special import expit, softmax

from hopool.errors import RequestError
from hopool.methods.classifiers.kernels import KernelName, finish_kernel
from hopool.methods.classifiers.targets import Task
from hopool.methods.numerics.arrays import Array

HEAD_ARRAYS = ("scales", "weights", "dual", "bias", "slopes", "intercepts", "thresholds", "precision_curve")


def _make_empty() -> Array:
    return np.zeros(0)


@dataclass(frozen=True)
class Head:
    """Maps the sums between a signature and a basis, part by part, to scores.

    With the linear kernel, the basis has one row of weights for each class. With the others, it consists of training
    signatures, and `dual` maps kernel values to scores.

    A regression has one score, its prediction. `intercepts` holds the mean training target, and `thresholds` half the
    width of the prediction interval.
    """

    task: Task
    scales: Array  # (n_parts,)
    weights: Array  # (n_parts,)
    dual: Array  # (n_basis, n_classes)
    bias: Array  # (n_classes,)
    # `calibrate_head` sets the rest.
    slopes: Array = field(default_factory=_make_empty)  # (n_classes,); logits = slopes * scores + intercepts
    intercepts: Array = field(default_factory=_make_empty)  # (n_classes,)
    thresholds: Array = field(default_factory=_make_empty)  # (n_classes,) if the task is multi-label, otherwise empty
    precision_curve: Array = field(
        default_factory=lambda: np.zeros((0, 3))
    )  # `compute_precision_curve` of held-out rows

    @property
    def is_multi_label(self) -> bool:
        return self.task == "multi_label"

    @property
    def is_regression(self) -> bool:
        return self.task == "regression"

    def require_classes(self, feature: str) -> None:
        if self.is_regression:
            raise RequestError(f"{feature} has no meaning for regression: the model predicts a number, not classes")

    def add_interval(self, scores: Array) -> Array:
        """Return (n_images, 3): a regression's prediction, and the bounds of its interval."""
        if not self.is_regression:
            raise RequestError("a prediction interval has no meaning for classification: use probabilities")
        return scores + self.thresholds * [0, -1, 1]

    def get_arrays(self) -> dict[str, Array]:
        return {name: getattr(self, name) for name in HEAD_ARRAYS}

    def compute_scores(self, kernel: KernelName, sums: Array) -> Array:
        """Return scores (n_images, n_classes) for `sums` (n_parts, n_images, n_basis)."""
        values = compute_fused_kernel(kernel, sums, self.scales, self.weights)
        return (values if kernel == "linear" else values @ self.dual) + self.bias

    def compute_probabilities(self, scores: Array) -> Array:
        self.require_classes("a probability")
        logits = scores * self.slopes + self.intercepts
        return expit(logits) if self.is_multi_label else softmax(logits, axis=1)

    def compute_margins(self, scores: Array) -> Array:
        """Return each image's distance from another decision (n_images,)."""
        if self.is_multi_label:
            return np.abs((scores - self.thresholds) * self.slopes).min(axis=1)
        return np.diff(np.partition(scores, -2, axis=1)[:, -2:])[:, 0]

    def decide_classes(self, scores: Array) -> Array:
        """Return a mask (n_images, n_classes) of each image's predicted class or concepts. NaN scores give none."""
        self.require_classes("a predicted class")
        if self.is_multi_label:
            return scores >= self.thresholds
        return (scores.argmax(axis=1)[:, None] == np.arange(scores.shape[1])) & ~np.isnan(scores)


def compute_fused_kernel(
    kernel: KernelName, sums: Array, scales: Sequence[float] | Array, weights: Sequence[float] | Array
) -> Array:
    """Return the weighted sum of the parts' kernels (first paper, equation 37)."""
    parts = zip(sums, scales, weights, strict=True)
    return reduce(np.add, (weight * finish_kernel(kernel, part, scale) for part, scale, weight in parts))
