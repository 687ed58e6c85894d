"""Groups that the data shows are used, and ambiguous ones are refused with advice that works."""

import hashlib

import pytest
from label_samples import list_groups, list_tags, load_labels, load_table

from hopool import RequestError

IDS = [f"i{index}.jpg" for index in range(8)]
PAIRS = [0, 0, 1, 1, 2, 2, 3, 3]


def load_column(directory, name, cells, **settings):
    rows = [f"{image_id},{'aabb'[index % 4]},{cells[index]}\n" for index, image_id in enumerate(IDS)]
    return load_table(directory, IDS, f"file,label,{name}\n{''.join(rows)}", **settings)


@pytest.mark.parametrize(
    "name", ["patient", "Patient No", "participant_id", "lesion_id", "caseID", "slide", "StudyInstanceUID", "ID_mouse"]
)
def test_id_column_is_the_group(tmp_path, name):
    assert list_groups(load_column(tmp_path, name, [f"K{group}" for group in PAIRS])) == PAIRS


@pytest.mark.parametrize("name", ["house_id", "Probe Nr.", "paciente"])
def test_possible_group_column_is_refused_until_chosen(tmp_path, name):
    cells = [f"K{group}" for group in PAIRS]
    with pytest.raises(RequestError, match=f"data.group_column = {name} "):
        load_column(tmp_path, name, cells)
    assert list_groups(load_column(tmp_path, name, cells, group_column=name)) == PAIRS
    assert list_groups(load_column(tmp_path, name, cells, group_column="none")) is None


@pytest.mark.parametrize(
    ("name", "cells"),
    [("category_id", "11221122"), ("upload_id", "12345678"), ("age", "12312312"), ("lesion", "aabbccdd")],
)
def test_other_columns_are_not_groups(tmp_path, name, cells):
    assert list_groups(load_column(tmp_path, name, cells)) is None


def test_concept_named_person_is_not_a_group(tmp_path):
    assert load_table(tmp_path, IDS, "file,person,mouse\ni0,1,0\ni1,1,1\ni2,0,1\n").classes == ["person", "mouse"]


def test_patient_takes_precedence_and_lesion_fills_its_gaps(tmp_path):
    text = "file,lesion_id,patient_id,dx\ni0,L1,P1,a\ni1,L2,P1,b\ni2,L3,,a\ni3,L3,,a\n"
    assert list_groups(load_table(tmp_path, IDS, text)) == [0, 0, 1, 1]


def test_group_given_only_in_its_first_row_is_refused(tmp_path):
    with pytest.raises(RequestError, match="merged cells"):
        load_column(tmp_path, "patient", ["P1", "", "P2", "", "P3", "", "P4", ""])


def test_group_hash_depends_only_on_the_normalized_name(tmp_path):
    first = load_column(tmp_path, "patient", ["P1", "007", "", "x", "x", "x", "x", "x"]).group_hashes
    second = load_column(tmp_path, "patient", ["7", "\uff50\uff11", "y", "y", "y", "y", "y", "y"]).group_hashes
    assert first[:3].tolist() == [second[1], second[0], 0]
    assert first[0] == int.from_bytes(hashlib.sha256(b"p1").digest()[:8], "little")  # Saved models store it.


@pytest.mark.parametrize("template", ["{label}/K{group}/{index}.png", "{label}/patient_{group}_{index}.png"])
def test_paths_show_groups(tmp_path, template):
    ids = [template.format(label="ab"[index // 4], group=group, index=index) for index, group in enumerate(PAIRS)]
    assert list_groups(load_labels(tmp_path, ids)) == PAIRS
    table = "file,label\n" + "".join(f"{image_id},{image_id[0]}\n" for image_id in ids)
    assert list_groups(load_table(tmp_path, ids, table)) == PAIRS
    assert list_groups(load_labels(tmp_path, ids, group_column="none")) is None


@pytest.mark.parametrize("names", [["ann", "bo", "cy", "di"], ["1", "2", "1", "2"]])
def test_ambiguous_subdirectories_are_refused_until_chosen(tmp_path, names):
    ids = [f"{'ab'[index // 4]}/{names[group]}/{index}.png" for index, group in enumerate(PAIRS)]
    with pytest.raises(RequestError, match=r"data\.group_column = subdirectory.*data\.group_column = none"):
        load_labels(tmp_path, ids)
    grouped = load_labels(tmp_path, ids, group_column="subdirectory")
    assert list_groups(grouped) == [names.index(names[group]) for group in PAIRS]
    ungrouped = load_labels(tmp_path, ids, group_column="none")
    assert (list_tags(ungrouped), list_groups(ungrouped)) == (list("aaaabbbb"), None)


def test_patient_directories_above_the_classes_are_groups(tmp_path):
    labels = load_labels(tmp_path, ["patient1/a/1.png", "patient2/b/1.png", "patient3/a/1.png", "patient3/b/1.png"])
    assert (list_tags(labels), list_groups(labels)) == (list("abab"), [0, 1, 2, 2])
    with pytest.raises(RequestError, match=r"data\.path_pattern"):
        load_labels(tmp_path, ["K1/a/1.png", "K2/b/1.png", "K3/a/1.png"])


def test_subjects_that_are_the_classes_are_not_groups(tmp_path):
    labels = load_labels(tmp_path, [f"subject{group}/{index}.png" for index, group in enumerate(PAIRS)])
    assert (len(labels.classes), list_groups(labels)) == (4, None)


def test_metadata_beside_class_directories_gives_groups(tmp_path):
    ids, files = ["a/1.png", "a/2.png", "b/3.png"], {"metadata.csv": "file_name,patient\na/1.png,P\na/2.png,P\n"}
    labels = load_labels(tmp_path, ids, files)
    assert (list_tags(labels), list_groups(labels)) == (["a", "a", "b"], [0, 0, -1])
