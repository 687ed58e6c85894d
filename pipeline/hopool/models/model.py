"""A saved model: one directory with an encoder and an optional predictor. It needs no cluster and holds no pickle."""

from collections.abc import Iterator
from functools import cached_property, lru_cache
from itertools import batched
from typing import Any

import numpy as np

from hopool.encoder.encoder import Encoder
from hopool.encoder.network import check_torch_installed
from hopool.errors import RequestError
from hopool.files import Location
from hopool.job.loading import validate_section
from hopool.job.settings import ImageSettings, Job, StorageSettings
from hopool.methods.classifiers.head import HEAD_ARRAYS, Head
from hopool.methods.numerics.arrays import Array, State
from hopool.models.compactor import Compactor
from hopool.models.inputs import Images, encode_samples, list_images
from hopool.models.predictor import Predictor
from hopool.store.directories import FORMAT_VERSION, check_format


class Model:
    """A fitted encoder and, if it was trained with labels, a predictor. `hopool.load` opens one.

    Every method takes one image or a sequence of them, and returns results in the same order. An image is a path, a
    URL, a file's bytes, a Pillow image, or an array of shape (height, width) or (height, width, bands). Channel
    files are a mapping from channel name to image. A model of groups takes a list of images for each group.

    Attributes
    ----------
    job : Job
        The settings that the model was trained with, including those chosen from the training images.

    Examples
    --------
    >>> import hopool.demo
    >>> photos = hopool.demo.write_patches("photos", per_class=3)
    >>> run = hopool.run("fast", photos, "runs/a", workers=0, quiet=True)
    >>> run.predict(photos / "train/cat/000.png")
    ['cat']
    >>> run.predict_proba(sorted(photos.glob("test/cat/*"))).shape
    (3, 8)
    """

    def __init__(self, location: Location, storage: StorageSettings | None = None) -> None:
        self.location, self.storage = location, storage
        self.description = _read_description(location / "model.json")
        self.job = validate_section(Job, self.description["job"])
        self.trusts_function = False  # The job's descriptor function is imported only once the user has named it.
        arrays = (location / "arrays.npz").read_arrays() or {}
        try:
            self.trained_on: Array = arrays.pop("trained_on")  # the digests of the files that any fitting has read
            self.predictor = self._pop_predictor(arrays) if "classes" in self.description else None
        except KeyError:
            raise RequestError(f"{location / 'arrays.npz'} is missing or corrupt: run the job again") from None
        self.parameters, self.compactor = arrays, Compactor(self.job, location)

    def _pop_predictor(self, arrays: State) -> Predictor:
        arrays.setdefault("precision_curve", np.zeros((0, 3)))  # The first release stored none.
        head_arrays = {name: arrays.pop(name) for name in HEAD_ARRAYS}
        # The first release stored no task.
        task = self.description.get("task", "multi_label" if len(head_arrays["thresholds"]) else "multi_class")
        head, novelty_scale = Head(task, **head_arrays), self.description.get("novelty_scale")
        return Predictor(self.job, self.location, self.description["classes"], head, novelty_scale)

    def __repr__(self) -> str:
        return f"<hopool model of {len(self.classes)} classes at {self.location}>"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "encoder"}

    @property
    def classes(self) -> list[str]:
        """The class names, in the order of the columns of scores; a regression's target; or none for an index."""
        return self.predictor.classes if self.predictor else []

    @property
    def has_trained_tiling(self) -> bool:
        """Whether images are read as in training. `hopool.predict` may cut them into other tiles."""
        return self.job.image == validate_section(ImageSettings, self.description["job"].get("image", {}))

    @cached_property
    def encoder(self) -> Encoder:
        return Encoder(self.job, self.parameters)

    def require_predictor(self) -> Predictor:
        if self.predictor is None:
            raise RequestError(f"the model at {self.location} has no classifier yet: train one with hopool run")
        return self.predictor

    def check_can_encode(self) -> None:
        if (name := self.job.function.name) and not self.trusts_function:
            raise RequestError(
                f"this model imports and calls {name}. If you trust that code, name it: --set function.name={name}"
            )
        if self.job.uses_network:
            check_torch_installed()

    def encode(self, images: Images) -> Array:
        """Compute signatures.

        Returns
        -------
        ndarray of shape (n_images, n_features)
            float32 signatures. A blank image gives zeros.
        """
        return np.concatenate([np.empty((0, self.job.n_features), np.float32), *self._encode_batches(images)])

    def decision_function(self, images: Images) -> Array:
        """Compute scores.

        Returns
        -------
        ndarray of shape (n_images, n_classes)
            Scores in the order of `classes`. A blank image gives NaN.
        """
        predictor = self.require_predictor()
        scores = [
            np.where(signatures.any(axis=1, keepdims=True), predictor.score_signatures(signatures), np.nan)
            for signatures in self._encode_batches(images)
        ]
        return np.concatenate([np.empty((0, len(self.classes))), *scores])

    def predict_proba(self, images: Images) -> Array:
        """Compute probabilities, calibrated on held-out training images.

        Returns
        -------
        ndarray of shape (n_images, n_classes)
            Rows sum to 1 unless the model is multi-label. A blank image gives NaN.
        """
        return self.require_predictor().head.compute_probabilities(self.decision_function(images))

    def predict(self, images: Images) -> list[Any]:
        """Predict classes, or the numbers of a regression.

        Returns
        -------
        list of length n_images
            A class name or a number for each image, or None for a blank one. A multi-label model gives lists of names.
        """
        head = self.require_predictor().head
        if head.is_regression:
            return [None if np.isnan(value) else value for value in self.decision_function(images)[:, 0].tolist()]
        decisions = head.decide_classes(self.decision_function(images))
        names = [[self.classes[column] for column in np.flatnonzero(row)] for row in decisions]
        return names if head.is_multi_label else [row[0] if row else None for row in names]

    def predict_interval(self, images: Images) -> Array:
        """Compute a regression's 90% prediction intervals, calibrated on held-out training images.

        Returns
        -------
        ndarray of shape (n_images, 2)
            The lower and upper bounds. A blank image gives NaN.
        """
        return self.require_predictor().head.add_interval(self.decision_function(images))[:, 1:]

    def _encode_batches(self, images: Images) -> Iterator[Array]:
        self.check_can_encode()
        for batch in batched(list_images(images, self.job), self.compactor.batch_rows):
            signatures = encode_samples(self.encoder, self.job, batch, self.storage)
            yield self.compactor.compact_signatures(np.stack(list(signatures)))


def _read_description(file: Location) -> dict[str, Any]:
    description = file.read_json()
    if isinstance(description, dict) and "hopool_format" in description:
        check_format(description, file.parent)
        keys = {"job", "fingerprint"} | (
            {"classes", "training"} if {"classes", "training"} & description.keys() else set()
        )
        if keys <= description.keys():
            return description
    raise RequestError(f"{file} is missing or corrupt: run the job again")


def save_model(
    directory: Location,
    encoder: Encoder,
    trained_on: Array,
    predictor: Predictor | None = None,
    training: dict[str, Any] | None = None,
) -> None:
    """Complete a directory that holds any basis and projection. `model.json` is the completion record."""
    arrays = encoder.parameters | {"trained_on": trained_on}
    description: dict[str, Any] = {"hopool_format": FORMAT_VERSION, "fingerprint": directory.name}
    if predictor:
        arrays |= predictor.head.get_arrays()
        description |= {"task": predictor.head.task, "classes": predictor.classes, "training": training}
        description["novelty_scale"] = predictor.novelty_scale
    # Storage and label settings belong to one machine.
    description["job"] = encoder.job.model_dump(mode="json", exclude={"storage", "data"}, exclude_none=True)
    if encoder.job.data.combines_files:
        description["job"]["data"] = encoder.job.data.model_dump(include={"path_pattern", "label_level"})
    (directory / "arrays.npz").write_arrays(arrays)
    (directory / "model.json").write_json(description)


@lru_cache(2)
def load_cached_model(location: Location, fingerprint: str) -> Model:
    """Tasks refer to a model by its location and fingerprint, and each process loads it once."""
    return Model(location)
