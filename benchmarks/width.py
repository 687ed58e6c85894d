"""Time every method against its lower bound on one core, varying the image size, vocabulary size or class count.

python benchmarks/width.py PHOTOS [--only images atoms classes]

PHOTOS is a directory of at least 60 colour JPEGs. Each cell is a time and, in brackets, its ratio to the bound.
"""

import argparse
import io
from functools import partial
from pathlib import Path

import timing  # isort: skip  (It must set the BLAS environment variables first.)
import numpy as np
from PIL import Image
from scipy import linalg

import hopool
from hopool.encoder.channel import learn_channel, make_coder, make_vocabulary_learners
from hopool.encoder.features import build_grid
from hopool.methods.classifiers.selection import PENALTIES
from hopool.methods.numerics.learning import make_local_mapper
from hopool.models.inputs import load_pixels

NO_CODER = {"coder.kind": "none", "descriptor.pca": 80}
METHODS = {
    "Second order with residual": {},
    "The same, smoothed": {"descriptor.smoothing": 0.1},
    "The same, `opponent`": {"descriptor.kind": "opponent"},
    "The same, `colour`": {"descriptor.kind": "colour"},
    "The same, `tone`": {"descriptor.kind": "tone"},
    "The same, `daisy`": {"descriptor.kind": "daisy"},
    "Bi-modal": {"modalities.colour.descriptor.kind": "opponent"},
    "First order": {"pooling.order": 1},
    "First order in a pyramid": {"pooling.order": 1, "layout.spatial": "1x1,2x2,4x4"},
    "Third order, 200 atoms": {"pooling.order": 3, "vocabulary.size": 200},
    **{f"Second order, `{name}`": {"pooling.operator": name} for name in ("average", "max", "gamma", "maxexp")},
    "Second order, eigenvalue power, 200 atoms": {"pooling.spectral": "power", "vocabulary.size": 200},
    **{f"Second order, `{name}`": {"coder.kind": name} for name in ("hard", "lcsa", "llc")},
    "First order, `soft`": {"coder.kind": "soft", "pooling.order": 1},
    "Coder-free logarithm, 80": NO_CODER | {"pooling.spectral": "log"},
    "Coder-free third order, 80": NO_CODER | {"pooling.order": 3, "pooling.spectral": "power"},
    **{f"`{name}`": {"coder.kind": name} for name in ("fisher", "vlad", "vlat", "vlag")},
}
CLASSIFIERS = {
    "`kda`": {},
    "`kda`, multi-label": {"multi_label": True},
    "`kda`, `chi2`": {"kernel": "chi2"},
    "`ridge`": {"kind": "ridge"},
    "`svm`": {"kind": "svm"},
}
# Without adaptation, a signature has one part: the method that is measured.
NO_ADAPTATION = {f"adapt.{name}": False for name in ("colour", "scales", "layout", "companions", "intensity", "tiles")}
CLASSIFIER_SIGNATURE = {"vocabulary.size": 128, "fusion.residual": 0}  # 8,256 values
MAX_MIXTURE_SIZE = 4000
CODED_DESCRIPTORS = 2000


def list_method_settings(settings, overrides):
    """Return KEY=VALUE strings for a method with few learning steps, which do not affect the encoding time."""
    if settings.get("coder.kind") != "none":
        settings = settings | {"vocabulary.sample": 30_000, "vocabulary.steps": 8}
    return [f"{key}={value}" for key, value in (NO_ADAPTATION | settings).items()] + overrides


def serialize_image(image, image_format="JPEG"):
    buffer = io.BytesIO()
    image.save(buffer, image_format, **({"quality": 90} if image_format == "JPEG" else {}))
    return buffer.getvalue()


def resize_image(content, width):
    image = Image.open(io.BytesIO(content)).convert("RGB")
    return image.resize((width, width * 3 // 4), Image.Resampling.BICUBIC)


def decode_with_pillow(content):
    image = Image.open(io.BytesIO(content))
    image.draft(None, (400, 300))
    image.load()


def time_matrix_product(row_count, inner_length, column_count):
    """Return the seconds of a float32 product of this shape, extrapolated from a block that fits in cache."""
    left = np.ones((min(row_count, 256), inner_length), np.float32)
    right = np.ones((inner_length, column_count), np.float32)
    product = np.empty((len(left), column_count), np.float32)
    return timing.time_per_item(lambda _: np.matmul(left, right, out=product), range(2)) * row_count / len(left)


def time_encoding_bound(job, content):
    """Sum the decoding, the matrix products, any eigendecomposition, and one copy of descriptors and signature."""
    patch_count = len(build_grid(load_pixels(content, job).shape, job.grid))
    seconds = timing.time_per_item(decode_with_pillow, [content])
    value_count = job.n_features
    for channel in job.all_channels.values():
        descriptor = channel.descriptor
        coder_kind = channel.coder.kind
        word_count = channel.vocabulary.size
        value_count += patch_count * descriptor.raw_length
        if descriptor.pca:
            seconds += time_matrix_product(patch_count, descriptor.raw_length, descriptor.pca)
        if coder_kind != "none":
            inner_length = 2 * descriptor.length if coder_kind == "fisher" else descriptor.length
            seconds += time_matrix_product(patch_count, inner_length, word_count)
        if coder_kind in ("none", "vlat", "vlag"):
            column_count = job.n_features // descriptor.length // (1 if coder_kind == "none" else word_count)
            seconds += time_matrix_product(patch_count, descriptor.length, column_count)
        if coder_kind == "vlag":
            value_count += job.n_features**2 // word_count // 2  # Its metrics are read but not written.
    if job.pooling.spectral != "none":
        size = sum(job.sizes.values())
        seconds += timing.time_per_item(np.linalg.eigh, [np.cov(np.random.default_rng(0).random((size, 2 * size)))])
        product_count = 7 if job.pooling.order == 3 else 1
        seconds += product_count * time_matrix_product(size ** (job.pooling.order - 1), size, size)
    copy_values = partial(np.copyto, np.ones(value_count, np.float32))
    return seconds + timing.time_per_item(copy_values, [np.ones(value_count, np.float32)])


def format_cell(seconds, bound_seconds):
    return f"{timing.format_duration(seconds)} ({seconds / bound_seconds:.1f}x)"


def measure_image_sizes(files, options):
    columns = [[serialize_image(resize_image(file, width)) for file in files[:3]] for width in options.widths]

    def measure_method(name):
        estimator = hopool.SignatureEncoder("dense", list_method_settings(METHODS[name], options.set)).fit(files[3:9])
        job = estimator.encoder_.job
        return [
            format_cell(timing.time_per_item(estimator.transform, column), time_encoding_bound(job, column[0]))
            for column in columns
        ]

    headers = [f"{width:,} x {width * 3 // 4:,} pixels" for width in options.widths]
    timing.print_table(headers, ((name, measure_method(name)) for name in options.methods))

    image = resize_image(files[0], options.widths[-1])
    contents = {image_format: serialize_image(image, image_format) for image_format in ("JPEG", "PNG", "TIFF")}
    grey_16_bit = Image.fromarray(np.asarray(image.convert("L")).astype(np.uint16) * 257)
    contents["16-bit grey TIFF"] = serialize_image(grey_16_bit, "TIFF")
    load = partial(load_pixels, job=hopool.load_job("dense", NO_ADAPTATION))
    cells = [
        format_cell(timing.time_per_item(load, [content]), timing.time_per_item(decode_with_pillow, [content]))
        for content in contents.values()
    ]
    timing.print_table(contents, [(f"{headers[-1]} to 400, in grey", cells)])


def measure_vocabulary_sizes(files, options):
    """Time five learning steps, and coding. The bound is one product with the vocabulary per coded descriptor."""
    descriptors, *others = (hopool.dense_sift(Image.open(io.BytesIO(file)).convert("F")).values for file in files)
    sample = np.random.default_rng(0).permutation(np.concatenate([values[::8] for values in others]))
    sample = np.pad(sample[sample.any(axis=1)], [(0, 0), (0, 2)])  # The last two columns are positions.
    descriptors = descriptors[:CODED_DESCRIPTORS]
    vocabularies = {}

    def measure_learning(coder_kind, size):
        settings = {"coder.kind": coder_kind, "descriptor": {"pca": 0, "coordinates": 0}, "pooling.order": 1}
        job = hopool.load_job("dense", settings | {"vocabulary": {"size": size, "steps": 5}})
        row_count = max(min(20_000, len(sample)), size + size // 4)
        steps = (step for learner in make_vocabulary_learners(job, 0) for step in learner.plan_steps(row_count))
        coded_count = sum(span.stop - span.start for step in steps for span in step)
        seconds, vocabularies[coder_kind, size] = timing.time_call(
            learn_channel, job, 0, row_count, make_local_mapper(sample)
        )
        return format_cell(seconds, time_matrix_product(coded_count, 128, size))

    def measure_coding(coder_kind, size):
        vocabulary = vocabularies[coder_kind if coder_kind in ("sparse", "fisher") else "hard", size]
        coder = make_coder(hopool.load_job("dense", {"coder.kind": coder_kind}).coder, vocabulary)
        bound_seconds = time_matrix_product(len(descriptors), 256 if coder_kind == "fisher" else 128, size)
        return format_cell(timing.time_per_item(coder, [descriptors]), bound_seconds)

    def list_sizes(coder_kind):
        return [size for size in options.vocabulary_sizes if coder_kind != "fisher" or size <= MAX_MIXTURE_SIZE]

    def iter_rows():
        for name, coder_kind in {"dictionary": "sparse", "k-means": "hard", "mixture": "fisher"}.items():
            measure_learning(coder_kind, options.vocabulary_sizes[0])  # Exclude compilation.
            yield f"Learn {name}", [measure_learning(coder_kind, size) for size in list_sizes(coder_kind)]
        for coder_kind in ("sparse", "hard", "lcsa", "llc", "soft", "vlad", "fisher"):
            yield f"Code `{coder_kind}`", [measure_coding(coder_kind, size) for size in list_sizes(coder_kind)]

    timing.print_table([f"{size:,}" for size in options.vocabulary_sizes], iter_rows())


def measure_class_counts(files, options):
    """Time fitting with cross-validation. The bound is the Gram matrix, and an inverse and a solve per penalty."""
    photos = [np.asarray(resize_image(file, 256).convert("L")) for file in files]
    corners = np.random.default_rng(0).integers(0, (len(photos), 128, 192), (options.signatures, 3))
    corners = corners[np.lexsort(corners.T[::-1])]  # A class is a range of neighbouring crops.
    crops = [photos[index][top : top + 64, left : left + 64] for index, top, left in corners]
    x = hopool.SignatureEncoder("dense", list_method_settings(CLASSIFIER_SIGNATURE, options.set)).fit_transform(crops)
    gram_seconds, gram = timing.time_call(lambda: x @ x.T + np.eye(len(x)))
    inverse_seconds = timing.time_call(lambda: linalg.lapack.dpotri(linalg.lapack.dpotrf(gram)[0]))[0]

    def measure_fit(class_count, multi_label=False, **parameters):
        y = np.arange(len(x)) * class_count // len(x)
        if multi_label:
            y = y[:, None] == np.arange(class_count)
        solve_seconds = timing.time_call(np.matmul, gram, np.ones((len(x), class_count)))[0]
        bound_seconds = gram_seconds + len(PENALTIES) * (inverse_seconds + solve_seconds)
        return format_cell(timing.time_call(hopool.KernelClassifier(**parameters).fit, x, y)[0], bound_seconds)

    rows = (
        (name, [measure_fit(count, **parameters) for count in options.class_counts])
        for name, parameters in CLASSIFIERS.items()
    )
    timing.print_table([f"{count:,} classes" for count in options.class_counts], rows)


def main(arguments=None):
    measurements = {"images": measure_image_sizes, "atoms": measure_vocabulary_sizes, "classes": measure_class_counts}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--only", nargs="+", choices=measurements, default=list(measurements))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS), metavar="ROW_NAME")
    parser.add_argument("--widths", type=int, nargs="+", default=[64, 500, 4000], help="in pixels")
    parser.add_argument("--vocabulary-sizes", type=int, nargs="+", default=[64, 800, 4000, 40_000])
    parser.add_argument("--class-counts", type=int, nargs="+", default=[2, 30, 1000])
    parser.add_argument("--signatures", type=int, default=3000, help="training rows of each classifier")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args(arguments)
    files = [path.read_bytes() for path in sorted(options.photos.glob("*.jpg"))[:60]]
    for name in options.only:
        measurements[name](files, options)


if __name__ == "__main__":
    main()
