"""Train on more rows than a Gram matrix allows, by streaming the store through the workers a few times.

Exact cross-validation on a sample of rows chooses the penalty and the late weights. The sum of squared errors grows
with the number of rows while the prior on the weights is fixed, so the same penalty serves all rows.

Scores change scale with the number of rows, so the sample's model cannot calibrate them. Instead, the same passes fit a
second set of columns in which some rows are unknown, and those rows' scores calibrate the first set.
"""

from dataclasses import replace
from functools import partial

import numpy as np
from scipy import sparse

from hopool.data.splits import compute_strata
from hopool.execution.context import ExecutionContext
from hopool.files import Location
from hopool.job.fingerprints import combine_hashes
from hopool.job.settings import Job
from hopool.methods.classifiers.calibration import calibrate_head
from hopool.methods.classifiers.head import Head, compute_fused_kernel
from hopool.methods.classifiers.solvers import compute_nearest_mean_mapping
from hopool.methods.classifiers.targets import UNKNOWN, Targets
from hopool.methods.numerics.arrays import Array, State, rank_within_strata, split_evenly
from hopool.models.predictor import locate_basis, sum_by_part
from hopool.stages.blocks import TILE_ROWS, copy_rows, write_row_combinations
from hopool.stages.streaming_ridge import FeatureFile, Partition, StreamingRidge, load_shared_arrays
from hopool.stages.train import Examples, Training, describe_selection, fit_dual_head, load_kernel_sums
from hopool.store.matrix import RowSelection, StoredMatrix

SAMPLE_ROWS = 2048
MAX_TASK_BYTES = 512 * 2**20
MIN_PARTITIONS = 8
CALIBRATION_FRACTION, MAX_CALIBRATION_ROWS = 0.1, 8192
MIN_ROWS_PER_CLASS = 10  # in either sample, if the class is large enough


def sample_examples(examples: Examples, count: int, seed: int) -> Array:
    """Return complete shards, which are cheap to read and were filled in shuffled order, and some of every class."""
    sort_keys = combine_hashes((examples.rows.indices // examples.rows.matrix.block_rows).astype(np.uint64), seed)
    min_per_class = max(2, min(MIN_ROWS_PER_CLASS, count // examples.targets.n_classes))
    is_required = rank_within_strata(compute_strata(examples.targets.values), sort_keys) < min_per_class
    return np.sort(np.lexsort((sort_keys, ~is_required))[: max(count, is_required.sum())])


def choose_calibration_rows(targets: Targets, seed: int) -> tuple[Array, Array, Array]:
    """Return the calibration rows, their weights, and a mask of all rows that are held out.

    Groups are sampled by stratum, at a higher rate from rare strata, and the weights undo that rate. A stratum's only
    group is not held out, as nothing would be left to train on.
    """
    groups, first_rows, group_indices = np.unique(targets.groups, return_index=True, return_inverse=True)
    strata = compute_strata(targets.values)[first_rows]
    stratum_sizes = np.bincount(strata)[strata]
    fraction = min(CALIBRATION_FRACTION, MAX_CALIBRATION_ROWS / len(targets))
    counts = np.ceil(np.maximum(fraction * stratum_sizes, np.minimum(MIN_ROWS_PER_CLASS, stratum_sizes / 3)))
    is_sampled = rank_within_strata(strata, combine_hashes(groups.astype(np.uint64), seed)) < counts
    rows = np.flatnonzero(is_sampled[group_indices])
    weights = (stratum_sizes / counts)[group_indices[rows]]
    return rows, weights / weights.mean(), (is_sampled & (stratum_sizes > 1))[group_indices]


def train_by_streaming(
    job: Job, examples: Examples, context: ExecutionContext, cache: Location, model_directory: Location
) -> Training:
    """Train on labelled rows, and write the basis into `model_directory`."""
    is_linear, scratch = job.classifier.kernel == "linear", cache / model_directory.name
    sample = examples.take_rows(
        sample_examples(examples, SAMPLE_ROWS if is_linear else job.classifier.landmarks, job.seed)
    )
    sums = load_kernel_sums(job, sample, context, cache)
    head, selection = fit_dual_head(job, sample, sums, context)
    n_classes = examples.targets.n_classes
    basis = locate_basis(model_directory, n_classes if is_linear else len(sample), job.n_features)
    if is_linear:
        max_rows = MAX_TASK_BYTES // (4 * job.n_features) + 1
        partitions = [Partition(examples.rows[span], span) for span in _split_rows(examples, max_rows)]
        # Weighting a part's kernel is equivalent to penalizing its features less.
        part_penalties = selection.penalty / np.maximum(head.scales * head.weights, 1e-12)
        penalties, weights = np.repeat(part_penalties, np.diff(job.part_edges)), basis
        head = replace(head, scales=np.ones_like(head.scales), weights=np.ones_like(head.scales), dual=np.zeros((0, 0)))
    else:
        whitening = _compute_whitening(compute_fused_kernel(job.classifier.kernel, sums, head.scales, head.weights))
        copy_rows(context, sample.rows, basis)
        partitions = _write_nystrom_features(job, examples, head, whitening, basis, context, scratch)
        penalties = np.full(whitening.shape[1], selection.penalty)
        weights = locate_basis(scratch, n_classes, whitening.shape[1])
    ridge = StreamingRidge(job.classifier, context, scratch, partitions, penalties)
    head = _solve_and_calibrate(job, ridge, head, examples.targets, weights)
    if not is_linear:
        head = replace(head, dual=whitening @ weights.read_rows(np.arange(n_classes)).T)
    basis.write_metadata()
    solver = {"solver": "iterative" if is_linear else "landmarks", "passes": ridge.n_passes}
    return Training(head, solver | describe_selection(job, selection, sample), None)


def _solve_and_calibrate(job: Job, ridge: StreamingRidge, head: Head, targets: Targets, weights: StoredMatrix) -> Head:
    """Write `weights` (n_classes, n_features), and return `head` with their bias and calibration."""
    rows, row_weights, is_held_out = choose_calibration_rows(targets, job.seed)
    if targets.is_regression:
        return _solve_regression(ridge, head, targets, weights, rows, is_held_out)
    unknown = sparse.csr_matrix(UNKNOWN * is_held_out[:, None].astype(np.int8))[:, np.zeros(targets.n_classes, int)]
    label_matrix = sparse.hstack([targets.values, targets.values.maximum(unknown)], format="csr")
    solution = ridge.solve_columns(label_matrix)
    full, partial_fit = slice(targets.n_classes), slice(targets.n_classes, None)
    mixing, bias = np.eye(targets.n_classes), solution.bias[full]
    scores = ridge.score_rows(solution, partial_fit, rows)
    if job.classifier.kind == "kda" and not targets.is_multi_label:
        class_sizes = targets.values.getnnz(axis=0)
        fitted_sums = ridge.sum_outputs_by_class(solution, label_matrix, class_sizes)
        mixing, offsets = compute_nearest_mean_mapping(fitted_sums, class_sizes, bias)
        scores, bias = (scores - bias) @ mixing + offsets, offsets
    write_row_combinations(ridge.context, solution.weights[full], mixing, weights)
    return calibrate_head(replace(head, bias=bias), scores, replace(targets.take_rows(rows), weights=row_weights))


def _solve_regression(
    ridge: StreamingRidge, head: Head, targets: Targets, weights: StoredMatrix, rows: Array, is_held_out: Array
) -> Head:
    """The solver works in float32 on values near 1, and takes 0 for unknown, so the targets are standardized."""
    mean, scale = targets.dense.mean(), targets.dense.std()
    values = (targets.dense - mean) / scale
    values[np.abs(values) < 1e-20] = 1e-20
    solution = ridge.solve_columns(sparse.csr_matrix(np.hstack([values, values * ~is_held_out[:, None]])))
    scores = mean + scale * ridge.score_rows(solution, slice(1, 2), rows)
    write_row_combinations(ridge.context, solution.weights[:1], np.array([[scale]]), weights)
    head = calibrate_head(head, scores, targets.take_rows(rows))
    return replace(head, bias=mean + scale * solution.bias[:1], intercepts=np.array([mean]))


def _split_rows(examples: Examples, max_rows: int) -> list[slice]:
    return split_evenly(len(examples), min(max_rows, -(-len(examples) // MIN_PARTITIONS)))


def _compute_whitening(gram: Array) -> Array:
    """Return the matrix that maps kernel values with the landmarks to Nystrom features."""
    values, vectors = np.linalg.eigh(gram)
    is_significant = values > 1e-7 * values[-1]
    return vectors[:, is_significant] / np.sqrt(values[is_significant])


def _write_nystrom_features(
    job: Job,
    examples: Examples,
    head: Head,
    whitening: Array,
    landmarks: StoredMatrix,
    context: ExecutionContext,
    scratch: Location,
) -> list[Partition]:
    (scratch / "landmarks.npz").write_arrays({"scales": head.scales, "weights": head.weights, "whitening": whitening})
    spans = _split_rows(examples, TILE_ROWS)
    files = [scratch / f"features-{span.start}.npz" for span in spans]
    task = partial(_write_feature_file, job, RowSelection(landmarks, np.arange(landmarks.n_rows)))
    tasks = (partial(task, examples.rows[span], file) for span, file in zip(spans, files, strict=True))
    context.complete_stage("compare with landmarks", tasks, [span.stop - span.start for span in spans], "rows")
    return [Partition(FeatureFile(file), span) for span, file in zip(spans, files, strict=True)]


def _write_feature_file(job: Job, landmarks: RowSelection, rows: RowSelection, file: Location) -> None:
    def compute_features() -> State:
        shared = load_shared_arrays(file.parent / "landmarks.npz")
        sums = sum_by_part(job, rows.matrix, rows.read_columns, landmarks.read_columns)
        values = compute_fused_kernel(job.classifier.kernel, sums, shared["scales"], shared["weights"])
        return {"features": (values @ shared["whitening"]).astype(np.float32)}

    file.load_or_compute_arrays(compute_features)
