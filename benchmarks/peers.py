"""Time hopool against other libraries, on one core and in one process.

python benchmarks/peers.py VOC2007/JPEGImages [--only coding fisher ...]

Requires the `peers` dependency group, the VLFeat library, and a directory of at least 120 JPEGs of 500 x 375 pixels.
"""

__lazy_modules__ = ["spams"]

import argparse
import io
import warnings
from functools import cached_property
from itertools import islice
from pathlib import Path

import timing  # isort: skip  (It must set the BLAS environment variables first.)
import numpy as np
import spams
from PIL import Image
from scipy import sparse
from sklearn.decomposition import sparse_encode

import hopool
import other_methods
import vlfeat
from hopool.data.sources.decoding import decode_image
from hopool.encoder.encoder import Encoder
from hopool.methods.numerics.learning import run_learners
from hopool.methods.vocabularies.pca import PrincipalComponents, project_descriptors
from other_methods import RADII, STEPS, compute_cosine

ALPHA = 0.15
BATCH_SIZE = 512


def decode_grey(content):
    """Return float pixels that are not rounded to 8 bits, so that hopool and VLFeat get the same input."""
    return np.asarray(Image.open(io.BytesIO(content)).convert("F")) / np.float32(255)


def compute_sift(image):
    return hopool.dense_sift(image, STEPS, RADII).values


def compute_vlfeat_sift(image):
    return vlfeat.compute_dense_sift(image, STEPS, RADII)[0]


def compute_spams_codes(x, atoms):
    return spams.lasso(x.T, D=atoms.T, lambda1=ALPHA, pos=True, numThreads=1).T


def compute_lasso_costs(x, codes, atoms):
    codes = sparse.csr_matrix(codes, dtype=float)
    return 0.5 * ((x - codes @ atoms) ** 2).sum(axis=1) + ALPHA * np.ravel(codes.sum(axis=1))


class Inputs:
    """The timed images, and a disjoint set of training images from which samples and vocabularies are computed."""

    def __init__(self, options):
        self.scale = options.scale
        paths = sorted(options.photos.glob("*.jpg"), reverse=True)
        paths = (path for path in paths if list(Image.open(path).size) == options.image_size)
        self.timed_files = [path.read_bytes() for path in islice(paths, self.scale_count(8))]
        self.training_files = [path.read_bytes() for path in islice(paths, self.scale_count(112))]

    def scale_count(self, count):
        return max(1, round(self.scale * count))

    @cached_property
    def descriptors(self):
        return [compute_sift(decode_grey(file)) for file in self.timed_files]

    @cached_property
    def held_out_descriptors(self):
        return np.concatenate([x[::8] for x in self.descriptors])

    @cached_property
    def sample(self):
        rng = np.random.default_rng(0)
        x = np.concatenate([rng.permutation(compute_sift(decode_grey(file)))[:2000] for file in self.training_files])
        return rng.permutation(x[x.any(axis=1)])[: self.scale_count(400) * BATCH_SIZE]

    @cached_property
    def atoms(self):
        return hopool.learn_dictionary(self.sample, self.scale_count(800), ALPHA)

    def apply_pca(self, length):
        """Return the sample and each timed image's descriptors, projected to `length` values."""
        pca = run_learners([PrincipalComponents(length, False)], self.sample, 0)
        return project_descriptors(self.sample, pca), [project_descriptors(x, pca) for x in self.descriptors]


def compare_sift(inputs):
    images = list(map(decode_grey, inputs.timed_files))
    median = np.median([(compute_sift(image) * compute_vlfeat_sift(image)).sum(axis=1) for image in images])
    peers = {"VLFeat": compute_vlfeat_sift}
    timing.compare_per_item("Dense SIFT", images, compute_sift, peers, f"median cosine {median:.5f}")


def compare_sparse_coding(inputs):
    atoms = inputs.atoms

    def compute_codes(x):
        return hopool.sparse_code(x, atoms, ALPHA)

    def compute_cost_differences(spams_dtype):
        """Return hopool's cost minus that of SPAMS, for each descriptor."""
        differences = [
            compute_lasso_costs(x, compute_codes(x), atoms)
            - compute_lasso_costs(x, compute_spams_codes(x.astype(spams_dtype), atoms.astype(spams_dtype)), atoms)
            for x in inputs.descriptors
        ]
        return np.concatenate(differences)

    # SPAMS is timed in float32, where it is faster but occasionally stops before the minimum.
    agreement = f"every cost within {np.abs(compute_cost_differences(np.float64)).max():.0e}"
    peers = {"SPAMS": lambda x: compute_spams_codes(x, atoms)}
    timing.compare_per_item("Sparse coding", inputs.descriptors, compute_codes, peers, agreement)
    differences = compute_cost_differences(np.float32)
    timing.footnotes.append(
        "Costs are compared with SPAMS in float64. In float32, the cost of SPAMS is higher by over 1e-5 "
        f"on {(differences < -1e-5).sum()} of {len(differences):,} descriptors, "
        f"and that of hopool on {(differences > 1e-5).sum()}"
    )
    subset = inputs.descriptors[0][::40]
    seconds = min(
        timing.time_call(sparse_encode, subset, atoms, algorithm=algorithm, alpha=ALPHA, positive=True)[0]
        for algorithm in ("lasso_lars", "lasso_cd")
    )
    timing.footnotes.append(
        f"scikit-learn's faster coder: {1e6 * seconds / len(subset):,.0f} us per descriptor, on {len(subset)} of them"
    )


def compare_dictionary_learning(inputs):
    atom_count = inputs.scale_count(800)
    held_out = inputs.held_out_descriptors

    def learn_with_hopool(x):
        return hopool.learn_dictionary(x, atom_count, ALPHA)

    def learn_with_spams(x):
        schedule = {"iter": inputs.scale_count(400), "batchsize": BATCH_SIZE}
        return spams.trainDL(x.T, K=atom_count, lambda1=ALPHA, posAlpha=True, numThreads=1, verbose=False, **schedule).T

    def format_cost(atoms):
        return f"{compute_lasso_costs(held_out, hopool.sparse_code(held_out, atoms, ALPHA), atoms).mean():.5f}"

    peers = {"SPAMS": learn_with_spams}
    timing.compare_fits("Dictionary learning", inputs.sample, learn_with_hopool, peers, "held-out cost", format_cost)


def compare_pipelines(inputs):
    job = hopool.load_job(
        {
            "preset": "dense",
            "image.max_side": 500,
            "grid": {"steps": STEPS, "radii": RADII},
            "descriptor": {"root": False, "floor": 0, "coordinates": 0},
            "vocabulary.size": len(inputs.atoms),
            "coder.alpha": ALPHA,
            "fusion.residual": 0,
            "pooling.operator": "average",
            "adapt.companions": False,
        }
    )
    encoder = Encoder(job, {"main.main.words": inputs.atoms})
    upper_triangle = np.triu_indices(len(inputs.atoms))

    def encode_with_hopool(content):
        return encoder(decode_image(content, job.image, False))

    def encode_with_peers(content):
        codes = compute_spams_codes(compute_vlfeat_sift(decode_grey(content)), inputs.atoms)
        codes = sparse.diags(1 / np.maximum(sparse.linalg.norm(codes, axis=1), 1e-12)) @ codes
        return (codes.T @ codes).toarray()[upper_triangle]

    min_cosine = min(compute_cosine(encode_with_hopool(file), encode_with_peers(file)) for file in inputs.timed_files)
    timing.compare_per_item(
        "JPEG bytes to second-order signature",
        inputs.timed_files,
        encode_with_hopool,
        {"VLFeat + SPAMS + SciPy": encode_with_peers},
        f"min cosine {min_cosine:.5f}",
    )


def main(arguments=None):
    measurements = {
        "sift": compare_sift,
        "coding": compare_sparse_coding,
        "dictionary": compare_dictionary_learning,
        "pipeline": compare_pipelines,
        **other_methods.MEASUREMENTS,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--only", nargs="+", choices=measurements, default=list(measurements))
    parser.add_argument("--image-size", type=int, nargs=2, default=[500, 375], help="other images are skipped")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the numbers of images, samples and words")
    options = parser.parse_args(arguments)
    inputs = Inputs(options)
    with warnings.catch_warnings(action="ignore"), timing.print_comparison_table():
        for name in options.only:
            measurements[name](inputs)


if __name__ == "__main__":
    main()
