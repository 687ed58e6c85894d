"""Tables as people and their tools save them: the text, the join, the columns and the cells."""

import csv
import io
import json
import unicodedata

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from label_samples import list_groups, list_splits, list_tags, load_labels, load_table, map_tags

from hopool import RequestError
from hopool.methods.classifiers.targets import to_dense_targets

IDS = ["000123.jpg", "a/x.1.JPG", "b/café #1?[*.png", "b/y.tif"]
ROWS = [["000123.jpg", "NA"], ["a/x.1.JPG", "cat"], ["b/café #1?[*.png", "cat"]]
CLEAN = "file,label\n" + "".join(f"{name},{label}\n" for name, label in ROWS)
NUMBERED_IDS = [f"{number}.jpg" for number in range(1, 10)]


def load_cells(directory, cells, **settings):
    """Read a table that gives `cells` to the first images of NUMBERED_IDS."""
    buffer = io.StringIO()
    csv.writer(buffer).writerows([("file", "label"), *zip(NUMBERED_IDS, cells, strict=False)])
    return load_table(directory, NUMBERED_IDS, buffer.getvalue(), **settings)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeffLabels, March 2024;\r\n;\r\n" + CLEAN.replace(",", ";").replace("\n", "\r\n;\r\n").replace("/", "\\"),
        "sep=,\n" + CLEAN.replace(",", " , "),
        "Labels, second batch\n\n" + CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t").upper().replace("\tCAT", "\tcat"),
        CLEAN.replace("png,cat", "png,Cat").replace("x.1.JPG,cat", "x.1.JPG,cat\na/x.1.JPG,cat"),
        CLEAN + "b/café #1?[*.png,cat.\na/x.1.JPG,\uff43\uff41\uff54\n",
        CLEAN.partition("\n")[2],
        CLEAN + CLEAN,
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("000123.jpg", "123").replace(".JPG", "").replace("b/", ""),
        CLEAN.replace("a/", "C:\\photos\\a\\").replace("b/", "./b/"),
        unicodedata.normalize("NFD", CLEAN),
        "label,n,picture\n" + "".join(f'"{label}",{i},"{name}"\n' for i, (name, label) in enumerate(ROWS)),
        CLEAN + "b/y.tif,\n",
        CLEAN.replace("b/café #1?[*", "https://host/b/caf%C3%A9%20%231%3F%5B%2A").replace(".png", ".png?size=2"),
        ",file,kind\n" + "".join(f"{i},{name},{label}\n" for i, (name, label) in enumerate(ROWS)),
        '"file" "kind"\n' + "".join(f'"{i}" "{name}" "{label}"\n' for i, (name, label) in enumerate(ROWS)),
        '"","kind"\n' + "".join(f'"{name}","{label}"\n' for name, label in ROWS) + '"b/y.tif",NA\n',
    ],
)
def test_table_variants_give_the_same_labels(tmp_path, text):
    assert map_tags(load_table(tmp_path, IDS, text), IDS) == dict(ROWS)


def test_excel_parquet_and_json_give_the_same_labels(tmp_path):
    workbook = openpyxl.Workbook()
    for row in [["Our labels"], [], ["Image Name", "Class"], [123, "NA"], [], *ROWS[1:]]:
        workbook.active.append(row)
    workbook.create_sheet("empty")
    workbook.save(tmp_path / "a.xlsx")
    records = [{"file": name, "label": [label]} for name, label in ROWS]
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet")
    files = {"a.jsonl": "\n\n".join(map(json.dumps, records)), "array.json": records, "mapping.json": dict(ROWS)}
    for name in ("a.xlsx", "a.parquet", *files):
        assert map_tags(load_labels(tmp_path, IDS, files, labels=name), IDS) == dict(ROWS)
    assert map_tags(load_table(tmp_path, IDS, CLEAN.encode("utf-16"), encoding="utf-16"), IDS) == dict(ROWS)


def test_merged_cells_apply_to_each_row(tmp_path):
    workbook = openpyxl.Workbook()
    for row in [["Title"], ["file", "patient", "label"], [1, "P1", "a"], [2], [3, "P2", "b"], [4]]:
        workbook.active.append(row)
    for cells in ("A1:C1", "B3:B4", "C3:C4", "B5:B6", "C5:C6"):
        workbook.active.merge_cells(cells)
    workbook.save(tmp_path / "t.xlsx")
    labels = load_labels(tmp_path, NUMBERED_IDS, labels="t.xlsx")
    assert (list_tags(labels), list_groups(labels)) == (["a", "a", "b", "b"], [0, 0, 1, 1])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("p 0\nq 1\nr 1\n", {"p.jpg": "0", "q.jpg": "1", "r.jpg": "1"}),
        ("# name class\np,cat\nq,dog\nr,dog\n", {"p.jpg": "cat", "q.jpg": "dog", "r.jpg": "dog"}),
        ("p.jpg  dry grass\nmy dir/s (1).jpg sand\n", {"p.jpg": "dry grass", "my dir/s (1).jpg": "sand"}),
        ("file label\np.jpg dry grass\nq.jpg wet sand\n", {"p.jpg": "dry grass", "q.jpg": "wet sand"}),
        ("cat p.jpg\ndog q.jpg\n", {"p.jpg": "cat", "q.jpg": "dog"}),
        ("p.jpg cat train\nq.jpg dog test\n", {"p.jpg": "cat", "q.jpg": "dog"}),
        ("2\nsea sky \np.jpg -1  1\nq.jpg  1  1\n", {"p.jpg": "sky", "q.jpg": "sea;sky"}),
    ],
)
def test_lists_are_read_from_their_first_line(tmp_path, text, expected):
    ids = ["p.jpg", "q.jpg", "r.jpg", "my dir/s (1).jpg"]
    assert map_tags(load_table(tmp_path, ids, text, "list.txt"), ids) == expected


@pytest.mark.parametrize(
    "header", ["id,picture,label", "id,url,label", ",file,label", "id,image_id,label", "index,photo,label"]
)
def test_row_numbers_do_not_name_images(tmp_path, header):
    suffix = "" if "image_id" in header else ".jpg"
    text = f"{header}\n1,3{suffix},c\n2,1{suffix},a\n3,2{suffix},b\n"
    assert list_tags(load_table(tmp_path, NUMBERED_IDS, text)) == ["a", "b", "c"]


@pytest.mark.parametrize("text", ["id,image,label\n1,x.jpg,a\n2,y.jpg,b\n", "left,right,label\n1.jpg,2.jpg,a\n"])
def test_columns_that_name_different_images_are_refused(tmp_path, text):
    with pytest.raises(RequestError, match=r"data\.id_column"):
        load_table(tmp_path, NUMBERED_IDS, text)


def test_name_that_matches_two_images_is_refused(tmp_path):
    with pytest.raises(RequestError, match=r"line 2 of t\.csv: '1\.jpg' matches several"):
        load_table(tmp_path, ["a/1.jpg", "b/1.jpg"], "file,label\n1.jpg,cat\n")


def test_ambiguous_name_means_the_image_in_its_split_and_no_mask(tmp_path):
    ids = ["test/1.jpg", "train/1.jpg", "train/masks/1.png"]
    assert map_tags(load_table(tmp_path, ids, "id,label\n1,a\n", "train.csv"), ids) == {"train/1.jpg": "a"}
    assert list_tags(load_table(tmp_path, ids, "id,label,split\n1,a,train\n1,b,test\n")) == ["b", "a"]


def test_rows_of_another_directory_do_not_label_the_source(tmp_path):
    text = "file,label\nday/1.jpg,a\nnight/1.jpg,b\nnight/2.jpg,b\n"
    assert list_tags(load_table(tmp_path / "day", NUMBERED_IDS, text, multi_label=True)) == ["a"]
    with pytest.raises(RequestError, match=r"all match the image '1\.jpg'"):
        load_table(tmp_path / "other", NUMBERED_IDS, text)


def test_directory_of_split_files_gives_the_split(tmp_path):
    files = {"lists/train.txt": "1.jpg a\n2.jpg b\n", "lists/test.txt": "3.jpg a\n", "lists/README": ""}
    assert list_splits(load_labels(tmp_path, NUMBERED_IDS, files, labels="lists")) == ["train", "train", "test"]


def test_summary_and_notes_count_the_join(tmp_path):
    labels = load_table(tmp_path, IDS, CLEAN + "\nc/y.tif,cat\nb/y.tif,cat\nb/y.tif,NA\n")
    assert map_tags(labels, IDS) == dict(ROWS)
    assert labels.summary == (
        "4 images: 3 labelled, in 2 classes, from column 'label' of t.csv",
        "no groups; no given split",
        "left out: 1 of 4 images have no label; 1 rows match no image",
    )
    assert labels.notes == (
        "t.csv: 5 rows match an image",
        "1 rows match no image (lines 6)",
        "2 rows conflict and are left out (lines 7, 8)",
    )


def test_groups_splits_and_boxes_are_read(tmp_path):
    text = "file,Patient ID,Set,diagnosis,l,t,r,b\n000123,P1,Training,a,0,0,9,9\n"
    text += "000123,p1,TEST,b,1,2,8.4,7.0E+00\ny,,val,a,0,0,5,5\n"
    labels = load_table(tmp_path, IDS, text, box_columns="l,t,r,b")
    assert labels.boxes.tolist() == [[1, 2, 8, 7], [0, 0, 9, 9], [0, 0, 5, 5]]
    assert (list_groups(labels), list_splits(labels)) == ([0, 0, -1], ["test", "train", "val"])


@pytest.mark.parametrize(
    ("text", "data"),
    [
        ("id,tags\n000123,sky;sea\nx.1,sea\n", {}),
        ("gs://b/000123.jpg,sky;sea\ngs://b/a/x.1.JPG,sea\n", {}),
        ("id;tags\n000123;sky, sea\nx.1;sea\n", {}),
        ("id,tags\n000123,\"['sky', 'sea']\"\nx.1,['sea']\n", {}),
        ('id,tags\n000123,"c(""sky"", ""sea"")"\nx.1,sea\n', {}),
        ("id,tags\n000123,sky sea\nx.1,sea\n", {"label_separator": " "}),
        ("id,tag\n000123,sky\nx.1,sea\n000123,sea\n", {"multi_label": True}),
        ("id,sea,sky\n000123,1,yes\nx.1,TRUE,0\n", {}),
        ("Unnamed: 0,id,sea,sky\n0,000123,1,1\n1,x.1,1.0,0\n", {}),
        ("id,sea,sky\n000123,x,x\nx.1,x,\n", {"blank": "negative"}),
    ],
)
def test_multi_label_forms_give_the_same_matrix(tmp_path, text, data):
    labels = load_table(tmp_path, IDS, text, **data)
    assert (labels.multi_label, labels.classes) == (True, ["sea", "sky"])
    assert to_dense_targets(labels.matrix).tolist() == [[1, 1], [1, -1]]


@pytest.mark.parametrize(
    ("cells", "data", "expected"),
    [
        (["1", "1.0", "2.0"], {}, ["1", "1", "2"]),
        (["1.0", "2.0"], {}, ["1.0", "2.0"]),
        (["0", "NA", "1", "nan", "#REF!"], {}, ["0", "1"]),
        (["a", "#N/A", "<NA>", "None"], {}, ["a", "None"]),
        (["0", "-1", "1", "2"], {}, ["0", "1", "2"]),
        (["-1", "1"], {}, ["-1", "1"]),
        (["-1", "0", "1"], {"unknown_labels": "none"}, ["-1", "0", "1"]),
        (["-1.0", "0", "1"], {"unknown_labels": "-1"}, ["0", "1"]),
        (["[0, 1, 0]", "[1, 0, 1]"], {}, ["1", "0;2"]),
        (["[0. 1.]", "[1. 0.]"], {}, ["1", "0"]),
        (["0 0 1", "1 0 0"], {}, ["2", "0"]),
        (["[0, 1]", "[1]"], {}, ["0;1", "1"]),
        (["1,2", "1", "2"], {}, ["1;2", "1", "2"]),
        (["0.5", "1,25"], {"task": "classification"}, ["0.5", "1,25"]),
        (["red\noak", "red oak", "oak"], {}, ["red oak", "red oak", "oak"]),
        (["sky\nsea", "sky", "sea"], {}, ["sea;sky", "sky", "sea"]),
        (["sky sea", "sky", "sea"], {"multi_label": True}, ["sea;sky", "sky", "sea"]),
        (["red oak", "oak", "red pine"], {}, ["red oak", "oak", "red pine"]),
    ],
)
def test_label_cells_are_interpreted(tmp_path, cells, data, expected):
    assert list_tags(load_cells(tmp_path, cells, **data)) == expected


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["18.37", "2", "NA"], "data.task = classification"),
        (["18,37", "18", "2,5"], "data.task = classification"),
        (["[0.2, 0.8]", "[0.9, 0.1]"], "decimal numbers"),
        (["-1", "0", "1"], "data.unknown_labels = -1"),
        (["cat", "nan"], "data.unknown_labels = nan"),
        (["sky sea", "sky", "sea"], "data.label_separator"),
        (["16 0", "7 1 0"], "data.label_separator"),
        (["red\noak", "oak"], "data.multi_label"),
        (["tumour, 1", "tumour, 2"], "data.multi_label"),
        (["cat;tame", "dog;tame"], "'cat;tame' may be one name"),
        (["A", "a"], "data.match_case"),
        (['{"kind": "cat"}'], "is a JSON object"),
    ],
)
def test_ambiguous_label_cells_are_refused(tmp_path, cells, message):
    with pytest.raises(RequestError, match=message):
        load_cells(tmp_path, cells)


@pytest.mark.parametrize(
    ("text", "data"),
    [
        ("1,1,,0\n2,0,1,0\n3,?,,\n4,0,0,1\n", {}),
        ("1,1,0,-1\n2,-1,1,-1\n3,0,0,0\n4,-1,-1,1\n", {}),
        ("1,1,-1,0\n2,0,1,0\n4,0,0,1\n", {}),
        ("1,1,-1,0\n2,0,1,0\n3,-1,-1,-1\n4,0,0,1\n", {"unknown_labels": "-1"}),
    ],
)
def test_unknown_flags_are_not_negative(tmp_path, text, data):
    labels = load_table(tmp_path, NUMBERED_IDS, f"id,a,b,c\n{text}", **data)
    assert to_dense_targets(labels.matrix).tolist() == [[1, 0, -1], [-1, 1, -1], [-1, -1, 1]]


@pytest.mark.parametrize(
    ("content", "data", "message"),
    [
        (CLEAN.encode("cp1252"), {}, "not utf-8 text.*data.encoding"),
        ("", {}, "is empty"),
        ("file,label\n", {}, "needs rows"),
        (CLEAN, {"label_column": "kind"}, "data.label_column = 'kind', but .* 'label'"),
        (CLEAN, {"boxes": True}, "has no boxes"),
        ("file,label\nother.jpg,cat\n", {}, "no row of t.csv matches"),
        (CLEAN + "y,cat,dog\n", {}, "line 5 of t.csv has 3 cells"),
        ("file,label\nb/y.tif,cat,dog\n", {}, "line 2 of t.csv has 3 cells"),
        (CLEAN + 'y,"cat\n', {}, "unclosed quote"),
        ("file,colour,size\ny,red,big\n", {}, "set data.label_column"),
        ("file,label,label\ny,a,b\n", {}, "two columns named"),
        ("file,a,b\ny,x,\n123,,x\n", {}, "data.blank"),
        ("file,a,b\ny,1,0\n123,-1,1\n", {}, "data.unknown_labels"),
        ("file,a,b\ny,1,0\n123,maybe,1\n", {"concept_columns": "a,b"}, "line 3: a is 'maybe'"),
        ("file,label,l,t,r,b\ny,a,5,5,2,9\n", {"box_columns": "l,t,r,b"}, "line 2: the box is empty"),
        ("file,label,l,t,r,b\ny,a,0.1,0.2,0.8,0.9\n", {"box_columns": "l,t,r,b"}, "in pixels"),
        ('file,label,l,t,r,b\ny,a,0,0,"1,200",9\n', {"box_columns": "l,t,r,b"}, "r is '1,200'"),
        ("file,patient\ny,P1\n", {}, "set data.label_column"),
    ],
)
def test_errors_name_the_cause(tmp_path, content, data, message):
    with pytest.raises(RequestError, match=message):
        load_table(tmp_path, IDS, content, **data)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    order=st.permutations(range(9)),
    names=st.lists(st.sampled_from(["cat", "red oak", "é", '5" disk']), min_size=9, max_size=9),
    delimiter=st.sampled_from(",;\t|"),
    has_header=st.booleans(),
)
def test_row_order_and_dialect_do_not_change_labels(tmp_path_factory, order, names, delimiter, has_header):
    buffer, rows = io.StringIO(), [(NUMBERED_IDS[index], names[index]) for index in order]
    csv.writer(buffer, delimiter=delimiter).writerows([("image", "class"), *rows] if has_header else rows)
    assert list_tags(load_table(tmp_path_factory.mktemp("table"), NUMBERED_IDS, buffer.getvalue())) == names
