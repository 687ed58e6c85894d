"""The commands that examine the collection of a run or an index."""

__lazy_modules__ = [
    "hopool.commands.duplicates",
    "hopool.commands.suggest",
    "hopool.models.inputs",
    "hopool.models.runs",
    "hopool.store.receipts",
]

from typing import Unpack

from hopool.commands.duplicates import DuplicatesCommand
from hopool.commands.suggest import SuggestCommand
from hopool.errors import RequestError
from hopool.execution.dispatch import ExecutionOptions, MaybeNone, dispatch_command
from hopool.job.loading import split_storage_settings
from hopool.job.overrides import Overrides
from hopool.models.inputs import Url
from hopool.models.results import DuplicateCounts, Suggestions
from hopool.models.runs import MODEL_OVERRIDE_KEYS, Run, open_model
from hopool.store.receipts import OutputFile


def duplicates(
    run: Url | Run,
    out: Url = "groups.csv",
    settings: Overrides = None,
    *,
    overwrite: bool = False,
    **options: Unpack[ExecutionOptions],
) -> DuplicateCounts | MaybeNone:
    """Write the `id` and `group` of each image that has a near-duplicate, and a contact sheet beside that table.

    Parameters
    ----------
    run : str, path or Run
        The directory of a run or an index. Every image of its source is compared, labelled or not.
    out : str or path
        A `.csv` or `.parquet` file. The sheet has the same name, with the suffix `.html`.
    settings : mapping or list of str, optional
        As for `load`.
    overwrite : bool
        Replace both files even if this run did not write them.
    **options
        The keywords of `ExecutionOptions`.

    Returns
    -------
    DuplicateCounts

    Examples
    --------
    >>> import hopool.demo
    >>> photos = hopool.demo.write_patches("photos", per_class=3)
    >>> _ = hopool.index("fast", photos, "runs/b", workers=0, quiet=True)
    >>> hopool.duplicates("runs/b", "groups.csv", workers=0, quiet=True)["n_images"]
    48
    """
    opened, output = _open_collection(run, out, settings, overwrite)
    return dispatch_command(DuplicatesCommand(opened, output), options, output.location)


def suggest(
    run: Url | Run,
    count: int = 100,
    out: Url = "labels.csv",
    settings: Overrides = None,
    *,
    random: bool = False,
    overwrite: bool = False,
    **options: Unpack[ExecutionOptions],
) -> Suggestions | MaybeNone:
    """Choose images to label: typical, varied ones at first, and those that the model is unsure of once there is one.

    Parameters
    ----------
    run : str, path or Run
        The directory of an index or a run.
    count : int
        The number of images, up to 2,000.
    out : str or path
        A `.csv` file with the columns `id` and `label`. The page to label the images on is written beside it.
    settings : mapping or list of str, optional
        As for `load`.
    random : bool
        Draw a random sample instead, which `run` then uses as its test set.
    overwrite : bool
        Replace `out` even if it has been edited.
    **options
        The keywords of `ExecutionOptions`.

    Returns
    -------
    Suggestions

    Examples
    --------
    >>> import hopool.demo
    >>> photos = hopool.demo.write_patches("photos", per_class=3)
    >>> _ = hopool.index("fast", photos, "runs/b", workers=0, quiet=True)
    >>> len(hopool.suggest("runs/b", 10, "labels.csv", workers=0, quiet=True)["ids"])
    10
    """
    opened, output = _open_collection(run, out, settings, overwrite)
    return dispatch_command(SuggestCommand(opened, output, count, random), options, output.location)


def _open_collection(run: Url | Run, out: Url, settings: Overrides, overwrite: bool) -> tuple[Run, OutputFile]:
    storage, overrides = split_storage_settings(settings, MODEL_OVERRIDE_KEYS)
    if not isinstance(opened := open_model(run, storage, overrides), Run):
        raise RequestError(f"{opened.location} is a model without its run: give the directory of a run or an index")
    return opened, OutputFile(storage.locate_output(out), opened.folder, overwrite)
