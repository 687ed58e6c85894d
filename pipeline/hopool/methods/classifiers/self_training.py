"""Self-training: ridge regression on the labelled rows and on inferred labels, if held-out rows show no loss."""

from dataclasses import replace

import numpy as np

from hopool.methods.classifiers.calibration import calibrate_head
from hopool.methods.classifiers.head import Head, compute_fused_kernel
from hopool.methods.classifiers.pseudo_labels import Parameters, compute_influences, estimate_pool, infer_labels
from hopool.methods.classifiers.selection import ClassifierOptions, Selection, assign_folds
from hopool.methods.classifiers.solvers import Ridge
from hopool.methods.classifiers.targets import Targets
from hopool.methods.numerics.arrays import Array

PARAMETERS = Parameters()
MAX_LABELLED_PENALTY = 0.03
# A few held-out rows cannot show a small loss. So the gain, in standard errors, may be slightly negative while the
# unlabelled rows resemble the labelled ones, and must be clear once they do not.
DISTANCES, MIN_GAINS = (0.02, 0.08, 0.25), (-0.75, 2.0, 4.0)


def self_train(
    options: ClassifierOptions,
    sums: Array,
    is_labelled: Array,
    targets: Targets,
    head: Head,
    selection: Selection,
    seed: int,
    parameters: Parameters = PARAMETERS,
) -> tuple[Head, Array] | None:
    """Return a dual head over all rows of `sums` with its held-out scores, or None if `head` is to be kept.

    `targets`, `head` and `selection` are those of the labelled rows alone. Each fold repeats the whole procedure, so
    a held-out row has no part in the inferred labels.
    """
    order, n_labelled = np.argsort(~is_labelled, kind="stable"), len(targets)
    gram = compute_fused_kernel(options.kernel, sums, head.scales, head.weights)[np.ix_(order, order)]
    shares, distance = estimate_pool(gram, is_labelled[order], targets, parameters.share_shrinkage)
    influences = compute_influences(gram, parameters)[n_labelled:]
    penalty = options.penalty or min(selection.penalty, MAX_LABELLED_PENALTY)
    supervised = Ridge(gram[:n_labelled, :n_labelled], targets, penalty)
    weights = np.append(targets.get_weights(), np.full(len(influences), min(penalty / parameters.penalty, 1)))
    joint = Ridge(gram, replace(targets.take_rows(np.zeros(len(gram), int)), weights=weights), penalty)
    # Each class keeps its share of the labels, so the model treats rare classes as the supervised one does.
    class_weights = 1 if targets.is_multi_label else ((targets.dense > 0).mean(axis=0) / shares).clip(max=2)

    def fit_without(held_out: Array) -> tuple[Array, Array]:
        dual, bias = supervised.fit_without(held_out)
        scores, labels = gram[n_labelled:, :n_labelled] @ dual + bias, targets.dense * ~held_out[:, None]
        probabilities = infer_labels(influences, labels, scores, shares, targets.is_multi_label, parameters)
        joint.set_targets(np.vstack([targets.dense, 2 * class_weights * probabilities - 1]))
        return joint.fit_without(np.append(held_out, np.zeros(len(scores), bool)))

    folds, held_out_scores = assign_folds(targets, Ridge.fold_count, seed), np.empty(targets.dense.shape)
    for held_out in (folds == fold for fold in np.unique(folds)):
        dual, bias = fit_without(held_out)
        held_out_scores[held_out] = gram[:n_labelled][held_out] @ dual + bias
    candidate = calibrate_head(head, held_out_scores, targets)
    gain = _compare_losses(
        head.compute_probabilities(selection.held_out_scores), candidate.compute_probabilities(held_out_scores), targets
    )
    if gain < np.interp(distance, DISTANCES, MIN_GAINS):
        return None
    dual, bias = fit_without(np.zeros(n_labelled, bool))
    return replace(candidate, dual=dual[np.argsort(order)], bias=bias), held_out_scores


def _compare_losses(before: Array, after: Array, targets: Targets) -> float:
    """Return the decrease of the probabilities' squared error in standard errors, with classes weighted equally."""
    is_positive, is_known, strata = targets.dense > 0, targets.dense != 0, targets.find_rarest_classes()
    gains = (((before - is_positive) ** 2 - (after - is_positive) ** 2) * is_known).sum(axis=1)
    gains /= np.bincount(strata)[strata]
    return float(gains.mean() * np.sqrt(len(gains)) / max(gains.std(), 1e-12))
