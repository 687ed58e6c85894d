"""Choose a classifier's penalty and the weights of late fusion by cross-validation on training rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Protocol

import numpy as np

from hopool.methods.classifiers.calibration import calibrate_head
from hopool.methods.classifiers.head import Head
from hopool.methods.classifiers.kernels import KernelName, compute_kernel_scale, finish_kernel
from hopool.methods.classifiers.metrics import average_defined, compute_average_precisions, compute_class_accuracies
from hopool.methods.classifiers.regression import compute_errors
from hopool.methods.classifiers.solvers import Solver, get_solver_class
from hopool.methods.classifiers.targets import Targets
from hopool.methods.numerics.arrays import Array

PENALTIES = (0.03, 0.01, 0.1, 0.003, 0.3, 0.001, 1.0)  # Ties go to the first.
REGRESSION_PENALTIES = (*PENALTIES, 3.0, 10.0, 100.0)  # Unlike a class, a number suffers from too little shrinkage.
WEIGHT_FACTORS = ((0.0, 1 / 3, 3.0), (0.6, 1.7))  # applied to each part's weight, in a coarse and a fine round
HALVING_GAP = 0.04  # A part whose own validation score is this far below the best starts with half the weight.


class ClassifierOptions(Protocol):
    """The keys of a job's `classifier` table that model selection reads."""

    @property
    def kind(self) -> str: ...
    @property
    def kernel(self) -> KernelName: ...
    @property
    def penalty(self) -> float | None: ...
    @property
    def rho(self) -> float | None: ...


@dataclass(frozen=True)
class Selection:
    penalty: float
    part_weights: tuple[float, ...]
    held_out_scores: Array  # (n_rows, n_classes), each from a fit without the row's group
    validation_score: float


def assign_folds(targets: Targets, fold_count: int, seed: int) -> Array:
    """Return each row's fold. Groups are never divided, and are assigned round-robin within each class."""
    _, first_rows, group_indices = np.unique(targets.groups, return_index=True, return_inverse=True)
    is_positive = targets.dense > 0
    rarest_class = np.where(is_positive[first_rows], is_positive.sum(axis=0), np.inf).argmin(axis=1)
    strata = targets.dense[first_rows, 0] if targets.is_regression else rarest_class
    order = np.lexsort((np.random.default_rng(seed).random(len(first_rows)), strata))
    return (np.argsort(order) % fold_count)[group_indices]


def compute_validation_score(scores: Array, dense_targets: Array, is_multi_label: bool) -> float:
    """Return MAP or, for multi-class targets, its mean with mean class accuracy, which alone is too coarse.

    For float targets, return the coefficient of determination.
    """
    if dense_targets.dtype.kind == "f":
        return compute_errors(scores, dense_targets)["r2"] or 0.0
    mean_precision = average_defined(compute_average_precisions(scores, dense_targets))
    if is_multi_label:
        return mean_precision
    return (mean_precision + average_defined(compute_class_accuracies(scores, dense_targets))) / 2


def fuse_grams(grams: Sequence[Array], part_weights: Sequence[float]) -> Array:
    return grams[0] if len(grams) == 1 else np.tensordot(part_weights, grams, axes=1)


def select_parameters(
    solver_class: type[Solver],
    grams: Sequence[Array],
    targets: Targets,
    folds: Array,
    penalty: float | None = None,
    part_weights: Sequence[float] | None = None,
    validation_mask: Array | bool = True,
) -> Selection:
    """Search the penalty, then each part's weight in turn, then the penalty again. Given values are not searched.

    Rows with a negative fold are never held out. The others give the validation score where `validation_mask` is true.
    """
    is_scored = (folds >= 0) & validation_mask
    cache: dict[tuple[float, ...], Selection] = {}

    def evaluate_candidate(penalty: float, weights: Sequence[float]) -> Selection:
        if (penalty, *weights) not in cache:
            gram, scores = fuse_grams(grams, weights), np.zeros(targets.dense.shape)
            solver = solver_class(gram, targets, penalty)
            for fold in np.unique(folds[folds >= 0]):
                dual, bias = solver.fit_without(folds == fold)
                scores[folds == fold] = gram[folds == fold] @ dual + bias
            score = compute_validation_score(scores[is_scored], targets.dense[is_scored], targets.is_multi_label)
            cache[penalty, *weights] = Selection(penalty, tuple(weights), scores, score)
        return cache[penalty, *weights]

    def evaluate_weights(weights: Array) -> Selection:
        return evaluate_candidate(best.penalty, (weights / weights.sum()).round(6).tolist())

    penalties = (penalty,) if penalty is not None else REGRESSION_PENALTIES if targets.is_regression else PENALTIES
    initial_weights = part_weights or [1 / len(grams)] * len(grams)
    best = _pick_best([evaluate_candidate(candidate, initial_weights) for candidate in penalties])
    if part_weights is not None or len(grams) == 1:
        return best
    single_parts = list(map(evaluate_weights, np.eye(len(grams))))
    part_scores = np.nan_to_num([selection.validation_score for selection in single_parts])
    best = _pick_best([best, evaluate_weights(2 ** ((part_scores - part_scores.max()) / HALVING_GAP))])
    for factors, part in product(WEIGHT_FACTORS, np.argsort(part_scores, kind="stable")):
        candidates = (np.where(np.arange(len(grams)) == part, factor, 1) * best.part_weights for factor in factors)
        best = _pick_best([best, *(evaluate_weights(weights) for weights in candidates if weights.any())])
    best = _pick_best([best, *single_parts])
    return _pick_best([best, *(evaluate_candidate(candidate, best.part_weights) for candidate in penalties)])


def _pick_best(selections: Sequence[Selection]) -> Selection:
    return max(selections, key=lambda selection: round(selection.validation_score, 9))


def _compute_grams(options: ClassifierOptions, sums: Array) -> tuple[Array, list[Array]]:
    scales = np.array([compute_kernel_scale(options.kernel, part, options.rho) for part in sums])
    return scales, [finish_kernel(options.kernel, part, scale) for part, scale in zip(sums, scales, strict=True)]


def cross_validate(
    options: ClassifierOptions,
    sums: Array,
    targets: Targets,
    part_weights: Sequence[float] | None,
    seed: int,
    validation_mask: Array | bool = True,
    folds: Array | None = None,
) -> Selection:
    """Select what `options` and `part_weights` leave open, given `sums` (n_parts, n_rows, n_rows) over features."""
    solver_class = get_solver_class(options.kind, targets.task)
    folds = assign_folds(targets, solver_class.fold_count, seed) if folds is None else folds
    grams = _compute_grams(options, sums)[1]
    return select_parameters(solver_class, grams, targets, folds, options.penalty, part_weights, validation_mask)


def fit_head(
    options: ClassifierOptions,
    sums: Array,
    targets: Targets,
    part_weights: Sequence[float] | None,
    seed: int,
    validation_mask: Array | bool = True,
) -> tuple[Head, Selection]:
    """Cross-validate, fit on all rows, and calibrate on the held-out scores. The head is in dual form."""
    selection = cross_validate(options, sums, targets, part_weights, seed, validation_mask)
    scales, grams = _compute_grams(options, sums)
    solver_class = get_solver_class(options.kind, targets.task)
    solver = solver_class(fuse_grams(grams, selection.part_weights), targets, selection.penalty)
    dual, bias = solver.fit_without(np.zeros(len(targets), bool))
    # The threshold of a rare concept needs all its rows.
    rows = np.flatnonzero(np.broadcast_to(validation_mask | targets.is_multi_label, len(targets)))
    head = Head(targets.task, scales, np.array(selection.part_weights), dual, bias)
    return calibrate_head(head, selection.held_out_scores[rows], targets.take_rows(rows)), selection
