"""The commands that apply a saved model to images."""

__lazy_modules__ = [
    "hopool.commands.encode",
    "hopool.commands.evaluate",
    "hopool.commands.predict",
    "hopool.commands.search",
    "hopool.models.inputs",
    "hopool.models.model",
    "hopool.models.runs",
    "pyarrow",
]

from typing import Unpack

import pyarrow as pa

from hopool.api.pages import locate_page
from hopool.commands.encode import EncodeCommand
from hopool.commands.evaluate import EvaluateCommand
from hopool.commands.predict import PredictCommand
from hopool.commands.search import SearchCommand, SearchIndex
from hopool.execution.dispatch import ExecutionOptions, MaybeNone, dispatch_command
from hopool.job.loading import override_job, split_storage_settings
from hopool.job.overrides import Overrides
from hopool.models.inputs import ImageLike, Url
from hopool.models.model import Model
from hopool.models.results import EncodeCounts, Metrics, PredictCounts
from hopool.models.runs import MODEL_OVERRIDE_KEYS, TILING_KEYS, open_model


def predict(
    run: Url | Model,
    source: Url,
    out: Url,
    settings: Overrides = None,
    *,
    probabilities: bool = False,
    novelty: bool = False,
    precision: float | None = None,
    tiles: Url | None = None,
    heat_maps: Url | None = None,
    overwrite: bool = False,
    **options: Unpack[ExecutionOptions],
) -> PredictCounts | MaybeNone:
    """Write each image's `id`, `prediction` and class scores to a table. A second call scores only new images.

    Parameters
    ----------
    run : str, path or Model
        A run directory, a copy of a model directory, or a loaded model.
    source : str or path
        The path or URL of the images.
    out : str or path
        A `.csv` or `.parquet` file.
    settings : mapping or list of str, optional
        As for `load`, and also `image.tile_size`, `image.pyramid_level` and `image.min_tile_contrast`.
    probabilities : bool
        Write probabilities instead of scores.
    novelty : bool
        Append the column `novelty`. Above 1, an image is unlike the training set.
    precision : float, optional
        Leave images undecided that are novel, or too uncertain for the others to have this precision.
    tiles : str or path, optional
        A `.csv` or `.parquet` file for each tile's box and scores.
    heat_maps : str or path, optional
        A directory for a PNG file of each image's tile scores.
    overwrite : bool
        Replace `out` even if this run did not write it.
    **options
        The keywords of `ExecutionOptions`.

    Returns
    -------
    PredictCounts

    Examples
    --------
    >>> import hopool.demo
    >>> photos = hopool.demo.write_patches("photos", per_class=3)
    >>> run = hopool.run("fast", photos, "runs/a", workers=0, quiet=True)
    >>> hopool.predict(run, photos / "test", "scores.csv", quiet=True)["n_images"]
    24
    """
    storage, overrides = split_storage_settings(settings, (*MODEL_OVERRIDE_KEYS, *TILING_KEYS))
    model, file = open_model(run, storage, overrides), storage.locate_output(out)
    tile_outputs = [None if url is None else storage.locate_output(url) for url in (tiles, heat_maps)]
    command = PredictCommand(
        model, storage.locate_source(source), file, probabilities, overwrite, novelty, precision, *tile_outputs
    )
    return dispatch_command(command, options, file, *tile_outputs)


def encode(
    run: Url | Model,
    source: Url,
    out: Url,
    settings: Overrides = None,
    *,
    overwrite: bool = False,
    **options: Unpack[ExecutionOptions],
) -> EncodeCounts | MaybeNone:
    """Bring a Zarr group up to date with the signatures (n_images, n_features) of a source's images.

    Parameters
    ----------
    run : str, path or Model
        A run directory, a copy of a model directory, or a loaded model.
    source : str or path
        The path or URL of the images.
    out : str or path
        The store: new, empty or written by the same encoder.
    settings : mapping or list of str, optional
        As for `load`.
    overwrite : bool
        Allow another source to replace rows, or this one to erase most of them.
    **options
        The keywords of `ExecutionOptions`.

    Returns
    -------
    EncodeCounts

    Examples
    --------
    >>> import hopool.demo
    >>> photos = hopool.demo.write_patches("photos", per_class=3)
    >>> run = hopool.run("fast", photos, "runs/a", workers=0, quiet=True)
    >>> hopool.encode(run, photos / "test", "photos.zarr", quiet=True)["n_images"]
    24
    """
    storage, overrides = split_storage_settings(settings, MODEL_OVERRIDE_KEYS)
    model, store = open_model(run, storage, overrides), storage.locate_output(out)
    return dispatch_command(EncodeCommand(model, storage.locate_source(source), store, overwrite), options)


def evaluate(
    run: Url | Model,
    source: Url,
    settings: Overrides = None,
    **options: Unpack[ExecutionOptions],
) -> Metrics | MaybeNone:
    """Measure a saved model on labelled images, leaving out those that overlap with its training set.

    Parameters
    ----------
    run : str, path or Model
        A run directory, a copy of a model directory, or a loaded model.
    source : str or path
        The path or URL of the labelled images.
    settings : mapping or list of str, optional
        As for `load`, and also `data.*`, `split.*` and `metrics.*`.
    **options
        The keywords of `ExecutionOptions`.

    Returns
    -------
    Metrics

    Examples
    --------
    >>> import hopool.demo
    >>> photos = hopool.demo.write_patches("photos", per_class=3)
    >>> run = hopool.run("fast", photos, "runs/a", workers=0, quiet=True)
    >>> hopool.evaluate(run, photos / "test", quiet=True)["n_test"]
    24
    """
    storage, overrides = split_storage_settings(settings, ("data", "split", "metrics", *MODEL_OVERRIDE_KEYS))
    model = open_model(run, storage, overrides)
    job = override_job(override_job(model.job, {"split": None}), overrides)
    return dispatch_command(EvaluateCommand(model, storage.locate_source(source), job), options)


def search(
    store: Url,
    image: ImageLike,
    count: int = 20,
    settings: Overrides = None,
    *,
    run: Url | Model | None = None,
    sheet: Url | None = None,
    **options: Unpack[ExecutionOptions],
) -> pa.Table | MaybeNone:
    """Find the stored images that are most similar to `image`.

    Parameters
    ----------
    store : str or path
        A store that `encode` wrote, or a run directory.
    image : str, path, bytes, Pillow image or ndarray of shape (height, width) or (height, width, bands)
        The query.
    count : int
        The number of results.
    settings : mapping or list of str, optional
        As for `load`.
    run : str, path or Model, optional
        The run that wrote the store, if it has moved.
    sheet : str or path, optional
        An HTML file to write a contact sheet to.
    **options
        The keywords of `ExecutionOptions`.

    Returns
    -------
    pyarrow.Table
        The columns `id` and `similarity` (the cosine), most similar first.

    Examples
    --------
    >>> import hopool.demo
    >>> photos = hopool.demo.write_patches("photos", per_class=3)
    >>> run = hopool.run("fast", photos, "runs/a", workers=0, quiet=True)
    >>> hopool.search("runs/a", photos / "test/cat/000.png", count=1, quiet=True)["id"].to_pylist()
    ['test/cat/000.png']
    """
    storage, overrides = split_storage_settings(settings, MODEL_OVERRIDE_KEYS)
    index = SearchIndex.from_location(storage.locate_output(store), storage)
    model, page = open_model(run or index.model_url, storage, overrides), locate_page(sheet, storage, "contact sheet")
    return dispatch_command(SearchCommand(index, model, image, count, page), options, page)
