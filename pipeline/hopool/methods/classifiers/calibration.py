"""Probabilities and thresholds, fitted to held-out scores of training images."""

__lazy_modules__ = ["scipy.optimize", "scipy.special"]

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, log_softmax

from hopool.methods.classifiers.head import Head
from hopool.methods.classifiers.regression import compute_half_width
from hopool.methods.classifiers.solvers import ABSENT_CLASS_SCORE
from hopool.methods.classifiers.targets import Targets
from hopool.methods.numerics.arrays import Array

# Precisions of the Gaussian priors on the common log slope, each class's deviation from it, and each class's intercept.
PRIOR_PRECISIONS = np.array([0.0, 2.0, 0.1])
MAX_CURVE_POINTS = 1000
LBFGS_OPTIONS = {"maxiter": 100}


def fit_softmax(scores: Array, is_member: Array, weights: Array) -> tuple[Array, Array]:
    """Return the slopes and intercepts (n_classes,) under which the softmax of multi-class scores is likeliest.

    A rare class needs its own slope and intercept. Classes of equal size share them, so balanced classes keep the order
    of their scores. Labels are smoothed by one image's weight, so that separable scores give finite slopes.
    """
    # A class that is absent from a fold has a huge negative score there. That says nothing about the scale, and
    # neither does the row that was the class's only one.
    is_absent = scores < ABSENT_CLASS_SCORE / 2
    scores = np.where(is_absent, scores[~is_absent].min(initial=0), scores)
    size_indices = np.unique((weights @ is_member).round(6), return_inverse=True)[1]
    weights = weights * ~(is_absent & is_member).any(axis=1)
    smoothing = 1 / (len(scores) + 2)
    soft_targets = (is_member * (1 - smoothing) + smoothing / scores.shape[1]) * weights[:, None]
    n_sizes = int(size_indices.max()) + 1
    centres = (np.bincount(size_indices, scores.mean(axis=0)) / np.bincount(size_indices))[size_indices]
    scale = (scores - centres).std() or 1.0
    standardized, precisions = (scores - centres) / scale, np.repeat(PRIOR_PRECISIONS, [1, n_sizes, n_sizes])

    def unpack_parameters(parameters: Array) -> tuple[Array, Array]:
        deviations, intercepts = parameters[1:].reshape(2, n_sizes)[:, size_indices]
        return np.exp(parameters[0] + deviations), intercepts

    def compute_loss(parameters: Array) -> tuple[float, Array]:
        slopes, intercepts = unpack_parameters(parameters)
        log_probabilities = log_softmax(slopes * standardized + intercepts, axis=1)
        errors = np.exp(log_probabilities) * weights[:, None] - soft_targets
        slope_gradient = np.bincount(size_indices, slopes * (errors * standardized).sum(axis=0))
        gradient = np.concatenate(
            [[slope_gradient.sum()], slope_gradient, np.bincount(size_indices, errors.sum(axis=0))]
        )
        loss = precisions @ parameters**2 / 2 - (soft_targets * log_probabilities).sum()
        return loss, gradient + precisions * parameters

    bounds = [(-8, 8)] * (1 + n_sizes) + [(None, None)] * n_sizes
    optimum = minimize(
        compute_loss, np.zeros(len(bounds)), jac=True, method="L-BFGS-B", bounds=bounds, options=LBFGS_OPTIONS
    )
    slopes, intercepts = unpack_parameters(optimum.x)
    return slopes / scale, intercepts - slopes * centres / scale


def fit_sigmoid(scores: Array, is_positive: Array, weights: Array) -> tuple[float, float]:
    """Return the positive slope and the intercept of one concept's log odds, by Platt's method."""
    n_positive, n_negative = is_positive.sum(), (~is_positive).sum()
    soft_targets = np.where(is_positive, (n_positive + 1) / (n_positive + 2), 1 / (n_negative + 2))
    # A rare concept's scores lie close together near -1, which would stall the optimizer.
    centre, scale = (scores.mean(), scores.std() or 1.0) if len(scores) else (0.0, 1.0)
    standardized = (scores - centre) / scale

    def compute_loss(line: Array) -> tuple[float, Array]:
        logits = line[0] * standardized + line[1]
        errors = weights * (expit(logits) - soft_targets)
        loss = weights @ (np.logaddexp(0, logits) - soft_targets * logits)
        return loss, np.array([errors @ standardized, errors.sum()])

    bounds = [(1e-3, None), (None, None)]
    slope, intercept = minimize(compute_loss, [1.0, 0.0], jac=True, method="L-BFGS-B", bounds=bounds).x
    return slope / scale, intercept - slope * centre / scale


def find_f1_threshold(scores: Array, is_positive: Array, weights: Array) -> float:
    """Return the threshold with the highest F1, midway between two scores."""
    if not is_positive.any():
        return float(np.finfo(np.float32).max)
    order = np.argsort(-scores, kind="stable")
    ranked = np.append(scores[order], scores.min() - 1)
    true_positives = (weights * is_positive)[order].cumsum()
    f1 = true_positives / (weights[order].cumsum() + true_positives[-1])
    last_included = np.where(np.diff(ranked) < 0, f1, -1).argmax()
    return float(ranked[last_included : last_included + 2].mean())


def calibrate_head(head: Head, scores: Array, targets: Targets) -> Head:
    """Return `head` with the probabilities, thresholds and precision curve that fit the held-out `scores`."""
    if targets.is_regression:
        half_width = compute_half_width((scores - targets.dense)[:, 0])
        return replace(head, intercepts=targets.dense.mean(axis=0), thresholds=np.array([half_width]))
    head = replace(head, **fit_calibration(scores, targets))
    return replace(head, precision_curve=compute_precision_curve(head, scores, targets))


def compute_precision_curve(head: Head, scores: Array, targets: Targets) -> Array:
    """Return rows (minimum probability, coverage, precision) of the decisions with at least that probability.

    Coverage is the fraction of all decisions. One more error is assumed, so that few rows cannot show a high precision.
    """
    rows, columns = np.nonzero(head.decide_classes(scores) & (targets.dense != 0))
    probabilities = head.compute_probabilities(scores)[rows, columns]
    order = np.argsort(-probabilities, kind="stable")
    weights = targets.get_weights()[rows[order]]
    totals, hits = weights.cumsum(), (weights * (targets.dense[rows, columns][order] > 0)).cumsum()
    curve = np.column_stack([probabilities[order], totals / weights.sum(), hits / (totals + 1)])
    curve = curve[np.diff(curve[:, 0], append=-1) < 0]  # A minimum cannot separate equal probabilities.
    curve[:, 2] = np.maximum.accumulate(curve[::-1, 2])[::-1]  # A lower minimum may be the more precise one.
    return curve[np.unique(np.linspace(0, len(curve) - 1, min(len(curve), MAX_CURVE_POINTS)).astype(int))]


def fit_calibration(scores: Array, targets: Targets) -> dict[str, Any]:
    """Return a head's `slopes`, `intercepts` and `thresholds`."""
    weights = targets.get_weights()
    if not targets.is_multi_label:
        slopes, intercepts = fit_softmax(scores, targets.dense > 0, weights)
        return {"slopes": slopes, "intercepts": intercepts, "thresholds": np.zeros(0)}
    concepts = [
        (column[values != 0], values[values != 0] > 0, weights[values != 0])
        for column, values in zip(scores.T, targets.dense.T, strict=True)
    ]
    slopes, intercepts = np.array([fit_sigmoid(*concept) for concept in concepts]).T
    thresholds = np.array([find_f1_threshold(*concept) for concept in concepts])
    return {"slopes": slopes, "intercepts": intercepts, "thresholds": thresholds}
