from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from scipy.special import expit, softmax
from scipy.stats import binomtest
from sklearn import linear_model
from sklearn.metrics import average_precision_score, f1_score
from sklearn.metrics.pairwise import chi2_kernel
from sklearn.svm import SVC

from hopool.methods.classifiers.calibration import find_f1_threshold, fit_sigmoid, fit_softmax
from hopool.methods.classifiers.conjugate_gradient import RidgeProblem, build_sketch, sum_curvature, sum_first_pass
from hopool.methods.classifiers.kernels import compute_feature_sums, finish_kernel
from hopool.methods.classifiers.metrics import (
    compute_average_precision,
    compute_metrics,
    compute_test_intervals,
    format_headline_metrics,
)
from hopool.methods.classifiers.selection import assign_folds, select_parameters
from hopool.methods.classifiers.solvers import Discriminant, Ridge, SupportVectors
from hopool.methods.classifiers.targets import Targets


def to_signed_indicators(labels):
    return np.where(np.asarray(labels)[:, None] == np.unique(labels), 1, -1)


def make_blobs(seed, n=60, length=20):
    rng, labels = np.random.default_rng(seed), np.arange(n) % 7 % 3
    return rng.normal(size=(3, length))[labels] + 1.5 * rng.normal(size=(n, length)), to_signed_indicators(labels)


@given(st.integers(1, 300), st.integers(1, 9), st.integers(1, 1100))
def test_kernels_match_their_equations(n, m, length):
    rng = np.random.default_rng([n, m])
    a, b = (np.maximum(rng.normal(size=(count, length)), 0).astype(np.float32) for count in (n, m))
    for other in (b, a):
        actual = finish_kernel("chi2", compute_feature_sums("chi2", a, other), 0.01)
        np.testing.assert_allclose(actual, chi2_kernel(a, other, gamma=0.01), rtol=1e-4)
        np.testing.assert_allclose(
            compute_feature_sums("intersection", a, other), [np.minimum(row, other).sum(axis=1) for row in a], rtol=1e-4
        )


@given(st.integers(0, 100), st.sampled_from([0.01, 1.0, 30.0]))
def test_weighted_ridge_without_held_out_rows_equals_a_refit(seed, penalty):
    (x, targets), rng = make_blobs(seed), np.random.default_rng(seed)
    targets[rng.random(targets.shape) < 0.2] = 0
    held_out = rng.random(60) < 0.2
    weights = rng.uniform(0.1, 2, 60)
    weighted = replace(Targets.from_dense("multi_label", targets), weights=weights)
    dual, bias = Ridge(x @ x.T, weighted, penalty).fit_without(held_out)
    for column, values in enumerate(targets.T):
        known = ~held_out & (values != 0)
        expected = linear_model.Ridge(penalty).fit(x[known], values[known], weights[known]).predict(x)
        np.testing.assert_allclose(x @ x.T @ dual[:, column] + bias[column], expected, atol=1e-6)


@given(st.integers(0, 100))
def test_kda_is_spectral_regression_and_the_nearest_class_mean(seed):
    (x, targets), held_out = make_blobs(seed), np.arange(60) >= 45
    members, centred = targets[:45] > 0, x - x[:45].mean(axis=0)
    responses = (members - members.mean(axis=0)) @ np.linalg.qr(np.random.default_rng(seed).normal(size=(3, 3)))[0]
    projected = centred @ centred[:45].T @ np.linalg.solve(centred[:45] @ centred[:45].T + 2 * np.eye(45), responses)
    distances = cdist(projected, [projected[:45][is_member].mean(axis=0) for is_member in members.T], "sqeuclidean")
    dual, bias = Discriminant(x @ x.T, Targets.from_dense("multi_class", targets), 2.0).fit_without(held_out)
    scores = x @ x.T @ dual + bias
    np.testing.assert_allclose(scores - scores[:, :1], -0.5 * (distances - distances[:, :1]), atol=1e-8)


def test_kda_ranks_a_small_weak_class_in_the_right_direction(rng):
    labels = (np.arange(400) % 5 == 0).astype(int)
    x = rng.normal(size=(400, 5)) + 0.4 * labels[:, None]
    targets = Targets.from_dense("multi_class", to_signed_indicators(labels))
    dual, bias = Discriminant(x @ x.T, targets, 1.0).fit_without(np.zeros(400, bool))
    scores = x @ x.T @ dual + bias
    assert scores[labels == 1, 1].mean() > scores[labels == 0, 1].mean()
    assert scores[labels == 0, 0].mean() > scores[labels == 1, 0].mean()


def test_svm_is_one_against_rest():
    x, targets = make_blobs(0)
    dual, bias = SupportVectors(x @ x.T, Targets.from_dense("multi_class", targets), 10.0).fit_without(
        np.arange(60) >= 50
    )
    expected = [SVC(C=0.1, kernel="linear").fit(x[:50], values[:50]).decision_function(x) for values in targets.T]
    np.testing.assert_allclose((x @ x.T @ dual + bias).T, expected, atol=1e-6)


def test_late_weights_leave_out_a_kernel_of_noise(rng):
    x, targets = make_blobs(0, n=120)
    noise = 6 * rng.normal(size=(120, 60))
    selection = select_parameters(
        Discriminant, [noise @ noise.T, x @ x.T], Targets.from_dense("multi_class", targets), np.arange(120) % 10
    )
    assert selection.part_weights[1] >= 0.9
    assert selection.validation_score > 0.85


def test_folds_keep_groups_together_and_classes_balanced():
    groups, targets = np.arange(120) // 3, to_signed_indicators(np.arange(120) // 60)
    folds = assign_folds(Targets.from_dense("multi_class", targets, groups), 10, 0)
    assert all(len(set(folds[groups == group])) == 1 for group in range(40))
    assert all(((targets[folds == fold] > 0).sum(axis=0) == 6).all() for fold in range(10))


def test_conjugate_gradients_reach_the_exact_solution(rng):
    x, targets = make_blobs(0, n=500, length=40)
    x = (x * np.geomspace(0.01, 1, 40) + 1).astype(np.float32)
    targets[rng.random(targets.shape) < 0.1] = 0
    blocks = [(x[start : start + 128], targets[start : start + 128].astype(np.int8)) for start in range(0, 500, 128)]
    sketch = build_sketch(x[:10])
    totals = sum_first_pass(blocks, sketch)
    problem = RidgeProblem(500, totals, sketch, np.full(40, 0.1))
    state = problem.initialize_state(totals["products"], targets.sum(axis=0), (targets != 0).sum(axis=0))
    for _ in range(20):
        state = problem.update_state(
            state, sum_curvature(blocks, problem.uncentre_weights(state["direction"]).astype("f4"))["curvature"]
        )
    for weights, values in zip(problem.uncentre_weights(state["solution"]).T, targets.T, strict=True):
        expected = linear_model.Ridge(0.1).fit(x[values != 0].astype(float), values[values != 0]).predict(x)
        np.testing.assert_allclose(x @ weights[:-1] + weights[-1], expected, atol=2e-3)


@pytest.mark.parametrize(
    ("targets", "kind", "expected"),
    [
        ([1, -1, -1, 1, 1], "step", 0.7),
        ([1, -1, -1, 1, 1], "area", 0.7333),
        ([1, -1, -1, 1, 1], "11-point", 0.7455),
        ([0, 1, -1, 0, 1], "11-point", 0.8485),
    ],
)
def test_known_average_precisions(targets, kind, expected):
    assert compute_average_precision(-np.arange(5), np.array(targets), kind) == pytest.approx(expected, abs=1e-4)


@given(st.integers(0, 1000), st.integers(1, 6))
def test_step_ap_matches_scikit_learn_with_ties(seed, levels):
    rng = np.random.default_rng(seed)
    scores, positive = rng.integers(levels, size=30), rng.permutation(30) < 9
    expected = 0.3 if levels == 1 else average_precision_score(positive, scores)
    assert compute_average_precision(scores, 2 * positive - 1) == pytest.approx(expected)


def test_undefined_classes_are_left_out_and_counted():
    actual = compute_metrics(np.array([[2, 2, 0], [1, 1, 0]]), np.array([[1, -1, -1], [-1, 1, -1]]), True, "step")
    assert actual["per_class"]["ap"] == [1, 0.5, None]
    assert format_headline_metrics(actual | {"n_classes": 3}) == [("MAP (step AP, over 2 of 3 classes)", "75.0%")]


def test_majority_prediction_has_chance_mean_class_accuracy():
    actual = compute_metrics(np.tile([1, 0], (100, 1)), to_signed_indicators([0] * 90 + [1] * 10), False, "step")
    assert (actual["accuracy"], actual["mean_class_accuracy"]) == (0.9, 0.5)


def test_row_weight_equals_a_repeated_row_in_kda():
    x, targets = make_blobs(0)
    rows, no_rows = np.r_[:60, :10], np.zeros(70, bool)
    weighted = replace(Targets.from_dense("multi_class", targets), weights=np.bincount(rows).astype(float))
    dual, bias = Discriminant(x @ x.T, weighted, 2.0).fit_without(no_rows[:60])
    repeated = Targets.from_dense("multi_class", targets[rows])
    expected_dual, expected_bias = Discriminant(x[rows] @ x[rows].T, repeated, 2.0).fit_without(no_rows)
    np.testing.assert_allclose(x @ x.T @ dual + bias, x @ x[rows].T @ expected_dual + expected_bias, atol=1e-8)


@given(st.integers(0, 40), st.integers(1, 4))
def test_accuracy_interval_is_wilsons_over_groups(n_correct, group_size):
    groups = np.arange(40 * group_size) // group_size
    targets = Targets.from_dense("multi_class", to_signed_indicators(groups % 2), groups)
    intervals = compute_test_intervals(dict.fromkeys(("accuracy", "mean_class_accuracy"), n_correct / 40), targets)
    expected = binomtest(n_correct, 40).proportion_ci(method="wilson")
    np.testing.assert_allclose(list(intervals.values()), [expected] * 2, atol=1e-6)


@pytest.mark.parametrize("scale", [1, 1e-3])
def test_calibration_recovers_the_true_odds(rng, scale):
    scores, weights = rng.normal(size=(5000, 3)), np.ones(5000)
    is_positive = rng.random(5000) < expit(2 * scores[:, 0] - 1)
    slope, intercept = fit_sigmoid(scale * scores[:, 0], is_positive, weights)
    assert (scale * slope, intercept) == pytest.approx((2, -1), abs=0.15)
    labels = (rng.random((5000, 1)) > softmax(3 * scores + [0, -1, -4], axis=1).cumsum(axis=1)).sum(axis=1)
    slopes, intercepts = fit_softmax(scale * scores, to_signed_indicators(labels) > 0, weights)
    assert (*scale * slopes, *intercepts - intercepts[0]) == pytest.approx((3, 3, 3, 0, -1, -4), abs=0.3)


def test_threshold_has_the_highest_weighted_f1(rng):
    scores, weights = rng.normal(size=60).round(1), rng.uniform(0.1, 3, 60)
    is_positive = scores + rng.normal(size=60) > 0.5
    expected = max(f1_score(is_positive, scores >= threshold, sample_weight=weights) for threshold in scores)
    decisions = scores >= find_f1_threshold(scores, is_positive, weights)
    assert f1_score(is_positive, decisions, sample_weight=weights) == pytest.approx(expected)
