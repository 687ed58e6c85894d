"""Compare whole presets with VLFeat's Fisher vector pipeline and a logistic probe, in accuracy and CPU time.

python benchmarks/presets.py DATA/{flowers,aerial}

Each accuracy cell is the mean class accuracy on test images with all labels of the training sample, and with five per
class. Times run from a file to its features, on one core and the first set's images.

VLFeat has 256 Gaussians on 80 principal components and two coordinates, with hopool's RootSIFT, contrast floor and
classifier. It runs on the grids of the `dense` and `default` presets. The probe is a
cross-validated logistic regression on the class token and mean token of the `pretrained` preset's network.
"""

import argparse
from collections.abc import Callable
from functools import cached_property, partial
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import timing  # isort: skip  (It must set the BLAS environment variables first.)
import numpy as np
from sklearn.decomposition import PCA

import hopool
import linear_probe
import real_sets
import vlfeat
from hopool.encoder.features import build_grid, extract_features
from hopool.job.settings import format_size
from hopool.models.inputs import load_pixels

METHODS = ("VLFeat-dense", "VLFeat", "fast", "default", "best", "probe", "pretrained")
SAMPLED_DESCRIPTORS = 100_000
EM_STEPS = 30
TIMED_BATCH_COUNT, TIMED_BATCH_SIZE = 3, 8


class FittedMethod(NamedTuple):
    encode_files: Callable
    compute_scores: Callable  # maps (training rows, test rows) to the test rows' scores
    feature_count: int


class VLFeatEncoder:
    def __init__(self, job, files, gaussian_count):
        self.job, rng = job, np.random.default_rng(0)
        rows_per_file = -(-SAMPLED_DESCRIPTORS // len(files))
        rows = [rng.permutation(np.hstack(self.extract_descriptors(file)))[:rows_per_file] for file in files]
        values, positions = np.split(np.concatenate(rows), [128], axis=1)
        self.pca = PCA(80).fit(values)
        self.mixture = vlfeat.fit_mixture(self.project_descriptors(values, positions), gaussian_count, EM_STEPS)

    def extract_descriptors(self, file):
        grey = load_pixels(file, self.job, colour=False)
        scales = [(scale.tops.step, scale.radius) for scale in build_grid(grey.shape, self.job.grid).scales]
        values, xy, contrast = vlfeat.compute_dense_sift(grey, *zip(*scales, strict=True))
        attenuation = np.minimum(contrast / max(self.job.descriptor.floor * contrast.mean(), 1e-30), 1)
        values = np.sqrt(np.maximum(values, 0) / np.maximum(values.sum(axis=1, keepdims=True), 1e-12))
        return values * attenuation[:, None].astype(np.float32), (xy / grey.shape[::-1]).astype(np.float32)

    def project_descriptors(self, values, positions):
        reduced = values @ self.pca.components_.T - self.pca.mean_ @ self.pca.components_.T
        weight = self.job.descriptor.coordinates
        return np.hstack([(1 - weight) ** 0.5 * reduced, weight**0.5 * positions])

    def transform(self, files):
        descriptors = (self.project_descriptors(*self.extract_descriptors(file)) for file in files)
        return np.stack([vlfeat.encode_fisher_vector(x, *self.mixture) for x in descriptors])


class Comparison:
    """Fits each method to one set. The rows are the training sample followed by the test sample."""

    def __init__(self, directory, options):
        self.options = options
        self.training, test = real_sets.draw_samples(directory)
        self.files = self.training.files + test.files
        self.targets = real_sets.Sample(self.files, np.concatenate([self.training.labels, test.labels])).get_targets()
        self.test_rows = np.arange(len(self.training.files), len(self.files))

    def fit_method(self, name):
        if name.startswith("VLFeat"):
            job = hopool.load_job("default" if name == "VLFeat" else "dense", self.options.set)
            encoder = VLFeatEncoder(job, self.training.files, self.options.gaussians)
            return self.wrap_signatures(job, encoder.transform, encoder.transform(self.files), [])
        if name in ("probe", "pretrained"):
            estimator, (signatures, *tokens) = self.network_features
            job = estimator.encoder_.job
            if name == "pretrained":
                return self.wrap_signatures(job, estimator.transform, signatures, job.part_edges[1:-1])
            x = np.hstack(tokens) * np.float32(0.5**0.5)
            fit_probe = partial(linear_probe.fit_logistic_regression, x, self.targets)
            return FittedMethod(partial(run_network, job), lambda *rows: fit_probe(*rows).test_scores, x.shape[1])
        estimator = self.fit_estimator(name)
        job = estimator.encoder_.job
        return self.wrap_signatures(job, estimator.transform, estimator.transform(self.files), job.part_edges[1:-1])

    def fit_estimator(self, preset):
        return hopool.SignatureEncoder(preset, self.options.set).fit(self.training.files, self.training.labels)

    @cached_property
    def network_features(self):
        """The probe and `pretrained` share one forward pass for their accuracies, and are timed separately."""
        estimator = self.fit_estimator("pretrained")
        return estimator, linear_probe.compute_features(estimator.encoder_.job, self.files)[0]

    def wrap_signatures(self, job, encode_files, signatures, part_edges):
        sums = np.stack([part @ part.T for part in np.split(signatures, part_edges, axis=1)]).astype(float)
        return FittedMethod(encode_files, partial(real_sets.score_kernel, job, sums, self.targets), signatures.shape[1])

    def measure_accuracies(self, method):
        """Return the accuracy with all labels, and the mean over draws of five per class."""
        labels, test_targets = self.training.labels, self.targets.take_rows(self.test_rows)
        masks = [real_sets.draw_rows(labels, real_sets.FEW_SHOT_IMAGES, seed) for seed in range(self.options.draws)]
        full_accuracy, *few_shot_accuracies = (
            real_sets.compute_accuracy(method.compute_scores(rows, self.test_rows), test_targets)
            for rows in (np.arange(len(labels)), *map(np.flatnonzero, masks))
        )
        return full_accuracy, np.mean(few_shot_accuracies)


def run_network(job, files):
    return extract_features(job, [load_pixels(file, job) for file in files])


def measure_costs(methods, files):
    """Return each method's cells for the CPU time and the size of one image's features."""
    batches = list(batched(files[:: -(-len(files) // (TIMED_BATCH_COUNT * TIMED_BATCH_SIZE))], TIMED_BATCH_SIZE))
    seconds = timing.measure_cpu_seconds({name: method.encode_files for name, method in methods.items()}, batches)
    batch_size = np.mean(list(map(len, batches)))
    return {
        name: [timing.format_duration(seconds[name] / batch_size), format_size(4 * method.feature_count)]
        for name, method in methods.items()
    }


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directories", type=Path, nargs="+", help=f"named {', '.join(real_sets.SETS)}")
    parser.add_argument("--methods", nargs="+", default=METHODS, choices=[*METHODS, "dense"])
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--gaussians", type=int, default=256, help="the size of VLFeat's mixture")
    parser.add_argument("--draws", type=int, default=10, help="draws of five labels per class")
    options = parser.parse_args(arguments)
    rows = {}
    for directory in options.directories:
        comparison = Comparison(directory, options)
        methods = {name: comparison.fit_method(name) for name in options.methods}
        rows = rows or measure_costs(methods, comparison.files)
        for name, method in methods.items():
            rows[name].append("{:.1f}, {:.1f}".format(*comparison.measure_accuracies(method)))
    timing.print_table(["Time", "Size", *(directory.name for directory in options.directories)], rows.items())


if __name__ == "__main__":
    main()
