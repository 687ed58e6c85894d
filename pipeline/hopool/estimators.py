"""The encoder and the classifier as scikit-learn estimators, which work in the calling process."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets, type_of_target
from sklearn.utils.validation import check_array, check_is_fitted, check_non_negative, column_or_1d, validate_data

from hopool.data.splits import compute_strata
from hopool.errors import RequestError
from hopool.job.loading import JobLike, load_job
from hopool.job.overrides import Overrides, parse_overrides
from hopool.job.settings import ClassifierSettings, Job, TrainSettings
from hopool.job.validation import validate_section
from hopool.methods.analysis.close_rows import cluster_close_rows
from hopool.methods.classifiers.head import Head
from hopool.methods.classifiers.kernels import compute_feature_sums
from hopool.methods.classifiers.selection import fit_head
from hopool.methods.classifiers.self_training import self_train
from hopool.methods.classifiers.targets import Targets
from hopool.methods.numerics.arrays import Array
from hopool.models.inputs import Images, encode_samples, list_images
from hopool.stages.adapt import resolve_adaptive_settings
from hopool.stages.learn import learn_encoder
from hopool.stages.near_duplicates import cluster_images
from hopool.stages.training_set import open_memory_training_set

UNLABELLED = -1
SHORTHAND_KEYS = {
    "coder": "coder.kind",
    "size": "vocabulary.size",
    "alpha": "coder.alpha",
    "order": "pooling.order",
    "pooling": "pooling.operator",
    "descriptor": "descriptor.kind",
    "random_state": "seed",
}


def _append_overrides(overrides: Overrides, later_overrides: dict[str, Any]) -> dict[str, Any]:
    """Return both as one mapping, in which each key has the position of its last assignment."""
    combined: dict[str, Any] = {}
    for key, value in parse_overrides(overrides) + parse_overrides(later_overrides):
        combined.pop(key, None)
        combined[key] = value
    return combined


def _split_unlabelled(y: Any, marker: Any = UNLABELLED) -> tuple[Array, Array]:
    """Return the labels without the rows that are `marker`, or NaN for every concept, and a mask of the other rows."""
    values = np.asarray(y)
    is_unlabelled = values == (str(marker) if values.dtype.kind == "U" else marker)
    if values.size > len(values):
        is_labelled = ~(is_unlabelled | np.isnan(values.astype(float))).all(axis=1)
    else:  # Beside one other label, as in -1 and 1, the marker is a class.
        is_labelled = ~is_unlabelled.ravel() | (len(np.unique(values[~is_unlabelled])) < 2)
    labels = values[is_labelled]
    return np.array(labels.tolist()) if labels.dtype == object and not is_labelled.all() else labels, is_labelled


def _parse_targets(y: Any, groups: ArrayLike | None = None) -> tuple[Array, Targets]:
    """Return the classes and the targets of labels, or of a matrix with a column for each concept."""
    y = np.asarray(y)
    group_indices = None if groups is None else np.unique(groups, return_inverse=True)[1]
    if y.ndim == 2 and y.shape[1] > 1:
        flags = y.astype(float)
        if not (np.isin(flags, (0, 1)) | np.isnan(flags)).all():
            raise RequestError("a matrix of concepts must hold 1 for positive, 0 for negative and NaN for unknown")
        dense = np.nan_to_num(2 * flags - 1).astype(np.int8)
        return np.arange(y.shape[1]), Targets.from_dense("multi_label", dense, group_indices)
    y = column_or_1d(y, warn=True)
    check_classification_targets(y)
    classes = np.unique(y)
    return classes, Targets.from_dense("multi_class", np.where(y[:, None] == classes, 1, -1), group_indices)


def _parse_numbers(y: Any, groups: ArrayLike | None = None) -> Targets:
    values = check_array(column_or_1d(y, warn=True), ensure_2d=False, dtype=np.float64, input_name="y")
    return Targets.from_dense(
        "regression", values[:, None], None if groups is None else np.unique(groups, return_inverse=True)[1]
    )


class SignatureEncoder(TransformerMixin, BaseEstimator):
    """Learn a vocabulary from images, and transform images into signatures.

    In `set_params` and in a parameter grid, any setting can be named with two underscores, as in `pooling__top`.

    Parameters
    ----------
    job : str, path, mapping or Job
        A preset's name, a TOML file, or the tables of one.
    settings : mapping or list of str, optional
        Overrides of the job, such as `{"coder.alpha": 0.2}`. None resets a key to its default.
    coder, size, alpha, order, pooling, descriptor, random_state : optional
        Shorthands for `coder.kind`, `vocabulary.size`, `coder.alpha`, `pooling.order`, `pooling.operator`,
        `descriptor.kind` and `seed`. They override `settings`.

    Examples
    --------
    >>> from skimage.data import brick, grass
    >>> encoder = SignatureEncoder(coder="vlad", size=8).fit([brick(), grass()])
    >>> encoder.transform([grass()]).shape
    (1, 656)
    """

    def __init__(
        self,
        job: JobLike = "default",
        settings: Overrides = None,
        *,
        coder: str | None = None,
        size: int | None = None,
        alpha: float | None = None,
        order: int | None = None,
        pooling: str | None = None,
        descriptor: str | None = None,
        random_state: int | None = None,
    ) -> None:
        self.job, self.settings = job, settings
        self.coder, self.size, self.alpha = coder, size, alpha
        self.order, self.pooling, self.descriptor = order, pooling, descriptor
        self.random_state = random_state

    def set_params(self, **params: Any) -> Self:
        """Set parameters, and any settings that are named with two underscores."""
        overrides = {name.replace("__", "."): params.pop(name) for name in list(params) if "__" in name}
        super().set_params(**params)
        if overrides:
            self.settings = _append_overrides(self.settings, overrides)
        for name, key in SHORTHAND_KEYS.items():
            if key in overrides:  # An earlier shorthand would hide the new value.
                setattr(self, name, None)
        return self

    def _load_job(self) -> Job:
        shorthands = {key: value for name, key in SHORTHAND_KEYS.items() if (value := getattr(self, name)) is not None}
        return load_job(self.job, _append_overrides(self.settings, shorthands))

    def fit(self, X: Images, y: ArrayLike | None = None) -> Self:
        """Resolve the job's adaptive settings and learn its vocabularies.

        Parameters
        ----------
        X : sequence of n_images paths, URLs, bytes, Pillow images or arrays
            The training images.
        y : array-like of shape (n_images,) or (n_images, n_concepts), optional
            Labels, which balance the descriptor sample and choose the layout, if no row is unlabelled (-1).
        """
        job = self._load_job()
        if not len(images := list_images(X, job)):
            raise RequestError("X has no images")
        if job.signatures.projection:
            raise RequestError("signatures.projection applies only to runs: in a pipeline, add TruncatedSVD instead")
        is_labelled = y is not None and _split_unlabelled(y)[1].all()
        has_classes = is_labelled and not type_of_target(np.nan_to_num(np.asarray(y))).startswith("continuous")
        targets = _parse_targets(y)[1] if has_classes else None
        if y is not None and job.data.task == "regression":
            targets = _parse_numbers(y)
        if targets is not None and len(targets) != len(images):
            raise RequestError(f"X has {len(images)} images, but y has {len(targets)} labels")
        if targets is not None and job.adapt.layout and not job.reads_arrays:  # The layout is cross-validated.
            targets = replace(targets, groups=cluster_images(images, job, compute_strata(targets.values)))
        with open_memory_training_set(images, targets, job.storage) as training:
            self.encoder_ = learn_encoder(resolve_adaptive_settings(job, training), training)[0]
        return self

    def transform(self, X: Images) -> Array:
        """Return the float32 signatures (n_images, n_features) of the images `X`."""
        check_is_fitted(self)
        job = self.encoder_.job
        images = list_images(X, job)
        signatures = np.empty((len(images), job.n_features), np.float32)
        for row, signature in enumerate(encode_samples(self.encoder_, job, images)):
            signatures[row] = signature
        return signatures


class _KernelModel(BaseEstimator):
    kernel: str
    random_state: int
    settings_: ClassifierSettings

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.positive_only = self.kernel != "linear"
        return tags

    def _validate_signatures(self, X: ArrayLike, reset: bool) -> Array:
        signatures = validate_data(self, X, reset=reset, dtype=[np.float32, np.float64], ensure_min_samples=1 + reset)
        if self.kernel != "linear":
            check_non_negative(signatures, f"the {self.kernel} kernel")
        return signatures

    def _compute_sums(self, signatures: Array, targets: Targets, has_groups: bool) -> tuple[Array, Targets]:
        """Return the kernel's sums, and `targets` with default groups. The labelled rows come first."""
        sums = compute_feature_sums(self.settings_.kernel, signatures, signatures).astype(np.float64)[None]
        if has_groups:
            return sums, targets
        rows = slice(len(targets))
        gram = sums[0, rows, rows] * (-0.5 if self.settings_.kernel == "chi2" else 1)  # Those sums are distances.
        return sums, replace(targets, groups=cluster_close_rows(gram, compute_strata(targets.values)))

    def _set_head(self, head: Head, signatures: Array, penalty: float) -> Self:
        is_linear = self.settings_.kernel == "linear"
        self.basis_ = head.dual.T.astype(signatures.dtype) @ signatures if is_linear else signatures
        self.head_, self.penalty_ = head, penalty
        return self

    def _compute_scores(self, X: ArrayLike) -> Array:
        check_is_fitted(self)
        signatures = self._validate_signatures(X, reset=False).astype(self.basis_.dtype, copy=False)
        kernel = self.settings_.kernel
        return self.head_.compute_scores(kernel, compute_feature_sums(kernel, signatures, self.basis_)[None])


class KernelClassifier(ClassifierMixin, _KernelModel):
    """KDA, ridge regression or a one-against-rest SVM on signatures.

    Parameters
    ----------
    kind : {"kda", "ridge", "svm"}
        The classifier.
    kernel : {"linear", "chi2", "intersection"}
        The last two need non-negative features.
    penalty : float, optional
        The regularization strength. By default, cross-validation in `fit` chooses it.
    rho : float, optional
        The chi-squared kernel's scale. By default, its square is one over the mean distance.
    random_state : int
        The seed of the cross-validation folds.
    unlabelled : int, str or None
        The label of the rows that self-training learns from. With None, -1 is a class like any other.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The classes, in the order of the columns of scores.
    penalty_ : float
        The penalty that was used.
    self_trained_ : bool
        Whether the model learnt from unlabelled rows. It does not if that is worse on held-out labelled rows.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> X, y = load_digits(return_X_y=True)
    >>> KernelClassifier(kernel="chi2").fit(X[:200], y[:200]).predict(X[200:203])
    array([1, 5, 0])
    """

    def __init__(
        self,
        kind: str = "kda",
        kernel: str = "linear",
        penalty: float | None = None,
        rho: float | None = None,
        random_state: int = 0,
        unlabelled: int | str | None = UNLABELLED,
    ) -> None:
        self.kind, self.kernel, self.penalty, self.rho = kind, kernel, penalty, rho
        self.random_state, self.unlabelled = random_state, unlabelled

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def fit(self, X: ArrayLike, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """Cross-validate, train and calibrate.

        Parameters
        ----------
        X : array-like of shape (n_rows, n_features)
            The signatures.
        y : array-like of shape (n_rows,) or (n_rows, n_concepts)
            Labels, or for each concept 1 (positive), 0 (negative) or NaN (unknown). As in scikit-learn's
            semi-supervised estimators, -1 marks an unlabelled row, unless only one class would be left.
        groups : array-like of shape (n_rows,), optional
            The rows of a group stay in one cross-validation fold. By default, nearly equal rows form a group.
        """
        settings = {"kind": self.kind, "kernel": self.kernel, "penalty": self.penalty, "rho": self.rho}
        self.settings_ = validate_section(ClassifierSettings, settings)
        signatures = self._validate_signatures(X, reset=True)
        labels, is_labelled = _split_unlabelled(column_or_1d(y) if y is None else y, self.unlabelled)
        groups = None if groups is None else np.asarray(groups)
        if len(is_labelled) != len(signatures) or (groups is not None and len(groups) != len(signatures)):
            raise RequestError(
                f"the {len(signatures)} rows of X need as many labels and groups; got {len(is_labelled)} labels"
            )
        self.classes_, targets = _parse_targets(labels, None if groups is None else groups[is_labelled])
        if len(self.classes_) < 2:
            raise RequestError(f"y needs more than one class; got {len(self.classes_)} class(es)")
        pool_size = 0 if self.kind == "svm" else TrainSettings().max_unlabelled
        pool = np.random.default_rng(self.random_state).permutation(np.flatnonzero(~is_labelled))[:pool_size]
        if not is_labelled.all():
            signatures = signatures[np.append(np.flatnonzero(is_labelled), pool)]
        sums, targets = self._compute_sums(signatures, targets, groups is not None)
        rows, seed = slice(len(targets)), self.random_state
        head, selection = fit_head(self.settings_, sums[:, rows, rows], targets, None, seed)
        is_labelled = np.arange(len(signatures)) < len(targets)
        result = self_train(self.settings_, sums, is_labelled, targets, head, selection, seed) if len(pool) else None
        self.self_trained_ = result is not None
        head, signatures = (result[0], signatures) if result else (head, signatures[rows])
        return self._set_head(head, signatures, selection.penalty)

    def decision_function(self, X: ArrayLike) -> Array:
        """Return scores (n_rows, n_classes) or, for two exclusive classes, the second one's margin (n_rows,)."""
        scores = self._compute_scores(X)
        return scores[:, 1] - scores[:, 0] if scores.shape[1] == 2 and not self.head_.is_multi_label else scores

    def predict_proba(self, X: ArrayLike) -> Array:
        """Return calibrated probabilities (n_rows, n_classes)."""
        scores = self._compute_scores(X)
        return self.head_.compute_probabilities(scores)

    def predict(self, X: ArrayLike) -> Array:
        """Return labels (n_rows,), or 0 and 1 for each concept (n_rows, n_concepts)."""
        scores = self._compute_scores(X)
        if self.head_.is_multi_label:
            return self.head_.decide_classes(scores).astype(int)
        return self.classes_[scores.argmax(axis=1)]


class KernelRegressor(RegressorMixin, _KernelModel):
    """Kernel ridge regression on signatures, with a prediction interval.

    Parameters
    ----------
    kernel, penalty, rho, random_state
        As for `KernelClassifier`.

    Attributes
    ----------
    penalty_ : float
        The penalty that was used.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> X, y = load_diabetes(return_X_y=True)
    >>> KernelRegressor().fit(X[:300], y[:300]).predict_interval(X[300:]).shape
    (142, 2)
    """

    def __init__(
        self, kernel: str = "linear", penalty: float | None = None, rho: float | None = None, random_state: int = 0
    ) -> None:
        self.kernel, self.penalty, self.rho, self.random_state = kernel, penalty, rho, random_state

    def fit(self, X: ArrayLike, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """Cross-validate, train and calibrate.

        Parameters
        ----------
        X : array-like of shape (n_rows, n_features)
            The signatures.
        y : array-like of shape (n_rows,)
            The numbers to predict.
        groups : array-like of shape (n_rows,), optional
            The rows of a group stay in one cross-validation fold. By default, nearly equal rows form a group.
        """
        settings = {"kind": "ridge", "kernel": self.kernel, "penalty": self.penalty, "rho": self.rho}
        self.settings_ = validate_section(ClassifierSettings, settings)
        signatures, targets = self._validate_signatures(X, reset=True), _parse_numbers(y, groups)
        if not len(signatures) == len(targets) == len(targets.dense):
            raise RequestError(f"the {len(signatures)} rows of X need as many targets and groups")
        sums, targets = self._compute_sums(signatures, targets, groups is not None)
        head, selection = fit_head(self.settings_, sums, targets, None, self.random_state)
        return self._set_head(head, signatures, selection.penalty)

    def predict(self, X: ArrayLike) -> Array:
        """Return predictions (n_rows,)."""
        return self._compute_scores(X)[:, 0]

    def predict_interval(self, X: ArrayLike) -> Array:
        """Return the lower and upper bounds (n_rows, 2) of 90% prediction intervals."""
        scores = self._compute_scores(X)
        return self.head_.add_interval(scores)[:, 1:]
