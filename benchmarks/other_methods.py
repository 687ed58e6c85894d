"""The measurements of `peers.py` beyond sparse coding. Steps without a peer report their memory throughput."""

__lazy_modules__ = ["faiss", "tensorly", "tensorly.tenalg"]

from functools import partial
from math import factorial

import faiss
import numpy as np
import tensorly
from scipy.special import logsumexp
from skimage.feature import fisher_vector
from sklearn.mixture import GaussianMixture
from tensorly.tenalg import multi_mode_dot

import hopool
import timing
import vlfeat
from hopool.data.sources.decoding import decode_image
from hopool.encoder.pooling import pool_codes
from hopool.methods.classifiers.kernels import compute_feature_sums
from hopool.methods.coding.aggregators import Vlad
from hopool.methods.coding.coders import HardCoder, SoftCoder
from hopool.methods.descriptors.grid import Grid
from hopool.methods.descriptors.registry import DESCRIPTORS, GriddedImage, compute_descriptors
from hopool.methods.numerics.learning import run_learners
from hopool.methods.numerics.normalise import apply_signed_power, normalise_rows, normalise_vector
from hopool.methods.pooling.occurrences import pool_product
from hopool.methods.pooling.tensors import pack_symmetric_tensor
from hopool.methods.vocabularies import kmeans, mixture

STEPS = (4, 6, 8, 10, 12, 14, 16)
RADII = (12, 16, 24, 32, 40, 48, 56)
WORD_COUNT = 256
PEER_EM_STEPS = 30


def compute_cosine(a, b):
    return float(np.vdot(a, b) / np.linalg.norm(a) / np.linalg.norm(b))


def fit_mixture(x, size):
    state = run_learners([kmeans.KMeans(size, mixture.KMEANS_STEPS, 0), mixture.Mixture(size, mixture.STEPS)], x, 0)
    return state["weights"], state["words"], state["variances"]


def fit_kmeans(x, size):
    return run_learners([kmeans.KMeans(size, kmeans.STEPS, 0)], x, 0)["words"]


def compare_fisher_vectors(inputs):
    sample, descriptors = inputs.apply_pca(80)
    size = inputs.scale_count(WORD_COUNT)
    parameters = fit_mixture(sample, size)
    model = GaussianMixture(size, covariance_type="diag")
    model.weights_, model.means_, model.covariances_ = parameters
    model.precisions_cholesky_ = 1 / np.sqrt(model.covariances_)

    def encode_with_hopool(x):
        return hopool.fisher_vector(x, *parameters)

    peers = {
        "VLFeat": lambda x: vlfeat.encode_fisher_vector(x, *parameters),
        "scikit-image": lambda x: fisher_vector(x, model, improved=True),
    }
    agreement = f"cosine with VLFeat {encode_with_hopool(descriptors[0]) @ peers['VLFeat'](descriptors[0]):.5f}"
    timing.compare_per_item(f"Fisher vector, {size} x 80", descriptors, encode_with_hopool, peers, agreement)


def compare_vlad(inputs):
    sample, descriptors = inputs.apply_pca(80)
    words = fit_kmeans(sample, inputs.scale_count(WORD_COUNT))

    def encode_with_hopool(x):
        return normalise_vector(apply_signed_power(Vlad({"words": words})(x), 0.5))

    peers = {"VLFeat": lambda x: vlfeat.encode_vlad(x, words)}
    agreement = f"cosine {encode_with_hopool(descriptors[0]) @ peers['VLFeat'](descriptors[0]):.5f}"
    timing.compare_per_item(f"VLAD, {len(words)} x 80", descriptors, encode_with_hopool, peers, agreement)


def compare_mixtures(inputs):
    """scikit-learn and VLFeat stop at their default convergence criteria, or after `PEER_EM_STEPS` steps."""
    sample, descriptors = inputs.apply_pca(80)
    sample = sample[:100_000]
    held_out = np.concatenate([x[::8] for x in descriptors]).astype(float)
    size = inputs.scale_count(WORD_COUNT)

    def fit_with_scikit_learn(x):
        model = GaussianMixture(size, covariance_type="diag", max_iter=PEER_EM_STEPS, random_state=0).fit(x)
        return model.weights_, model.means_, model.covariances_

    def format_log_likelihood(parameters):
        weights, means, variances = (array.astype(float) for array in parameters)
        constant = np.log(weights) - 0.5 * (np.log(2 * np.pi * variances) + means**2 / variances).sum(axis=1)
        logits = constant + held_out @ (means / variances).T - held_out**2 @ (0.5 / variances).T
        return f"{logsumexp(logits, axis=1).mean():.2f}"

    name = f"Mixture, {len(sample):,} x 80 to {size}"
    peers = {"scikit-learn": fit_with_scikit_learn, "VLFeat": lambda x: vlfeat.fit_mixture(x, size, PEER_EM_STEPS)}
    fit = partial(fit_mixture, size=size)
    timing.compare_fits(name, sample, fit, peers, "held-out log likelihood", format_log_likelihood)


def compare_kmeans(inputs):
    held_out = inputs.held_out_descriptors
    size = inputs.scale_count(1024)

    def fit_with_faiss(x):
        model = faiss.Kmeans(128, size)
        model.train(x)
        return model.centroids

    def format_error(words):
        return f"{((held_out - HardCoder(words)(held_out) @ words) ** 2).sum(axis=1).mean():.4f}"

    name = f"k-means, {len(inputs.sample):,} x 128 to {size:,}"
    fit = partial(fit_kmeans, size=size)
    timing.compare_fits(name, inputs.sample, fit, {"FAISS": fit_with_faiss}, "held-out error", format_error)


def compare_third_order(inputs):
    job = hopool.load_job({"coder.kind": "none", "pooling": {"order": 3, "spectral": "power", "operator": "average"}})
    length = inputs.scale_count(120)
    descriptors = inputs.apply_pca(length)[1][:3]

    def pool_with_hopool(x):
        return pool_codes(job, {"main": x})

    def pool_with_tensorly(x):
        tensor = np.stack([(x * column[:, None]).T @ x for column in x.T]) / len(x)
        unfolded = tensorly.unfold(tensor, 0).astype(float)
        # One eigendecomposition is much faster than TensorLy's `tucker`.
        factors = [np.linalg.eigh(unfolded @ unfolded.T)[1].astype(np.float32)] * 3
        core = apply_signed_power(multi_mode_dot(tensor, factors, transpose=True), 0.5)
        return pack_symmetric_tensor(multi_mode_dot(core, factors))

    agreement = f"cosine {compute_cosine(pool_with_hopool(descriptors[0]), pool_with_tensorly(descriptors[0])):.5f}"
    peers = {"BLAS + TensorLy": pool_with_tensorly}
    timing.compare_per_item(f"Coder-free third order, {length}", descriptors, pool_with_hopool, peers, agreement)


def record_throughput(name, function, items, byte_count):
    """Add a footnote with the time per item, and the throughput given that one call accesses `byte_count` bytes."""
    function(items[0])  # Exclude compilation.
    seconds = timing.time_per_item(function, items)
    cells = (
        name,
        timing.format_duration(seconds),
        f"{byte_count / 1e6:,.0f} MB",
        f"{byte_count / seconds / 1e9:.1f} GB/s",
    )
    timing.footnotes.append(f"| {' | '.join(cells)} |")


def measure_throughput(inputs):
    image_settings = hopool.load_job({"image.max_side": 500}).image
    images = [decode_image(file, image_settings, True) for file in inputs.timed_files[:2]]
    grid = Grid.from_shape(images[0].shape[:2], STEPS, RADII)

    def describe_image(kind_name, pixels):
        return compute_descriptors(GriddedImage(pixels, grid), kind_name, 0, True, 0.25)

    for name, kind in DESCRIPTORS.items():
        byte_count = 4 * len(grid) * kind.length + images[0].nbytes
        record_throughput(f"Descriptor `{name}`", partial(describe_image, name), images, byte_count)

    for order, atoms in ((1, inputs.atoms), (2, inputs.atoms), (3, inputs.atoms[:200])):
        codes = [normalise_rows(hopool.sparse_code(x, atoms)) for x in inputs.descriptors[:3]]
        # A code with k non-zero values updates "k multichoose order" entries of the symmetric tensor.
        product_counts = [np.prod([code.getnnz(axis=1) + i for i in range(order)], axis=0).sum() for code in codes]
        update_count = np.mean(product_counts) / factorial(order)
        factors = [[code] * order for code in codes]
        for name, top, bytes_per_update in (("average", None, 8), ("@n", 15, 128)):
            name = f"Order {order}, {len(atoms)} atoms, {name}"
            record_throughput(name, partial(pool_product, top=top), factors, update_count * bytes_per_update)

    word_count = inputs.scale_count(800)
    coder = SoftCoder(fit_kmeans(inputs.sample[:50_000], word_count), 0.15)
    byte_count = 8 * coder(inputs.descriptors[0]).nnz
    record_throughput(f"Soft assignment, {word_count} words", coder, inputs.descriptors[:1], byte_count)

    row_count = inputs.scale_count(512)
    rows = np.abs(np.random.default_rng(0).standard_normal((row_count, 8192), np.float32))
    for kernel in ("chi2", "intersection"):
        name = f"Kernel `{kernel}`, {row_count} x {row_count} x 8,192"
        record_throughput(name, partial(compute_feature_sums, kernel, rows), [rows.copy()], row_count * rows.nbytes)


MEASUREMENTS = {
    "fisher": compare_fisher_vectors,
    "vlad": compare_vlad,
    "mixtures": compare_mixtures,
    "k_means": compare_kmeans,
    "third_order": compare_third_order,
    "throughput": measure_throughput,
}
