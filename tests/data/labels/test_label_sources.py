"""Labels that are stored with the images: sidecar files, and the columns of a table of paths."""

import json

import pytest
from label_samples import list_groups, list_splits, list_tags

from hopool.data.labels.loading import NoLabelsError, read_labels
from hopool.data.sources.catalogue import list_source
from hopool.files import Location
from hopool.job.settings import DataSettings


def load_source(directory, files, name="", **settings):
    for path, text in files.items():
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        (directory / path).write_text(text)
    data = DataSettings(**settings)
    listing = list_source(Location.parse(directory / name), data=data)
    return read_labels(listing.root, listing.images, data, [])


@pytest.mark.parametrize(
    ("stems", "names", "expected"),
    [
        (["00000/000000000", "00000/000000001", "00001/000010000"], "aba", "aba"),
        (["x/1", "x/2", "y/3"], "aba", "aba"),
        (["x/1", "x/2", "y/3"], "001", "xxy"),
    ],
)
def test_sidecars_give_labels_unless_they_restate_the_directories(tmp_path, stems, names, expected):
    files = {f"{stem}.jpg": "" for stem in stems}
    records = zip(stems, names, "PPQ", strict=True)
    files |= {f"{stem}.json": json.dumps({"label": name, "patient": group}) for stem, name, group in records}
    labels = load_source(tmp_path, files)
    assert (list_tags(labels), list_groups(labels)) == (list(expected), [0, 0, 1])


@pytest.mark.parametrize(("column", "cells", "expected"), [("dx", "ba", "ba"), ("caption", "ba", "xy")])
def test_table_of_paths_gives_its_columns(tmp_path, column, cells, expected):
    text = f"path,{column},patient,split\nx/1.jpg,{cells[0]},P,train\ny/2.jpg,{cells[1]},P,test\n"
    labels = load_source(tmp_path, {"t.csv": text, "x/1.jpg": "", "y/2.jpg": ""}, "t.csv")
    assert (list_tags(labels), list_groups(labels), list_splits(labels)) == (list(expected), [0, 0], ["train", "test"])


def test_hosts_are_not_classes(tmp_path):
    with pytest.raises(NoLabelsError):
        load_source(tmp_path, {"t.csv": "url\nhttp://127.0.0.1:1/1.jpg\nhttp://127.0.0.1:2/2.jpg\n"}, "t.csv")
