"""Exports of annotation tools, and the label files of public data sets."""

import csv
import io
import json

import numpy as np
import pytest
from label_samples import list_groups, list_splits, list_tags, load_labels, load_table, map_tags
from PIL import Image
from scipy.io import savemat

from hopool import RequestError
from hopool.data.labels.loading import find_companion_files
from hopool.files import Location
from hopool.methods.classifiers.targets import to_dense_targets

# Every detection file below describes these objects in images of 200 x 100 pixels.
IDS = ["1.png", "2.png"]
OBJECTS = [("1.png", "cat", 20, 10, 100, 50), ("1.png", "no", 100, 50, 200, 100), ("2.png", "cat", 0, 0, 50, 100)]


def format_csv(rows):
    buffer = io.StringIO()
    csv.writer(buffer).writerows(rows)
    return buffer.getvalue()


def format_json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def list_objects(image_id):
    return [item[1:] for item in OBJECTS if item[0] == image_id]


def build_coco(objects=OBJECTS):
    return {
        "images": [{"id": 9 - index, "file_name": name} for index, name in enumerate(IDS)],
        "categories": [{"id": 0, "name": "animals"}, {"id": 7, "name": "cat"}, {"id": 3, "name": "no"}],
        "annotations": [
            {"image_id": 9 - IDS.index(name), "category_id": 7 if label == "cat" else 3, "bbox": [x, y, r - x, b - y]}
            for name, label, x, y, r, b in objects
        ],
    }


def build_cvat():
    box = '<box label="{}" xtl="{}" ytl="{}" xbr="{}" ybr="{}"/>'
    shapes = [
        "".join(box.format(*item) for item in list_objects("1.png")),
        '<polygon label="cat" points="0,0;50,9;9,100"/>',
    ]
    images = [f'<image name="{name}">{text}</image>' for name, text in zip(IDS, shapes, strict=True)]
    return f"<annotations>{''.join(images)}</annotations>"


def list_regions(image_id):
    size = {"original_width": 200, "original_height": 100}
    return [
        (size, {"x": x / 2, "y": y, "width": (r - x) / 2, "height": b - y, "rectanglelabels": [label]})
        for label, x, y, r, b in list_objects(image_id)
    ]


def build_task(image_id, *results, **fields):
    annotations = [{"result": result} | fields for result in results]
    return {"id": 1, "data": {"image": f"/data/upload/4/0a1b2c3d-{image_id}"}, "annotations": annotations}


def build_label_studio_json():
    return [
        build_task(name, [{"from_name": "box", "value": v} | size for size, v in list_regions(name)]) for name in IDS
    ]


def build_label_studio_csv():
    rows = [(2 - i, name, json.dumps([v | size for size, v in list_regions(name)])) for i, name in enumerate(IDS)]
    return format_csv([("id", "image", "box"), *rows])


def build_sagemaker():
    records = []
    for name in IDS:
        boxes = [
            {"class_id": len(label), "left": x, "top": y, "width": r - x, "height": b - y}
            for label, x, y, r, b in list_objects(name)
        ]
        metadata = {"class-map": {"3": "cat", "2": "no"}}
        records.append({"source-ref": f"s3://b/{name}", "job": {"annotations": boxes}, "job-metadata": metadata})
    return format_json_lines(records)


def build_vertex_json():
    records = []
    for name in IDS:
        boxes = [
            {"displayName": label, "xMin": x / 200, "yMin": y / 100, "xMax": r / 200, "yMax": b / 100}
            for label, x, y, r, b in list_objects(name)
        ]
        records.append({"imageGcsUri": f"gs://b/{name}", "boundingBoxAnnotations": boxes})
    return format_json_lines(records)


def build_yolo():
    line = "{} {} {} {} {}\n".format
    files = {"data.yaml": "names: [no, cat]"}
    for name in IDS:
        boxes = [(label == "cat", x + r, y + b, r - x, b - y) for label, x, y, r, b in list_objects(name)]
        files[name.replace("png", "txt")] = "".join(
            line(+i, x / 400, y / 200, w / 200, h / 100) for i, x, y, w, h in boxes
        )
    return files


def build_hugging_face():
    records = []
    for name in IDS:
        boxes = [[x, y, r - x, b - y] for _, x, y, r, b in list_objects(name)]
        records.append(
            {"file_name": name, "objects": {"bbox": boxes, "categories": [o[0] for o in list_objects(name)]}}
        )
    return format_json_lines(records)


DETECTION_FILES = {
    "coco": {"coco.json": build_coco()},
    "cvat": {"cvat.xml": build_cvat()},
    "label_studio_json": {"export.json": build_label_studio_json()},
    "label_studio_csv": {"export.csv": build_label_studio_csv()},
    "sagemaker": {"output.manifest": build_sagemaker()},
    "vertex_json": {"import.jsonl": build_vertex_json()},
    "vertex_csv": {
        "import.csv": format_csv(
            ("UNASSIGNED", f"gs://b/{name}", label, x / 200, y / 100, "", "", r / 200, b / 100, "", "")
            for name, label, x, y, r, b in OBJECTS
        )
    },
    "yolo": build_yolo(),
    "hugging_face": {"metadata.jsonl": build_hugging_face()},
    "roboflow_csv": {"_annotations.csv": format_csv([("filename", "class", "xmin", "ymin", "xmax", "ymax"), *OBJECTS])},
    "open_images": {
        "bbox.csv": "ImageID,Source,LabelName,Confidence,XMin,XMax,YMin,YMax\n"
        + format_csv(
            (name[0], "x", label, 1, x / 200, r / 200, y / 100, b / 100) for name, label, x, y, r, b in OBJECTS
        )
    },
}


@pytest.mark.parametrize("files", DETECTION_FILES.values(), ids=DETECTION_FILES)
def test_detection_formats_give_tags_or_boxes(tmp_path, files):
    Image.new("L", (200, 100)).save(tmp_path / "1.png")
    exif = Image.Exif()
    exif[0x0112] = 6  # stored on its side
    Image.new("L", (100, 200)).save(tmp_path / "2.png", exif=exif)
    labels = load_labels(tmp_path, IDS, files, labels=next(iter(files)))
    assert (list_tags(labels), labels.boxes, list_splits(labels)) == (["cat;no", "cat"], None, None)
    labels = load_labels(tmp_path, IDS, labels=next(iter(files)), boxes=True)
    rows = zip(labels.images, list_tags(labels), labels.boxes.tolist(), strict=True)
    assert [(IDS[image], label, *box) for image, label, box in rows] == OBJECTS
    assert not labels.multi_label


def test_coco_files_are_found_and_give_the_split(tmp_path):
    ids = ["train2017/1.png", "train2017/2.png", "val2017/1.png"]
    files = {f"annotations/instances_{name}2017.json": build_coco(OBJECTS[:1]) for name in ("train", "val")}
    files["annotations/instances_val2017.json"]["images"].pop()
    files["annotations/captions_val2017.json"] = {}
    for settings in ({}, {"labels": "annotations"}):
        labels = load_labels(tmp_path, ids, files, **settings)
        assert (list_tags(labels), list_splits(labels)) == (["cat", "", "cat"], ["train", "train", "val"])


def test_malformed_export_names_the_format(tmp_path):
    with pytest.raises(RequestError, match="not valid COCO: '7' is missing"):
        load_table(tmp_path, IDS, build_coco() | {"categories": []}, "coco.json")
    with pytest.raises(RequestError, match="empty class name"):
        load_table(tmp_path, IDS, build_coco(OBJECTS[:1]) | {"categories": [{"id": 7, "name": None}]}, "coco.json")


def test_cvat_image_without_a_tag_is_unlabelled(tmp_path):
    text = (
        '<annotations><image name="1.png" subset="Train"><tag label="a, b"/></image><image name="2.png"/></annotations>'
    )
    labels = load_labels(tmp_path, IDS, {"annotations.xml": text})
    assert (map_tags(labels, IDS), list_splits(labels)) == ({"1.png": "a, b"}, ["train"])


def test_label_studio_drops_skipped_and_disputed_tasks(tmp_path):
    def choose(label, control="kind"):
        return [{"from_name": control, "value": {"choices": [label]}}]

    ids = [*IDS, "3.png", "4.png"]
    tasks = [build_task("1.png", choose("a"), choose("a")), build_task("2.png", choose("a"), choose("b"))]
    tasks += [build_task("3.png", choose("b"), was_cancelled=True), build_task("4.png")]
    assert map_tags(load_table(tmp_path, ids, tasks, "t.json"), ids) == {"1.png": "a"}
    tasks.append(build_task("4.png", choose("good", "quality")))
    with pytest.raises(RequestError, match=r"data\.label_column.*'kind', 'quality'"):
        load_table(tmp_path, ids, tasks, "t.json")
    assert map_tags(load_table(tmp_path, ids, tasks, "t.json", label_column="quality"), ids) == {"4.png": "good"}


def test_label_studio_csv_needs_no_settings(tmp_path):
    rows = [("annotation_id", "annotator", "id", "image", "kind", "lead_time")]
    rows += [
        (5, 1, 1, "/data/local-files/?d=x%20y/2.png", "a", 0.5),
        (6, 1, 2, "/data/upload/1/0a1b2c3d-1.png", "b", 2),
    ]
    assert list_tags(load_table(tmp_path, IDS, format_csv(rows))) == ["b", "a"]


def test_sagemaker_classes_and_failures(tmp_path):
    records = [
        {"source-ref": "s3://b/1.png", "job": 0, "job-metadata": {"class-name": "cat"}},
        {"source-ref": "s3://b/2.png", "job-metadata": {"failure-reason": "expired"}},
        {"source-ref": "s3://b/3.png", "job": [0, 4], "job-metadata": {"class-map": {"0": "cat", "4": "dog"}}},
    ]
    labels = load_table(tmp_path, [*IDS, "3.png"], format_json_lines(records), "t.manifest")
    assert (labels.images.tolist(), list_tags(labels)) == ([0, 2], ["cat", "cat;dog"])


def test_vertex_csv_has_a_cell_for_each_label(tmp_path):
    labels = load_table(tmp_path, [*IDS, "3.png"], "test,gs://b/1.png,a\ngs://b/2.png,a,b\nTRAINING,gs://b/3.png\n")
    assert (list_tags(labels), list_splits(labels)) == (["a", "a;b"], ["test", "train"])


@pytest.mark.parametrize(
    "config",
    [
        "train: ../a/images\nval: /content/set/b/images\ntest: c/images\nnames: {0: cat, 1: dog}",
        "train: [a/images]\nval: val.txt\ntest:\nnames:\n- cat\n- dog",
    ],
)
def test_yolo_splits_backgrounds_and_unlabelled_directories(tmp_path, config):
    ids = ["a/images/1.png", "a/images/2.png", "a/images/3.png", "b/images/1.png", "c/images/1.png"]
    files = {"a/labels/1.txt": "1 .5 .5 1 1", "a/labels/2.txt": "", "b/labels/1.txt": "0 0 0 1 0 1 1\n"}
    labels = load_labels(tmp_path, ids, files | {"data.yaml": config, "val.txt": "./b/images/1.png\n"})
    assert (list_tags(labels), list_splits(labels)) == (["dog", "", "", "cat"], ["train"] * 3 + ["val"])


@pytest.mark.parametrize(
    ("name", "template"),
    [
        ("_classes.csv", "filename, a, b\n1.png, {0}, {1}\n"),
        ("metadata.csv", "file_name,label,text\n1.png,{2},a photograph\n"),
        ("metadata.jsonl", '{{"file_name": "1.png", "species": "{2}", "text": "a photograph"}}\n'),
    ],
)
def test_label_file_in_each_split_directory_is_found(tmp_path, name, template):
    files = {f"set/test/{name}": template.format(1, 0, "a"), f"set/train/{name}": template.format(0, 1, "b")}
    labels = load_labels(tmp_path, ["set/test/1.png", "set/train/1.png"], files)
    assert (list_tags(labels), list_splits(labels)) == (["a", "b"], ["test", "train"])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("file_name,text\ncat/1.png,a cat\n", ["cat", "cat", "dog"]),
        ("file_name,label\ncat/1.png,0\ndog/3.png,1\n", ["cat", "cat", "dog"]),
        ("class,description\ncat,small\n", ["cat", "cat", "dog"]),
        ('"unclosed', ["cat", "cat", "dog"]),
        ("file_name,label\ncat/1.png,ill\ncat/2.png,well\ndog/3.png,ill\n", ["ill", "well", "ill"]),
    ],
)
def test_metadata_replaces_class_directories_only_with_other_labels(tmp_path, text, expected):
    ids = ["cat/1.png", "cat/2.png", "dog/3.png"]
    assert list_tags(load_labels(tmp_path, ids, {"metadata.csv": text})) == expected
    assert list_tags(load_labels(tmp_path, ids, labels="none")) == ["cat", "cat", "dog"]


def test_open_images_unverified_tags_are_unknown(tmp_path):
    text = "ImageID,Source,LabelName,Confidence\n1,v,/m/a,1\n1,v,/m/b,0.0E+00\n2,v,/m/b,1\n"
    assert to_dense_targets(load_table(tmp_path, IDS, text).matrix).tolist() == [[1, -1], [0, 1]]
    assert to_dense_targets(load_table(tmp_path, IDS, text, blank="negative").matrix).tolist() == [[1, -1], [-1, 1]]


def test_chexpert_uncertain_findings_are_unknown_and_patients_are_groups(tmp_path):
    ids = [f"train/patient{patient}/study{study}/view1.jpg" for patient, study in ("11", "12", "21")]
    rows = [
        f"CheXpert/{name},Frontal,AP,{cells}\n"
        for name, cells in zip(ids, ("1.0,-1.0", "-1.0,1.0", "0.0,"), strict=True)
    ]
    labels = load_table(tmp_path, ids, "Path,Frontal/Lateral,AP/PA,Edema,Fracture\n" + "".join(rows), blank="negative")
    assert (to_dense_targets(labels.matrix).tolist(), list_groups(labels)) == ([[1, 0], [0, 1], [-1, -1]], [0, 0, 1])


def test_celeba_lists_give_the_split_and_the_people(tmp_path):
    files = {"Anno/list_attr_celeba.txt": "2\nBald Young \n1.png  1 -1\n2.png -1  1\n"}
    files |= {"Anno/identity_CelebA.txt": "1.png 80\n2.png 80\n", "Eval/list_eval_partition.txt": "1.png 0\n2.png 2\n"}
    labels = load_labels(tmp_path, IDS, files, labels="Anno/list_attr_celeba.txt")
    assert (list_tags(labels), list_splits(labels)) == (["Bald", "Young"], ["train", "test"])
    assert list_groups(labels) == [0, 0]
    companions = find_companion_files(Location.parse(tmp_path / "Anno/list_attr_celeba.txt"))
    assert [file.name for file in companions] == ["list_eval_partition.txt", "identity_CelebA.txt"]


@pytest.mark.parametrize(
    ("directory", "stem", "expected"),
    [("VOC2007", "000001", "11-point"), ("VOC2012", "2008_000001", "area"), ("copy", "2011_000001", "area")],
)
def test_voc_year_selects_the_average_precision(tmp_path, directory, stem, expected):
    files = {f"{directory}/ImageSets/Main/{name}_train.txt": f"{stem} {flag}\n" for name, flag in (("a", 1), ("b", 0))}
    assert load_labels(tmp_path, [f"{directory}/JPEGImages/{stem}.jpg"], files).ap == expected


def test_voc_actions_label_boxes(tmp_path):
    lists = {
        "ride_train": "a  1  1\na  2 -1\n",
        "run_train": "a  1 -1\na  2  1\n",
        "train": "a\n",
        "run_test": "b 1 0\n",
    }
    files = {f"ImageSets/Action/{name}.txt": text for name, text in lists.items()}
    box = "<object><bndbox><xmin>{}</xmin><ymin>1</ymin><xmax>30</xmax><ymax>40</ymax></bndbox></object>"
    files |= {f"Annotations/{name}.xml": f"<annotation>{box.format(1)}{box.format(11)}</annotation>" for name in "ab"}
    ids = ["JPEGImages/a.jpg", "JPEGImages/b.jpg", "SegmentationClass/a.png"]
    labels = load_labels(tmp_path, ids, files, labels="ImageSets/Action")
    assert (labels.boxes.tolist(), labels.multi_label) == ([[0, 0, 30, 40], [10, 0, 30, 40]], False)
    assert (labels.classes, to_dense_targets(labels.matrix).tolist()) == (["ride", "run"], [[1, -1], [-1, 1]])


def test_flowers_has_its_published_split(tmp_path):
    savemat(tmp_path / "imagelabels.mat", {"labels": np.uint8([[77, 77, 2]])})
    savemat(tmp_path / "setid.mat", {"trnid": [[3]], "valid": [[1]], "tstid": [[2]]})
    labels = load_labels(tmp_path, [f"jpg/image_0000{number}.jpg" for number in (1, 2, 3)])
    assert (list_tags(labels), list_splits(labels)) == (["77", "77", "2"], ["val", "test", "train"])


@pytest.mark.parametrize(
    ("ids", "files", "test_split"),
    [
        (
            ["images/red_fox_1.jpg", "images/Owl_2.jpg", "annotations/trimaps/Owl_2.png"],
            {"annotations/trainval.txt": "red_fox_1 1 1 1\n", "annotations/test.txt": "Owl_2 2 2 1\n"},
            "test",
        ),
        (
            ["images/red_fox/a.jpg", "images/Owl/b.jpg"],
            {
                "images.txt": "1 red_fox/a.jpg\n2 Owl/b.jpg\n",
                "train_test_split.txt": "1 1\n2 0\n",
                "classes.txt": "1 a",
            },
            "test",
        ),
        (
            ["train/red_fox/images/a.JPEG", "val/images/b.JPEG", "test/images/c.JPEG"],
            {"val/val_annotations.txt": "b.JPEG\tOwl\t0\t0\t9\t9\n"},
            "val",
        ),
    ],
    ids=["pets", "cub", "tiny_imagenet"],
)
def test_public_data_sets_have_their_published_split(tmp_path, ids, files, test_split):
    labels = load_labels(tmp_path, ids, files)
    assert (list_tags(labels), list_splits(labels)) == (["red_fox", "Owl"], ["train", test_split])
