"""Time the streaming solver, scikit-learn's ridge and dask-ml's incremental SGD to equal accuracy, on two cores.

python benchmarks/solvers.py crops

Each starts from the same Zarr store, with the penalty that hopool's cross-validation selected. The target is the exact
solution's test accuracy minus half a point. Iterative solvers are timed up to the first pass that reaches it.
"""

import argparse
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import dask.array
import numpy as np
import pyarrow.parquet as pq
from dask_ml.wrappers import Incremental
from sklearn.linear_model import RidgeClassifier, SGDClassifier

import hopool
from hopool.execution.cluster import ClusterOptions

JOB = Path(__file__).parents[1] / "jobs/crops.toml"
SOLVER_STAGES = ("stream signatures", "form weights")
ACCURACY_TOLERANCE = 0.005
SGD_OPTIONS = (
    {"loss": "hinge"},
    {"loss": "squared_error", "learning_rate": "constant", "eta0": 0.3, "average": True},
)


@dataclass(frozen=True)
class Problem:
    x_train: dask.array.Array
    y_train: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray
    penalty: float


def load_problem(run):
    signatures, ids = run.signatures()
    index = pq.read_table(list(Path(run.folder.path).glob("cache/index-*")), columns=["id", "label"])
    labels = dict(zip(index["id"].to_pylist(), index["label"].to_pylist(), strict=True))
    y = np.unique([labels[image_id] for image_id in ids], return_inverse=True)[1]
    train_count = sum(image_id.startswith("train/") for image_id in ids)  # Training rows come first in the store.
    test_ids = set(run.predictions()["id"].to_pylist())
    is_test = np.array([image_id in test_ids for image_id in ids[train_count:]])
    x_test = signatures[train_count:].compute(scheduler="threads")[is_test]
    penalty = run.metrics["training"]["penalty"]
    return Problem(signatures[:train_count], y[:train_count], x_test, y[train_count:][is_test], penalty)


def print_result(solver_name, seconds, accuracy):
    print(f"{solver_name}: {seconds:.1f} s, accuracy {accuracy:.4f}", flush=True)


def measure_scikit_learn(problem):
    """Return the target accuracy, and the seconds of the exact solution, which are the other peers' timeout."""
    start_time = time.perf_counter()
    x = problem.x_train.compute(scheduler="threads")
    read_seconds = time.perf_counter() - start_time
    model = RidgeClassifier(problem.penalty, solver="cholesky", copy_X=False).fit(x, problem.y_train)
    timeout = time.perf_counter() - start_time
    accuracy = model.score(problem.x_test, problem.y_test)
    print_result("scikit-learn, Cholesky in memory", timeout, accuracy)
    target_accuracy = accuracy - ACCURACY_TOLERANCE

    x = problem.x_train.compute(scheduler="threads")  # The first fit centred the array in place.
    for step_count in (5, 10, 20):
        start_time = time.perf_counter()
        model = RidgeClassifier(problem.penalty, solver="lsqr", max_iter=step_count).fit(x, problem.y_train)
        accuracy = model.score(problem.x_test, problem.y_test)
        seconds = read_seconds + time.perf_counter() - start_time
        print_result(f"scikit-learn, {step_count} steps of LSQR in memory", seconds, accuracy)
        if accuracy >= target_accuracy or seconds > timeout:
            break
    return target_accuracy, timeout


def measure_dask_ml(problem, client, sgd_options, target_accuracy, timeout, max_passes):
    y_train = dask.array.from_array(problem.y_train, chunks=problem.x_train.chunks[:1])
    classes = np.union1d(problem.y_train, problem.y_test)
    model = Incremental(SGDClassifier(alpha=problem.penalty / len(y_train), n_jobs=2, random_state=0, **sgd_options))
    seconds = 0
    for pass_count in range(1, max_passes + 1):
        start_time = time.perf_counter()
        with client.as_current(), dask.config.set(scheduler=client.get):
            model.partial_fit(problem.x_train, y_train, classes=classes)
        seconds += time.perf_counter() - start_time
        accuracy = model.estimator_.score(problem.x_test, problem.y_test)
        print_result(f"dask-ml, {sgd_options['loss']}, {pass_count} passes", seconds, accuracy)
        if accuracy >= target_accuracy or seconds > timeout:
            break


def compare_solvers(options, output_directory, client):
    def run_ridge(*settings):
        settings = [*options.set, "classifier.kind=ridge", *settings]
        return hopool.run(JOB, options.source, output_directory, settings, client=client, quiet=True)

    problem = load_problem(run_ridge("classifier.passes=1"))
    target_accuracy, timeout = measure_scikit_learn(problem)
    for pass_count in range(1, options.max_passes + 1):
        metrics = run_ridge(f"classifier.passes={pass_count}", "classifier.tolerance=1e-9").metrics
        seconds = sum(metrics["seconds"].get(stage, 0) for stage in SOLVER_STAGES)
        print_result(f"hopool, {pass_count + 1} passes", seconds, metrics["accuracy"])
        if metrics["accuracy"] >= target_accuracy:
            break
    for sgd_options in SGD_OPTIONS:
        measure_dask_ml(problem, client, sgd_options, target_accuracy, timeout, options.max_passes)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="a directory that crops.py wrote")
    parser.add_argument("run_directory", nargs="?", help="keeps the signatures; by default they are temporary")
    parser.add_argument("--max-passes", type=int, default=19)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as scratch, ClusterOptions(workers=2).connect_client() as client:
        compare_solvers(options, options.run_directory or scratch, client)


if __name__ == "__main__":
    main()
