"""Compare the `pretrained` preset with a linear probe of the same frozen network, on the same splits and one core.

python benchmarks/linear_probe.py scene15 --set split.train_per_class=100

The probe uses the same layers, scales and flips. Cross-validation on the training images selects its features (the
class token, the mean token or both), its classifier (KDA or logistic regression) and its penalty. The network runs once
per image, and all classifiers are fitted in memory. Each error rate is also given for five training images per class.
"""

import argparse
import tempfile
import time
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import timing  # noqa: F401  # isort: skip  (It must set the BLAS environment variables first.)
import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier

import hopool
from hopool.data.splits import compute_strata
from hopool.encoder.adaptation import resolve_external_descriptors
from hopool.encoder.encoder import Encoder
from hopool.encoder.features import extract_features
from hopool.execution.context import ExecutionContext
from hopool.methods.classifiers.metrics import compute_metrics
from hopool.methods.classifiers.selection import assign_folds, compute_validation_score, fit_head
from hopool.methods.classifiers.targets import Targets
from hopool.methods.numerics.arrays import rank_within_strata
from hopool.methods.numerics.normalise import normalise_vector
from hopool.models.inputs import load_pixels
from hopool.stages.request import RunRequest, open_run, validate_request
from hopool.stages.split import iter_splits

FEW_SHOT_IMAGES = 5  # per class
FEW_SHOT_DRAWS = 5
FOLD_COUNT = 5
LOGISTIC_PENALTIES = (0.1, 0.01, 0.001)


class Fit(NamedTuple):
    validation_score: float
    test_scores: np.ndarray


def compute_features(job, paths):
    """Return (signatures, class tokens, mean tokens), and the seconds per image of (the network, pooling)."""
    encoder = Encoder(job, {})
    rows = []
    seconds = np.zeros(2)
    for batch in batched(paths, job.network.batch):
        for features in extract_features(job, [load_pixels(path, job) for path in batch]):
            start_time = time.thread_time()
            signature = encoder.compute_signature(features)
            seconds += features.seconds["network"], time.thread_time() - start_time
            tokens = (features.get_external_descriptors(kind, job.descriptor) for kind in ("embedding", "network"))
            rows.append((signature, *(normalise_vector(values.mean(axis=0)) for values, _ in tokens)))
    return [np.stack(column) for column in zip(*rows, strict=True)], seconds / len(paths)


def fit_kernel_classifier(job, sums, part_weights, targets, train, test):
    head, selection = fit_head(job.classifier, sums[:, train][..., train], targets.take_rows(train), part_weights, 0)
    kernel = np.tensordot(head.weights * head.scales, sums[:, test][..., train], axes=1)
    return Fit(selection.validation_score, kernel @ head.dual + head.bias)


def compute_logistic_scores(x, targets, train, test, penalty):
    model = LogisticRegression(alpha=penalty, max_iter=200)
    if targets.is_multi_label:
        return OneVsRestClassifier(model).fit(x[train], targets.dense[train] > 0).decision_function(x[test])
    scores = model.fit(x[train], targets.dense[train].argmax(axis=1)).decision_function(x[test])
    return scores if scores.ndim == 2 else np.outer(scores, (-1, 1))


def fit_logistic_regression(x, targets, train, test):
    folds = assign_folds(targets.take_rows(train), FOLD_COUNT, 0)
    validation_scores = {}
    for penalty in LOGISTIC_PENALTIES:
        scores = np.empty((len(train), targets.n_classes))
        for is_held_out in (folds == fold for fold in range(FOLD_COUNT)):
            scores[is_held_out] = compute_logistic_scores(x, targets, train[~is_held_out], train[is_held_out], penalty)
        validation_scores[penalty] = compute_validation_score(scores, targets.dense[train], targets.is_multi_label)
    best_penalty = max(validation_scores, key=validation_scores.get)
    return Fit(validation_scores[best_penalty], compute_logistic_scores(x, targets, train, test, best_penalty))


def compare_with_probe(source, settings, scratch):
    job = hopool.load_job("pretrained", settings)
    request = RunRequest(job, job.storage.locate_source(source), job.storage.locate_output(scratch))
    run = open_run(request, validate_request(request), ExecutionContext())
    splits = [(split.train, split.test) for _, split in iter_splits(run)]
    used_rows = np.unique(np.concatenate([rows for split in splits for rows in split]))
    splits = [(np.searchsorted(used_rows, train), np.searchsorted(used_rows, test)) for train, test in splits]
    targets = Targets(run.targets.task, run.targets.values[used_rows], np.arange(len(used_rows)))
    paths = [source / image_id for image_id in run.source.ids.take(run.labels.images[used_rows]).to_pylist()]

    job = resolve_external_descriptors(run.job, load_pixels(paths[0], job))
    (signatures, class_tokens, mean_tokens), (network_seconds, pooling_seconds) = compute_features(job, paths)
    sums = np.stack([part @ part.T for part in np.split(signatures, job.part_edges[1:-1], axis=1)]).astype(float)
    probe_features = [class_tokens, mean_tokens, np.hstack([class_tokens, mean_tokens]) * np.float32(0.5**0.5)]
    probe_sums = [(x @ x.T).astype(float)[None] for x in probe_features]

    def compute_errors(train, test):
        """Return the error rates of (the best probe, the preset), in percent."""
        probes = [fit_kernel_classifier(job, gram, None, targets, train, test) for gram in probe_sums]
        best_features = probe_features[np.argmax([probe.validation_score for probe in probes])]
        probes.append(fit_logistic_regression(best_features, targets, train, test))
        best_probe = max(probes, key=lambda probe: probe.validation_score)
        preset = fit_kernel_classifier(job, sums, job.late_weights, targets, train, test)
        key = "map" if targets.is_multi_label else "mean_class_accuracy"
        return [
            100
            - 100 * compute_metrics(fit.test_scores, targets.dense[test], targets.is_multi_label, job.metrics.ap)[key]
            for fit in (best_probe, preset)
        ]

    train, test = splits[0]
    strata = compute_strata(targets.values)[train]
    rng = np.random.default_rng(0)
    few_shot_splits = [
        (train[rank_within_strata(strata, rng.random(len(train))) < FEW_SHOT_IMAGES], test)
        for _ in range(FEW_SHOT_DRAWS)
    ]
    print(f"{len(train):,} training and {len(test):,} test images")
    for name, protocol_splits in {"full": splits, f"{FEW_SHOT_IMAGES} per class": few_shot_splits}.items():
        errors = [compute_errors(*split) for split in protocol_splits]
        probe_error, pooled_error = np.mean(errors, axis=0)
        reduction = f"{1 - pooled_error / probe_error:.1%}" if probe_error else "n/a"
        print(
            f"{name}: error {probe_error:.2f}% for the probe, {pooled_error:.2f}% pooled; "
            f"standard deviations {np.std(errors, axis=0).round(2)}; relative reduction {reduction}"
        )
    print(f"per image: network {1000 * network_seconds:.1f} ms, pooling {1000 * pooling_seconds:.1f} ms")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as scratch:
        compare_with_probe(options.source, options.set, scratch)


if __name__ == "__main__":
    main()
