"""Classes, splits and exclusions that come from paths."""

import pytest
from label_samples import list_groups, list_splits, list_tags, load_labels, map_tags

from hopool import RequestError
from hopool.data.labels.loading import NoLabelsError
from hopool.data.sources.catalogue import list_source
from hopool.files import Location


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("all/train/{}", "all/Test/{}"),
        ("seg_train/seg_train/{}", "seg_test/seg_test/{}"),
        ("Training Set/{}", "TestSet/{}"),
        ("train2017/images/{}", "test2017/images/{}"),
        ("images/train/{}/images", "images/test/{}/images"),
        ("train/2020/{}", "test/2021/{}"),
        ("{}/train", "{}/test"),
        ("train.zip/{}", "test.zip/{}"),
        ("x-train-000000.tar/{}", "x-test-000000.tar/{}"),
        ("train/{}.tar", "test/{}.tar"),
    ],
)
def test_split_directories_give_the_split(tmp_path, train, test):
    ids = [f"{template.format(name)}/1.png" for template in (train, test) for name in ("cat", "dog")]
    labels = load_labels(tmp_path, ids)
    assert (list_tags(labels), list_splits(labels)) == (["cat", "dog"] * 2, ["train"] * 2 + ["test"] * 2)
    assert list_splits(load_labels(tmp_path, ids, split_column="none")) is None


def test_classes_are_matched_by_name_across_splits(tmp_path):
    ids = ["test/10/a.png", "test/2/a.png", "train/1/a.png", "train/10/deeper/a.png", "train/2/a.png", "extra/a.png"]
    labels = load_labels(tmp_path, ids)
    assert (labels.classes, list_tags(labels)) == (["1", "2", "10"], ["10", "2", "1", "10", "2"])


@pytest.mark.parametrize(
    ("directories", "classes"),
    [
        (["bus", "test", "train"], None),
        (["bullet_train", "freight_train"], None),
        (["mask", "no_mask"], None),
        (["maps", "photos"], None),
        (["images", "drawings"], None),
        (["00", "01", "02"], None),
        (["n00000011.tar", "n00000022.tar"], ["n00000011", "n00000022"]),
        (["tars/cat.tar", "tars/dog.tar"], ["cat", "dog"]),
        (["0.zip", "1.zip/1"], ["0", "1"]),
        (["cat/a.tar", "cat/b.tar", "dog/c.tar"], ["cat", "cat", "dog"]),
        (["b/bark", "b/brick", "s/sand"], ["bark", "brick", "sand"]),
        (["part1/cat", "part2/cat", "part2/dog"], ["cat", "cat", "dog"]),
        (["cat/batch_1", "cat/batch_2", "dog"], ["cat", "cat", "dog"]),
    ],
)
def test_class_directories_are_recognized(tmp_path, directories, classes):
    labels = load_labels(tmp_path, [f"{name}/1.png" for name in directories])
    assert (list_tags(labels), list_splits(labels), list_groups(labels)) == (classes or directories, None, None)


def test_numbered_classes_of_unequal_size_are_not_shards(tmp_path):
    ids = ["00000/00000_0.ppm", "00000/00001_0.ppm", "00001/00000_0.ppm", "00002/00000_0.ppm"]
    assert load_labels(tmp_path, ids).classes == ["00000", "00001", "00002"]


@pytest.mark.parametrize(
    "ids",
    [
        ["1.png"],
        ["images/1.png"],
        ["train/1.png", "test1/1.png", "pred/1.png"],
        ["train/images/1.png", "valid/images/1.png"],
        ["00000/000000000.jpg", "00000/000000001.jpg", "00001/000010000.jpg"],
        ["0000/a.png", "0001/b.png", "0002/c.png"],
        ["images_001/images/a.png", "images_002/images/b.png"],
        ["shard-0.tar/a.png", "shard-1.tar/b.png"],
        ["pets-a0.tar/a.png", "pets-a1.tar/b.png"],
        ["images/1.png", "masks/1.png"],
    ],
)
def test_splits_and_shards_are_not_classes(tmp_path, ids):
    with pytest.raises(NoLabelsError, match=r"data\.labels.*data\.path_pattern"):
        load_labels(tmp_path, ids)


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{}/x (1).png", "{}/x (1)_mask.png"),
        ("{}/1.png", "{}/1_mask_1.png"),
        ("{}/1.jpg", "{}/1_segmentation.png"),
        ("{}/image_1.jpg", "{}/mask_1.png"),
        ("{}/1.png", "{}/maps/1-map.png"),
        ("{}/images/1.png", "{}/masks/1.png"),
        ("images/{}/1.jpg", "annotations/trimaps/{}/1.png"),
        ("{0}/{0}/1.png", "{0}/{0} GT/1.png"),
    ],
)
def test_masks_are_left_out_and_counted(tmp_path, image, mask):
    ids = [template.format(name) for template in (image, mask) for name in ("cat", "dog")]
    labels = load_labels(tmp_path, ids)
    assert map_tags(labels, ids) == {ids[0]: "cat", ids[1]: "dog"}
    assert labels.summary[-1] == f"left out: 2 masks, such as {ids[2]}"


def test_nested_copy_is_not_a_class(tmp_path):
    ids = ["cells/a/1.png", "cells/b/1.png", "cells/cells/a/1.png", "cells/cells/b/1.png"]
    assert map_tags(load_labels(tmp_path, ids), ids) == {ids[0]: "a", ids[1]: "b"}
    ids = ["a/1.png", "a/2.png", "b/1.png", "b/2.png", "test/a/1.png", "test/b/1.png", "train/a/2.png", "train/b/2.png"]
    assert load_labels(tmp_path, ids).images.tolist() == [4, 5, 6, 7]


def test_path_pattern_gives_labels_groups_and_splits(tmp_path):
    ids = ["train_C1_red_fox.png", "train_C1_owl.png", "Testing_C2_owl.png", "logo.png"]
    labels = load_labels(tmp_path, ids, path_pattern=r"(?P<split>\w+)_(?P<group>C\d+)_(?P<label>.+)\.png")
    assert list_tags(labels) == ["red_fox", "owl", "owl"]
    assert (list_groups(labels), list_splits(labels)) == ([0, 0, 1], ["train", "train", "test"])


def test_path_pattern_combines_with_class_directories(tmp_path):
    ids = ["a/x/C1_1.png", "a/y/C2_1.png", "b/C1_2.png"]
    labels = load_labels(tmp_path, ids, path_pattern=r"(?P<group>C\d+)")
    assert (list_tags(labels), list_groups(labels)) == (["a", "a", "b"], [0, 1, 0])
    with pytest.raises(RequestError, match=r"'group' of data\.path_pattern matches no id"):
        load_labels(tmp_path, ids, path_pattern=r"(?P<group>P\d+)")


def test_column_setting_without_a_table_is_refused(tmp_path):
    with pytest.raises(RequestError, match=r"data\.group_column names a column"):
        load_labels(tmp_path, ["a/1.png", "b/1.png"], group_column="patient")


def test_system_files_are_neither_images_nor_classes(tmp_path):
    names = "a/1.JPG a/._1.jpg a/Thumbs.db .DS_Store __MACOSX/a/1.jpg a/.ipynb_checkpoints/1.png README"
    for name in names.split():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "b").symlink_to("a")
    (tmp_path / "a/loop").symlink_to("..")
    assert list_source(Location.parse(tmp_path)).images["id"].to_pylist() == ["a/1.JPG", "b/1.JPG"]
