"""A finished run, and opening a run or a model by its URL."""

__lazy_modules__ = ["dask.array", "hopool.data.sources.catalogue", "hopool.store.signatures", "pyarrow"]

from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from dask.array import Array as DaskArray
from dask.array import from_array

from hopool.data.sources.catalogue import parse_parquet
from hopool.errors import RequestError, raise_as_request_error
from hopool.files import Location
from hopool.job.loading import Overrides, override_job, split_storage_settings
from hopool.job.settings import StorageSettings
from hopool.methods.numerics.arrays import Array
from hopool.models.inputs import Url
from hopool.models.model import Model
from hopool.models.results import RunMetrics
from hopool.store.directories import OutputDirectory
from hopool.store.matrix import StoredMatrix
from hopool.store.signatures import BLANK, OK, open_finished_store

# With storage.*, the keys that can be set on a saved model. None of them changes a signature.
SOURCE_KEYS = ("data.image_column", "data.id_column", "data.encoding", "data.path_pattern", "data.label_level")
MODEL_OVERRIDE_KEYS = ("function.name", "network.name", "network.batch", "limits", *SOURCE_KEYS)
TILING_KEYS = ("image.tile_size", "image.pyramid_level", "image.min_tile_contrast")  # for `predict` alone
_REQUIRED_METRICS = RunMetrics.__required_keys__


class Run(Model):
    """A run directory's current model, with the run's results. `hopool.run` and `hopool.load` return one.

    Attributes
    ----------
    folder : Location
        The run directory. `str(run.folder)` is its path or URL.

    Examples
    --------
    >>> import hopool.demo
    >>> photos = hopool.demo.write_patches("photos", per_class=3)
    >>> run = hopool.run("fast", photos, "runs/a", workers=0, quiet=True)
    >>> run.predictions().column_names[:5]
    ['id', 'label', 'prediction', 'brick', 'cat']
    >>> signatures, ids = run.signatures()
    >>> signatures.shape == (len(ids), run.job.n_features)
    True
    """

    def __init__(self, directory: Location, storage: StorageSettings | None = None) -> None:
        output = OutputDirectory(directory, "run")
        marker = output.require_marker()
        if not {"model", "signatures"} <= marker.keys():
            raise RequestError(f"{output.marker} names no result, so the run has not finished: repeat its command")
        self.folder, self.store = directory, directory / marker["signatures"]
        super().__init__(directory / marker["model"], storage)

    def __repr__(self) -> str:
        return f"<hopool run of {len(self.classes)} classes at {self.folder}>"

    def _make_corrupt_error(self, name: str) -> RequestError:
        return RequestError(f"{self.folder / name} is missing or corrupt: repeat the run's command")

    @cached_property
    def metrics(self) -> RunMetrics:
        """The content of `metrics.json`."""
        self.require_predictor()
        metrics: Any = (self.folder / "metrics.json").read_json()
        if not isinstance(metrics, dict) or _REQUIRED_METRICS - metrics.keys():
            raise self._make_corrupt_error("metrics.json")
        return metrics  # type: ignore[return-value]

    @cached_property
    def sweep(self) -> list[dict[str, Any]]:
        """A row for each setting and split of the sweep that gave this result. It is empty after a plain run."""
        file = self.folder / "sweep.json"
        if (rows := file.read_json()) is None and file.get_version():
            raise self._make_corrupt_error(file.name)
        return rows or []

    def predictions(self) -> "pa.Table":
        """Read the test images' results.

        Returns
        -------
        pyarrow.Table
            The columns `id`, `label` and `prediction`, and a score for each class.
        """
        if (table := parse_parquet((self.folder / "predictions.parquet").read_bytes())) is None:
            raise self._make_corrupt_error("predictions.parquet")
        return table

    def signatures(self) -> tuple["DaskArray", Array]:
        """Open the stored signatures, without failed images and mirror images.

        Returns
        -------
        signatures : dask.array.Array of shape (n_images, n_features)
            Lazy float32 values.
        ids : ndarray of shape (n_images,)
            Each row's id.
        """
        if not (self.store / "zarr.json").get_version():
            raise RequestError(f"the signatures of {self.folder} have been removed: repeat the run's command")
        store = open_finished_store(self.store)
        rows = store.find_rows(OK, BLANK)
        chunk_rows = tuple(np.unique(rows // store.matrix.block_rows, return_counts=True)[1].tolist())
        signatures = from_array(rows[:, None], chunks=(chunk_rows, 1)).map_blocks(
            _read_rows, store.matrix, chunks=(chunk_rows, (store.matrix.n_columns,)), meta=np.empty((0, 0), np.float32)
        )
        return signatures, store.read_column("id")[rows].astype(object)


def _read_rows(indices: Array, matrix: StoredMatrix) -> Array:
    return matrix.read_rows(indices[:, 0])


def load(run: Url, settings: Overrides = None) -> Run | Model:
    """Open a run directory or a copy of a model directory.

    Parameters
    ----------
    run : str or path
        The directory's path or URL.
    settings : mapping or list of str, optional
        Keys that change no signature: `storage.*`, `limits.*`, `function.name`, `network.name` and `network.batch`.

    Returns
    -------
    Run or Model
        A `Run` for a run directory, and otherwise a `Model`.

    Examples
    --------
    >>> import hopool.demo
    >>> photos = hopool.demo.write_patches("photos", per_class=3)
    >>> _ = hopool.run("fast", photos, "runs/a", workers=0, quiet=True)
    >>> hopool.load("runs/a").classes[:2]
    ['brick', 'cat']
    """
    return open_model(run, *split_storage_settings(settings, MODEL_OVERRIDE_KEYS))


def open_model(run: Url | Model, storage: StorageSettings, overrides: dict[str, Any]) -> Model:
    """Open `run` with those of `overrides` that apply to a saved model. A `Model` argument is not modified."""
    if isinstance(run, Model):
        model = object.__new__(type(run))
        vars(model).update(vars(run))
    else:
        model = _open_location(storage.locate_output(run), storage)
    function_name = overrides.get("function", {}).get("name")
    if function_name not in (None, model.job.function.name):
        trained_name = model.job.function.name or "(none)"
        raise RequestError(f"the model was trained with function.name = {trained_name}, not {function_name}")
    model.trusts_function |= function_name is not None
    sections = {key: overrides[key] for key in ("network", "limits", "data", "image") if key in overrides}
    model.job = override_job(model.job, sections)
    return model


def _open_location(location: Location, storage: StorageSettings) -> Model:
    with raise_as_request_error():
        directory = OutputDirectory(location, "run")
        if directory.read_marker() is not None or directory.has_corrupt_marker():
            return Run(location, storage)
        if (location / "model.json").get_version() is None:
            raise RequestError(f"{location} is neither a hopool run nor a model")
        return Model(location, storage)


def get_run_directory(model: Model) -> Location | None:
    return model.folder if isinstance(model, Run) else None
