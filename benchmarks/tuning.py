"""Compare candidates for a preset on training images, by repeated random validation splits.

python benchmarks/tuning.py DATA/{scenes,objects,flowers,histology,textures} --cache tuning-cache

Each cell is the mean class accuracy with 80% of the sample's labels, and with five labels per class. Each part's Gram
matrix is cached, so a candidate costs only the parts that no earlier one had. Times are for the last set's images.
"""

import argparse
import pickle
import tomllib
from dataclasses import replace
from functools import partial
from pathlib import Path

import timing  # isort: skip  (It must set the BLAS environment variables first.)
import numpy as np

import real_sets
from hopool.files import Location
from hopool.job.fingerprints import compute_fingerprint
from hopool.job.loading import list_presets, read_preset
from hopool.job.overrides import merge_overrides
from hopool.job.recipe import Recipe
from hopool.job.settings import Job
from hopool.models.inputs import load_pixels
from hopool.stages.adapt import resolve_adaptive_settings
from hopool.stages.learn import learn_encoder
from hopool.stages.training_set import open_memory_training_set

VOCABULARY_STRIDE = 3  # Vocabularies are learnt from every third image, to save time.


def read_candidates(file):
    """Return the presets, and each table of `file` applied to its `base`, which is a preset or an earlier table."""
    tables = {name: read_preset(name) for name in list_presets()}
    for name, overrides in tomllib.loads(file.read_text()).items():
        tables[name] = merge_overrides(tables[overrides.pop("base")], overrides)
    return {name: Job.model_validate(table) for name, table in tables.items()}


def encode_file(encoder, file):
    return encoder(load_pixels(file, encoder.job))


class TuningSet:
    """The training sample of one set, with its cache directory."""

    def __init__(self, directory, cache):
        self.cache = cache / directory.name
        self.cache.mkdir(parents=True, exist_ok=True)
        if not (file := self.cache / "sample.pickle").exists():
            file.write_bytes(pickle.dumps(real_sets.draw_samples(directory)[0]))
        self.sample = pickle.loads(file.read_bytes())
        self.targets = self.sample.get_targets()

    def call_with_training_set(self, function, job, stride=1):
        targets = self.targets.take_rows(np.arange(0, len(self.targets), stride))
        with open_memory_training_set(self.sample.files[::stride], targets) as training:
            return function(job, replace(training, cache=Location.parse(self.cache), key=str(stride)))

    def resolve_job(self, job):
        # Colour and layout do not depend on the candidate's image size, so all candidates share one cached summary.
        resolved = self.call_with_training_set(resolve_adaptive_settings, job.model_copy(update={"image": Job().image}))
        return resolved.model_copy(update={"image": job.image})

    def learn_encoder(self, job):
        return self.call_with_training_set(learn_encoder, job, VOCABULARY_STRIDE)[0]

    def locate_gram(self, job, recipe):
        values = recipe.model_dump(include=set(Recipe.model_fields))
        return self.cache / f"{compute_fingerprint('kernel', job.image, job.grid, job.signatures.mirror, values)}.npy"

    def compute_missing_grams(self, jobs):
        """Encode the uncached parts, in one pass for all `jobs` that have the same pixels and grid."""
        passes = {}
        for job in jobs:
            for recipe in job.parts.values():
                if not (file := self.locate_gram(job, recipe)).exists():
                    passes.setdefault((job.image, job.grid, job.signatures), {})[file] = recipe
        for (image, grid, signatures), recipes in passes.items():
            main, *others = (recipe.model_dump(include=set(Recipe.model_fields)) for recipe in recipes.values())
            late = {f"part{index:02}": recipe for index, recipe in enumerate(others)}
            job = Job.model_validate(main | {"late": late, "image": image, "grid": grid, "signatures": signatures})
            encoder = self.learn_encoder(job)
            values = np.empty((len(self.targets), job.full_length), np.float32)
            for row, file in enumerate(self.sample.files):
                values[row] = encode_file(encoder, file)
            for file, part in zip(recipes, np.split(values, job.part_edges[1:-1], axis=1), strict=True):
                np.save(file, len(recipes) * (part @ part.T))

    def load_grams(self, job):
        return np.stack([np.load(self.locate_gram(job, recipe)) for recipe in job.parts.values()]).astype(float)

    def measure_accuracies(self, job, draw_count):
        """Return the mean accuracies with 80% of the labels and with five per class."""
        sums, labels = self.load_grams(job), self.sample.labels
        accuracies = []
        for count in (int(0.8 * np.unique(labels, return_counts=True)[1].min()), real_sets.FEW_SHOT_IMAGES):
            for seed in range(draw_count):
                is_training = real_sets.draw_rows(labels, count, seed)
                train, test = np.flatnonzero(is_training), np.flatnonzero(~is_training)
                scores = real_sets.score_kernel(job, sums, self.targets, train, test)
                accuracies.append(real_sets.compute_accuracy(scores, self.targets.take_rows(test)))
        return np.reshape(accuracies, (2, -1)).mean(axis=1)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directories", type=Path, nargs="+", help=f"named {', '.join(real_sets.SETS)}")
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--file", type=Path, default=Path(__file__).with_name("candidates.toml"))
    parser.add_argument("--candidates", nargs="+", default=["dense", "default", "fast"])
    parser.add_argument("--draws", type=int, default=10, help="validation splits for each label count")
    options = parser.parse_args(arguments)
    candidates = read_candidates(options.file)
    accuracies = {name: [] for name in options.candidates}
    for directory in options.directories:
        tuning_set = TuningSet(directory, options.cache)
        jobs = {name: tuning_set.resolve_job(candidates[name]) for name in options.candidates}
        tuning_set.compute_missing_grams(jobs.values())
        for name, job in jobs.items():
            accuracies[name].append(tuning_set.measure_accuracies(job, options.draws))
    encoders = {name: partial(encode_file, tuning_set.learn_encoder(job)) for name, job in jobs.items()}
    seconds = timing.measure_cpu_seconds(encoders, tuning_set.sample.files)
    rows = {
        name: [f"{many:.1f}, {few:.1f}" for many, few in (*accuracies[name], np.mean(accuracies[name], axis=0))]
        + [timing.format_duration(seconds[name]), f"{job.full_length:,}"]
        for name, job in jobs.items()
    }
    timing.print_table([*(directory.name for directory in options.directories), "Mean", "Time", "Values"], rows.items())


if __name__ == "__main__":
    main()
