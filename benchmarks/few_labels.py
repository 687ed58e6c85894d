"""Accuracy with few labels: self-training, suggested labels, label issues, novelty and requested precision.

python benchmarks/few_labels.py COMMAND runs/scenes runs/histology ...

Each argument is an index of class directories, from `hopool index`. 70% of each class is the collection, from which
labels are drawn, and the rest is the test set. `tune` never sees the test set. The classifiers are those of a run,
fitted in memory on one Gram matrix.
"""

import argparse
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from timing import print_table  # isort: skip  (It sets BLAS variables before NumPy is imported.)

import numpy as np
from cleanlab.rank import get_label_quality_scores
from matplotlib.figure import Figure
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, roc_auc_score
from sklearn.model_selection import cross_val_predict

import hopool
from hopool.job.settings import ClassifierSettings
from hopool.methods.analysis.sampling import choose_informative_rows, count_uncertain_rows
from hopool.methods.classifiers.label_issues import score_label_issues
from hopool.methods.classifiers.novelty import compute_novelty, count_prototypes, fit_prototypes
from hopool.methods.classifiers.selection import fit_head
from hopool.methods.classifiers.self_training import PARAMETERS, self_train
from hopool.methods.classifiers.targets import Targets
from hopool.methods.numerics.arrays import rank_within_strata

TEST_FRACTION = 0.3
FEW_LABELS = 5  # per class
ROUND_LABELS = (3, 5, 10, 20)  # per class, after each round of suggestions
PROBE_PENALTIES = (0.1, 0.01, 0.001)  # for unit-length features
OPTIONS = ClassifierSettings()


class Collection(NamedTuple):
    gram: np.ndarray
    classes: np.ndarray
    embeddings: np.ndarray | None  # the network's, for the probe
    rows: np.ndarray  # those that may be labelled
    test: np.ndarray

    @property
    def class_count(self):
        return self.classes.max() + 1

    def hold_out(self, fraction, seed):
        """Return the collection with a new test set, taken from its `rows`."""
        classes = self.classes[self.rows]
        ranks = rank_within_strata(classes, np.random.default_rng(seed).random(len(classes)))
        is_test = ranks >= np.round((1 - fraction) * np.bincount(classes)[classes])
        return self._replace(rows=self.rows[~is_test], test=self.rows[is_test])

    def draw_labelled(self, per_class, rng):
        return self.rows[rank_within_strata(self.classes[self.rows], rng.random(len(self.rows))) < per_class]


def load_collection(directory):
    run = hopool.load(directory)
    signatures, ids = run.signatures()
    signatures, order = signatures.compute(scheduler="synchronous"), np.argsort(ids)
    order = order[signatures.any(axis=1)[order]]
    parts = dict(zip(run.job.parts, np.split(signatures, run.job.part_edges[1:-1], axis=1), strict=True))
    weights = run.job.late_weights or [1 / len(parts)] * len(parts)
    gram = len(parts) * sum(weight * (part @ part.T) for weight, part in zip(weights, parts.values(), strict=True))
    embeddings = len(parts) ** 0.5 * parts["embedding"][order] if "embedding" in parts else None
    classes = np.unique([name.partition("/")[0] for name in ids[order]], return_inverse=True)[1]
    rows = np.arange(len(order))
    return Collection(gram[np.ix_(order, order)].astype(float), classes, embeddings, rows, rows).hold_out(
        TEST_FRACTION, 0
    )


def build_targets(labels):
    return Targets.from_dense("multi_class", np.where(labels[:, None] == np.unique(labels), 1, -1))


def compute_scores(head, products):
    return head.scales[0] * products @ head.dual + head.bias


def fit_models(gram, targets, labelled, pool, parameters=PARAMETERS):
    """Return the supervised and the self-trained model, each as (head, scores of all rows)."""
    rows = np.append(labelled, pool)
    head, selection = fit_head(OPTIONS, gram[np.ix_(labelled, labelled)][None], targets, None, 0)
    supervised = head, compute_scores(head, gram[:, labelled])
    is_labelled = np.arange(len(rows)) < len(labelled)
    result = self_train(OPTIONS, gram[np.ix_(rows, rows)][None], is_labelled, targets, head, selection, 0, parameters)
    return supervised, (result[0], compute_scores(result[0], gram[:, rows])) if result else supervised


def compute_error(collection, labelled, scores):
    """Return the test error in percent. A class without a labelled row is never predicted."""
    predictions = np.unique(collection.classes[labelled])[scores[collection.test].argmax(axis=1)]
    return 100 * np.mean(predictions != collection.classes[collection.test])


def measure_errors(collection, seed, per_class=FEW_LABELS, pool_kind="even", parameters=PARAMETERS):
    """Return the errors without and with self-training."""
    rng, classes = np.random.default_rng(seed), collection.classes
    labelled = collection.draw_labelled(per_class, rng)
    pool, ranks = np.setdiff1d(collection.rows, labelled), rng.permutation(collection.class_count)
    if pool_kind == "other classes":  # Three quarters of the classes have no label.
        is_known = ranks[classes] < max(2, collection.class_count // 4)
        labelled, test = labelled[is_known[labelled]], collection.test[is_known[collection.test]]
        collection = collection._replace(test=test)
    elif pool_kind != "even":
        exponents = ranks > 0 if pool_kind == "25:1" else ranks / ranks.max()
        limits = np.bincount(classes[pool]) / 25.0**exponents
        pool = pool[rank_within_strata(classes[pool], rng.random(len(pool))) < limits[classes[pool]]]
    models = fit_models(collection.gram, build_targets(classes[labelled]), labelled, pool, parameters)
    return [compute_error(collection, labelled, scores) for _, scores in models]


def measure_concepts(collection, seed):
    """Return 100 - MAP without and with self-training, for five concepts that each cover a random third of classes."""
    rng = np.random.default_rng(seed)
    flags = np.array([rng.permutation(collection.class_count) % 3 == 0 for _ in range(5)]).T[collection.classes]
    labelled, test = collection.draw_labelled(FEW_LABELS, rng), collection.test
    targets = Targets.from_dense("multi_label", np.where(flags[labelled], 1, -1))
    models = fit_models(collection.gram, targets, labelled, np.setdiff1d(collection.rows, labelled))
    return [100 - 100 * average_precision_score(flags[test], scores[test]) for _, scores in models]


def average_draws(measure, collections, draw_count):
    """Return an array (collections, values) of the means of `measure(collection, seed)`."""
    return np.array(
        [np.mean([measure(item, seed) for seed in range(draw_count)], axis=0) for item in collections.values()]
    )


def format_reductions(errors):
    """Return a cell for each row (error before, error after), and the mean relative reduction."""
    reduction = np.mean(1 - errors[:, 1] / np.maximum(errors[:, 0], 1e-9))
    return [*(f"{before:.1f}, {after:.1f}" for before, after in errors), f"{reduction:.0%}"]


def report_self_training(collections, options):
    measures = {
        f"{kind} pool": partial(measure_errors, pool_kind=kind)
        for kind in ("even", "25:1", "long-tailed", "other classes")
    }
    measures |= {"30 labels a class": partial(measure_errors, per_class=30), "concepts": measure_concepts}
    rows = (
        (name, format_reductions(average_draws(measure, collections, options.draws)))
        for name, measure in measures.items()
    )
    print_table([*collections, "Fewer errors"], rows)


def tune_parameters(collections, options):
    """Halve and double each parameter in turn, on validation rows."""

    def evaluate_parameters(parameters):
        def measure(collection, seed):
            return measure_errors(collection.hold_out(0.2, seed), seed, parameters=parameters)

        return format_reductions(average_draws(measure, collections, options.draws))

    candidates = {"shipped": PARAMETERS}
    for field in fields(PARAMETERS):
        for factor in (0.5, 2) if not options.only or field.name in options.only else ():
            value = getattr(PARAMETERS, field.name)
            value = 1 - (1 - value) * factor if field.name == "diffusion" else type(value)(value * factor)
            candidates[f"{field.name} = {value:g}"] = replace(PARAMETERS, **{field.name: value})
    print_table(
        [*collections, "Fewer errors"], ((name, evaluate_parameters(item)) for name, item in candidates.items())
    )


def measure_rounds(collection, seed):
    """Return the errors (rounds, methods) of random labels and of the loop of `hopool suggest`."""
    gram, classes, rng = collection.gram, collection.classes, np.random.default_rng(seed)
    shuffled, chosen, errors = rng.permutation(collection.rows), np.zeros(0, int), []
    candidates, margins = collection.rows, None
    for per_class in list_round_sizes(collection):
        count = per_class * collection.class_count
        if len(chosen):
            candidates = candidates[np.argsort(margins[candidates])[: count_uncertain_rows(count - len(chosen))]]
        rows = choose_informative_rows(
            gram[np.ix_(candidates, candidates)], np.zeros(len(candidates), bool), count - len(chosen), seed
        )
        chosen = np.append(chosen, candidates[rows])
        candidates = np.setdiff1d(collection.rows, chosen)
        head, scores = fit_models(gram, build_targets(classes[chosen]), chosen, candidates)[1]
        margins, drawn = head.compute_margins(scores), shuffled[:count]
        random_models = fit_models(gram, build_targets(classes[drawn]), drawn, shuffled[count:])
        random_errors = [compute_error(collection, drawn, model[1]) for model in random_models]
        errors.append(
            [compute_probe_error(collection, drawn), *random_errors, compute_error(collection, chosen, scores)]
        )
    return errors


def compute_probe_error(collection, labelled):
    """The probe gets the penalty that is best on the test set, which favours it."""
    x, y = collection.embeddings, collection.classes
    probes = (LogisticRegression(alpha=alpha, max_iter=300).fit(x[labelled], y[labelled]) for alpha in PROBE_PENALTIES)
    return min(compute_error(collection, labelled, probe.predict_proba(x)) for probe in probes)


def list_round_sizes(collection):
    return [count for count in ROUND_LABELS if count * collection.class_count < len(collection.rows) - 1]


def report_suggestions(collections, options):
    names = (
        "logistic probe, random labels",
        "no self-training, random labels",
        "hopool, random labels",
        "hopool, suggested labels",
    )
    errors = average_draws(measure_rounds, collections, options.draws)
    counts = ROUND_LABELS[: errors.shape[1]]
    rows = ((f"{count} a class", format_reductions(errors[:, index][:, [0, -1]])) for index, count in enumerate(counts))
    print_table([*collections, "Fewer errors"], rows)
    if options.plot:
        figure = Figure((6, 3.8))
        axes = figure.subplots(
            subplot_kw={"xscale": "log", "xlabel": "labels per class", "ylabel": "mean accuracy (%)"}
        )
        axes.plot(counts, 100 - errors.mean(axis=0), marker="o", label=names)
        axes.set_xticks(counts, map(str, counts))
        axes.minorticks_off()
        axes.legend(reverse=True)
        figure.savefig(options.plot, dpi=110, bbox_inches="tight")


def measure_label_issues(collection, seed):
    """Flip a tenth of the labels. Return the percentage of flips among the first tenth of each ranking."""
    rng, labels = np.random.default_rng(seed), collection.classes.copy()
    flipped = rng.permutation(len(labels))[: len(labels) // 10]
    labels[flipped] = (labels[flipped] + rng.integers(1, collection.class_count, len(flipped))) % collection.class_count
    targets = build_targets(labels)
    head, selection = fit_head(OPTIONS, collection.gram[None], targets, None, seed)
    rankings = [-score_label_issues(head, selection.held_out_scores, targets.dense)]
    if collection.embeddings is not None:
        probes = [LogisticRegression(alpha=alpha, max_iter=300) for alpha in (1, 0.1)]
        outputs = [cross_val_predict(probe, collection.embeddings, labels, method="predict_proba") for probe in probes]
        probabilities = max(outputs, key=lambda values: np.log(values[np.arange(len(labels)), labels]).sum())
        rankings.append(get_label_quality_scores(labels, probabilities))
    return [100 * np.isin(np.argsort(ranking)[: len(flipped)], flipped).mean() for ranking in rankings]


def measure_trust(collection, seed):
    """Withhold one class. Return the percentages of `report_trust`."""
    gram, classes, test = collection.gram, collection.classes, collection.test
    is_withheld = classes == seed % collection.class_count
    rows = collection.rows[~is_withheld[collection.rows]]
    targets, training_gram = build_targets(classes[rows]), gram[np.ix_(rows, rows)]
    factors, scale = fit_prototypes(training_gram, targets, count_prototypes(targets.n_classes), seed)
    novelty, known = compute_novelty(gram[:, rows] @ factors) / scale, test[~is_withheld[test]]
    head = fit_head(OPTIONS, training_gram[None], targets, None, seed)[0]
    scores, curve = compute_scores(head, gram[np.ix_(known, rows)]), head.precision_curve
    is_decided = head.compute_probabilities(scores).max(axis=1) >= curve[curve[:, 2] >= 0.98, 0].min(initial=1)
    is_correct = np.unique(classes[rows])[scores.argmax(axis=1)] == classes[known]
    values = roc_auc_score(is_withheld[test], novelty[test]), np.mean(novelty[known] > 1), is_decided.mean()
    return 100 * np.array([*values, 1 - np.sum(is_decided & ~is_correct) / max(is_decided.sum(), 1)])


def report_trust(collections, options):
    names = ["Flips found", "Flips found by cleanlab"]
    issues = average_draws(measure_label_issues, collections, options.draws)
    names = [*names[: issues.shape[1]], "Novelty AUROC", "Known images called novel", "Coverage for 98%", "Precision"]
    values = np.hstack([issues, average_draws(measure_trust, collections, options.draws)]).T
    rows = ((name, [f"{value:.1f}" for value in (*row, row.mean())]) for name, row in zip(names, values, strict=True))
    print_table([*collections, "Mean"], rows)


COMMANDS = {
    "tune": tune_parameters,
    "self-training": report_self_training,
    "suggest": report_suggestions,
    "trust": report_trust,
}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=COMMANDS)
    parser.add_argument("runs", nargs="+", type=Path)
    parser.add_argument("--draws", type=int, default=10)
    parser.add_argument("--only", nargs="+", metavar="PARAMETER", help="the parameters that `tune` varies")
    parser.add_argument("--plot", type=Path, help="the image file that `suggest` writes")
    options = parser.parse_args(arguments)
    COMMANDS[options.command]({path.name: load_collection(path) for path in options.runs}, options)


if __name__ == "__main__":
    main()
