"""The types of the results that commands return. All are plain dictionaries, as in the JSON files."""

from typing import Any, Literal, NotRequired, TypedDict


class ClassMetrics(TypedDict):
    """One class's test images, average precision and, for multi-class labels, recall. Undefined values are None."""

    n: int
    ap: NotRequired[float | None]
    accuracy: NotRequired[float | None]


class Metrics(TypedDict):
    """The result of `hopool.evaluate`. Accuracies exist only for multi-class labels, and errors only for regression.

    `n_chosen` counts the scored images that `hopool.suggest` chose. With any, the scores are not the collection's.
    """

    accuracy: NotRequired[float]
    mean_class_accuracy: NotRequired[float]
    map: NotRequired[float | None]
    ap: NotRequired[Literal["step", "area", "11-point"]]
    mae: NotRequired[float]
    rmse: NotRequired[float]
    r2: NotRequired[float | None]
    constant_mae: NotRequired[float]
    constant_rmse: NotRequired[float]
    constant_r2: NotRequired[float | None]
    coverage: NotRequired[float]
    intervals: NotRequired[dict[str, tuple[float, float]]]
    per_class: dict[str, ClassMetrics]
    n_classes: int
    n_classes_scored: NotRequired[int]
    n_test: int
    n_overlapping: int
    n_chosen: NotRequired[int]
    n_failed: int
    n_blank: int


class RunMetrics(Metrics):
    """The content of a run's `metrics.json`."""

    protocol: str
    n_train: int
    n_encoded: int
    splits: NotRequired[list[dict[str, float]]]
    training: dict[str, Any]
    seconds: dict[str, float]


class EncodeCounts(TypedDict):
    """The result of `hopool.encode`. `n_encoded` counts the new and changed images."""

    n_images: int
    n_encoded: int
    n_deleted: int
    n_failed: int
    n_blank: int


class PredictCounts(EncodeCounts):
    """The result of `hopool.predict`.

    `n_trained_on` counts the images that the model has seen, `n_novel` those unlike its training set, and
    `n_undecided` those that lost a decision to `precision`.
    """

    n_trained_on: int
    n_novel: NotRequired[int]
    n_undecided: NotRequired[int]


class DuplicateCounts(TypedDict):
    """The result of `hopool.duplicates`. `n_duplicates` counts the images in groups, and `n_failed` unreadable ones."""

    n_images: int
    n_duplicates: int
    n_groups: int
    n_failed: int


class Suggestions(TypedDict):
    """The result of `hopool.suggest`: the images' ids, and the path or URL of the page to label them on."""

    ids: list[str]
    page: str


class Plan(TypedDict):
    """The result of `hopool.plan`. `compact_choices` maps settings to the bytes that they would store."""

    n_images: int
    n_labelled: int
    n_train: int
    signature_length: int
    solver: Literal["exact", "iterative"]
    seconds_per_image: float
    core_hours: float
    disk_bytes: int
    compact_choices: dict[str, int]
    worker_bytes: int
    driver_bytes: int
