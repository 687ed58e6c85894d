"""Time every method and classifier in the estimator, in the command on one core, and on two workers from S3 to S3.

python benchmarks/interfaces.py PHOTOS [--only methods classifiers]

PHOTOS is a directory of at least 200 colour JPEGs. A run's times are those of its stages; `commands.py` measures
start-up. The estimator stores nothing, so it is the lower bound of the other two.
"""

import argparse
import shutil
import tempfile
from functools import partial
from pathlib import Path

import timing  # isort: skip  (It must set the BLAS environment variables first.)
import numpy as np

import hopool
import servers
from hopool.execution.cluster import ClusterOptions
from width import CLASSIFIER_SIGNATURE, METHODS, list_method_settings, resize_image, serialize_image

LEARNING_STAGES = ("sample descriptors", "learn vocabulary")
SCANNING_STAGES = ("fingerprint files", "sketch images", "find near-duplicates")
NON_TRAINING_STAGES = (*SCANNING_STAGES, *LEARNING_STAGES, "encode", "write results")
# As in the estimator, every image is a training image and its own cross-validation group.
NO_SPLIT = ["split.test_fraction=0", "split.group_near_duplicates=false"]
CLASSIFIERS = {
    "`kda`": {"kind": "kda"},
    "`ridge`": {"kind": "ridge"},
    "`svm`": {"kind": "svm"},
    "`chi2`": {"kernel": "chi2"},
    "`intersection`": {"kernel": "intersection"},
    "`iterative`": {"solver": "iterative"},
}


class Collection:
    """The same labelled files in memory, on disk and on S3."""

    def __init__(self, files, labels, name, scratch, endpoint, client):
        self.files = files
        self.directory = scratch / name
        self.endpoint = endpoint
        self.client = client
        for index, (content, label) in enumerate(zip(files, labels, strict=True)):
            (self.directory / f"in/{label}").mkdir(parents=True, exist_ok=True)
            (self.directory / f"in/{label}/{index}.jpg").write_bytes(content)
        self.url = servers.upload_directory(endpoint, self.directory / "in", f"private/{name}")

    def time_runs(self, settings):
        """Return the seconds by stage of a run with the command, and of one on the cluster. Both start uncached."""
        local_output = self.directory / "run"
        options = [f"--set={setting}" for setting in NO_SPLIT + settings]
        timing.time_command("run", "--data", self.directory / "in", "--out", local_output, "--workers", 0, *options)
        settings = [*NO_SPLIT, *settings, f"storage.endpoint={self.endpoint}"]
        cluster_run = hopool.run("dense", self.url, f"{self.url}-run", settings, client=self.client, quiet=True)
        stage_seconds = [run.metrics["seconds"] for run in (hopool.load(local_output), cluster_run)]
        shutil.rmtree(local_output)
        cluster_run.folder.remove_tree()
        return stage_seconds


def time_method(collection, settings):
    """Return the learning seconds and the encoding seconds per image, each for (estimator, command, cluster)."""
    files = collection.files
    estimator = hopool.SignatureEncoder("dense", settings)
    estimator.fit(files[:8]).transform(files[:1])  # Exclude compilation.
    learning_seconds = [timing.time_call(estimator.fit, files)[0]]
    encoding_seconds = [timing.time_call(estimator.transform, files)[0]]
    for stage_seconds in collection.time_runs(settings):
        learning_seconds.append(sum(stage_seconds.get(name, 0) for name in LEARNING_STAGES))
        encoding_seconds.append(stage_seconds["encode"])
    return learning_seconds, np.divide(encoding_seconds, len(files))


def measure_methods(files, create_collection, options):
    def resize_collection(width, count):
        contents = [serialize_image(resize_image(file, width)) for file in files[:count]]
        return create_collection(contents, np.arange(len(contents)) % 2, f"pixels{width}")

    small = resize_collection(64, 200)
    large = resize_collection(options.width, 32)
    small.time_runs(list_method_settings({}, options.set))  # The workers load their kernels.

    def measure_method(name):
        settings = list_method_settings(METHODS[name], options.set)
        small_seconds = time_method(small, settings)[1]
        learning_seconds, large_seconds = time_method(large, settings)
        return [
            ", ".join(f"{seconds:.1f}" for seconds in learning_seconds),
            ", ".join(f"{1000 * seconds:.1f}" for seconds in small_seconds),
            ", ".join(f"{1000 * seconds:.0f}" for seconds in large_seconds),
        ]

    headers = "Learning, s", "64 pixels, ms", f"{options.width} pixels, ms"
    timing.print_table(headers, ((name, measure_method(name)) for name in options.methods))


def measure_classifiers(files, create_collection, options):
    """Time training on stored signatures. Each of up to 30 classes consists of the crops of one photograph."""
    photos = [resize_image(file, 256) for file in files[:30]]
    labels = np.arange(options.signatures) % len(photos)
    corners = np.random.default_rng(0).integers(0, (192, 128), (options.signatures, 2)).tolist()
    crops = [
        serialize_image(photos[label].crop((left, top, left + 64, top + 64)))
        for label, (left, top) in zip(labels, corners, strict=True)
    ]
    collection = create_collection(crops, labels, "crops")
    settings = list_method_settings(CLASSIFIER_SIGNATURE, options.set)
    x = hopool.SignatureEncoder("dense", settings).fit_transform(crops)

    def measure_classifier(name):
        parameters = CLASSIFIERS[name]
        cells = [""]  # The estimator has no iterative solver.
        if "solver" not in parameters:
            cells = [timing.format_duration(timing.time_call(hopool.KernelClassifier(**parameters).fit, x, labels)[0])]
        classifier_settings = [f"classifier.{key}={value}" for key, value in parameters.items()]
        for stage_seconds in collection.time_runs(settings + classifier_settings):
            seconds = sum(value for stage, value in stage_seconds.items() if stage not in NON_TRAINING_STAGES)
            cells.append(timing.format_duration(seconds))
        return cells

    rows = ((name, measure_classifier(name)) for name in options.classifiers)
    timing.print_table(("Estimator", "Command", "Cluster"), rows)


def main(arguments=None):
    measurements = {"methods": measure_methods, "classifiers": measure_classifiers}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--only", nargs="+", choices=measurements, default=list(measurements))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS), metavar="ROW_NAME")
    parser.add_argument("--classifiers", nargs="+", choices=CLASSIFIERS, default=list(CLASSIFIERS))
    parser.add_argument("--width", type=int, default=500, help="of the large images, in pixels")
    parser.add_argument("--signatures", type=int, default=3000, help="training rows of each classifier")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args(arguments)
    servers.use_dummy_credentials()
    files = [path.read_bytes() for path in sorted(options.photos.glob("*.jpg"))[:200]]
    with (
        tempfile.TemporaryDirectory() as scratch,
        servers.start_s3_server(Path(scratch, "s3")) as endpoint,
        ClusterOptions(workers=2).connect_client() as client,
    ):
        create_collection = partial(Collection, scratch=Path(scratch), endpoint=endpoint, client=client)
        for name in options.only:
            measurements[name](files, create_collection, options)


if __name__ == "__main__":
    main()
