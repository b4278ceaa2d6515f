import json
import shutil
from pathlib import Path

import pytest

from onnx_classify.errors import ConfigError
from onnx_classify.tools.evaluation.layouts import read_labelled, read_photos
from onnx_classify.tools.training.training_set import prepare


def lay_out(folder, files):
    for entry in files:
        name, text = (entry, "") if isinstance(entry, str) else entry
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes((text if isinstance(text, str) else json.dumps(text)).encode())
    return folder


def task(image, choice):
    return {"data": {"image": image}, "annotations": [{"result": [{"value": {"choices": [choice]}}]}]}


COCO = {
    "images": [{"id": 1, "file_name": "1.jpg"}, {"id": 2, "file_name": "2.jpg"}],
    "annotations": [{"image_id": 1, "category_id": 7}, {"image_id": 2, "category_id": 8}],
    "categories": [{"id": 7, "name": "cat"}, {"id": 8, "name": "dog"}],
}
WITH_SPLITS = {
    "split folders": ["train/cat/1.jpg", "test/dog/2.jpg", "ground_truth/dog/3.png"],
    "in a wrapper": ["pets/seg_train/seg_train/cat/1.jpg", "pets/seg_test/seg_test/dog/2.jpg"],
    "splits inside classes": ["cat/train/1.jpg", "dog/test/2.jpg"],
    "roboflow": [
        *("train/1.jpg", ("train/_classes.csv", "filename, cat, dog\n1.jpg, 1, 0\n")),
        *("test/2.jpg", ("test/_classes.csv", "filename, cat, dog\n2.jpg, 0, 1\n")),
    ],
    "a table for each": ["images/1.jpg", "images/2.jpg", ("train.csv", "id,label\n1,cat"), ("test.csv", "2.jpg,dog")],
    "a column": ["a/1.jpg", "b/2.jpg", ("all.csv", "TRAINING,gs://bucket/1.jpg,cat\nTEST,gs://bucket/2.jpg,dog\n")],
    "coco, as datumaro writes it": [
        *("images/train/1.jpg", ("annotations/labels_train.json", {**COCO, "images": COCO["images"][:1]})),
        *("images/test/2.jpg", ("annotations/instances_test.json", {**COCO, "images": COCO["images"][1:]})),
    ],
    "cvat": [
        *("images/Train/1.jpg", "images/Test/2.jpg"),
        (
            "annotations.xml",
            '<?xml version="1.0" encoding="utf-8"?><annotations><version>1.1</version>'
            '<image id="0" name="1.jpg" subset="Train"><tag label="cat"/></image>'
            '<image id="1" name="2.jpg" subset="Test"><box label="dog"/><box label="dog"/></image></annotations>',
        ),
    ],
    "one table": ["train/1.jpg", "test/2.jpg", ("metadata.csv", "file_name,label\ntrain/1.jpg,cat\ntest/2.jpg,dog")],
}
WITHOUT_SPLITS = {
    "imagefolder": [
        *("1.jpg", "2.jpg"),
        (
            "metadata.jsonl",
            '\ufeff{"file_name": "1.jpg", "label": "cat"}\r\n\r\n{"file_name": "2.jpg", "label": "dog"}',
        ),
    ],
    "label studio": [
        "images/1.jpg",
        "images/2.jpg",
        ("p.json", [task("/data/1.jpg", "cat"), task("/data/2.jpg", "dog")]),
    ],
    "label studio's uploads, whose row numbers are not their names": [
        *("images/1.jpg", "images/2.jpg"),
        (
            "project-3.csv",
            "annotation_id,choice,id,image\n1,dog,1,/data/upload/3/cb044c20-2.jpg\n"
            '2,"{""choices"": [""cat""]}",2,/data/upload/3/0a1b2c3d-1.jpg\n',
        ),
    ],
    "label studio, with a question of the user's own": [
        *("images/1.jpg", "images/2.jpg"),
        ("result.csv", "animal,annotation_id,annotator,id,image\ncat,5,1,7,/data/1.jpg\ndog,6,1,8,/data/2.jpg\n"),
    ],
    "fiftyone": ["data/1.jpg", "data/2.jpg", ("labels.json", {"classes": ["dog", "cat"], "labels": {"1": 1, "2": 0}})],
    "coco": ["images/1.jpg", "images/2.jpg", ("_annotations.coco.json", COCO)],
    "sites": ["north/1.jpg", "south/2.jpg", ("labels.csv", "north/1.jpg,cat\nsouth/2.jpg,dog")],
    "results beside": [
        "cat/1.jpg",
        "dog/2.jpg",
        ("out.csv", "source,label_1,score_1\ncat/1.jpg,x,0.5"),
        ("a.json", "{"),
    ],
    "a table that agrees": ["cat/1.jpg", "dog/2.jpg", ("labels.csv", "cat/1.jpg,0\ndog/2.jpg,1")],
}


def found(source):
    labelled = read_labelled(source)
    return {Path(path).name: (*names, labelled.splits.get(path)) for path, names in labelled.photos.items()}


@pytest.mark.parametrize("layout", WITH_SPLITS)
def test_a_data_set_is_read_with_its_splits(tmp_path, layout):
    assert found(lay_out(tmp_path, WITH_SPLITS[layout])) == {"1.jpg": ("cat", "train"), "2.jpg": ("dog", "test")}
    assert list(read_photos(tmp_path).values()) == [("dog",)]


@pytest.mark.parametrize("layout", WITHOUT_SPLITS)
def test_the_labels_in_a_folder_are_found(tmp_path, layout):
    assert found(lay_out(tmp_path, WITHOUT_SPLITS[layout])) == {"1.jpg": ("cat", None), "2.jpg": ("dog", None)}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "iso-8859-1"])
def test_xml_is_read_in_the_encoding_that_it_states(tmp_path, encoding):
    start = f'<?xml version="1.0" encoding="{encoding}"?>'
    (lay_out(tmp_path, ["cat/1.jpg"]) / "metadata.xml").write_text(f"{start}<site>Köln</site>", encoding)
    assert found(tmp_path) == {"1.jpg": ("cat", None)}
    tagged = '<annotations><image name="cat/1.jpg"><tag label="Löwe"/></image></annotations>'
    (tmp_path / "annotations.xml").write_text(start + tagged, encoding)
    assert found(tmp_path) == {"1.jpg": ("Löwe", None)}


def test_an_archive_has_splits_too(tmp_path):
    archive = shutil.make_archive(tmp_path / "set", "zip", lay_out(tmp_path / "set", WITH_SPLITS["split folders"]))
    assert found(Path(archive)) == {"1.jpg": ("cat", "train"), "2.jpg": ("dog", "test")}


def test_a_competitions_unlabelled_test_photos_are_passed_over(tmp_path):
    tables = [("train.csv", "id,breed\n1,cat"), ("test.csv", "id\n1"), ("sample_submission.csv", "id,breed\n1,dog")]
    labelled = read_labelled(lay_out(tmp_path, ["train/1.jpg", "test/1.jpg", *tables]))
    assert labelled.photos == {str(tmp_path / "train/1.jpg"): ("cat",)}


def test_unlabeled_is_no_class_in_roboflows_exports_alone(tmp_path):
    table = ("_classes.csv", "filename, Unlabeled, cat\na_jpg.rf.0f.jpg, 1, 0\nb_jpg.rf.1e.jpg, 0, 1\nc.jpg, 1, 0\n")
    labelled = read_labelled(lay_out(tmp_path, ["a_jpg.rf.0f.jpg", "b_jpg.rf.1e.jpg", "c.jpg", table]))
    assert list(labelled.photos.values()) == [(), ("cat",), ("Unlabeled",)]


def test_the_split_that_eval_measures_on_is_not_learnt_though_none_is_called_train(tmp_path):
    lay_out(tmp_path, ["1.jpg", "2.jpg", "3.jpg", ("labels.csv", "1.jpg,cat,\n2.jpg,dog,\n3.jpg,cat,test\n")])
    photos = prepare(read_labelled(tmp_path), None)
    assert list(photos.testing) == list(read_photos(tmp_path)) == [str(tmp_path / "3.jpg")]
    assert len(photos.learning) == 2


def test_one_class_with_subfolders_can_be_measured_or_named_as_normal(tmp_path):
    lay_out(tmp_path, ["good/monday/1.jpg", "good/tuesday/2.jpg"])
    assert set(read_photos(tmp_path).values()) == {("good",)}
    assert sorted(read_labelled(tmp_path, "good").subfolders.values()) == ["monday", "tuesday"]


def test_a_train_among_other_vehicles_is_a_class(tmp_path):
    assert found(lay_out(tmp_path, ["train/1.jpg", "bus/2.jpg"])) == {"1.jpg": ("train", None), "2.jpg": ("bus", None)}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["train/1.jpg", "valid/2.jpg"], "look like splits"),
        (["good/1.jpg", "test/good/2.jpg", "test/scratch/3.jpg"], "both by itself and inside 'test'"),
        (["1.jpg", "2.jpg", ("labels.csv", "path,label,split\n1.jpg,a,trian\n2.jpg,b,test")], "line 2: 'trian' is no"),
        (["pets/cat/1.jpg", "pets/dog/2.jpg"], "holds the one folder 'pets'"),
        (["train/images/1.jpg", "train/labels/1.txt"], "no label table that we read"),
        (["images/default/1.jpg", ("annotations/default.json", {"items": []})], "no label table that we read"),
        (["1.jpg", "2.jpg", ("labels.csv", "1.jpg,train\n2.jpg,test")], "has paths but no labels"),
        (["data/1.jpg", ("labels.json", {"classes": ["cat"], "labels": {"1": 5}})], "not laid out"),
        (["images/1.jpg", "masks/1.png"], "holds 'images' and 'masks'"),
        (["images/1.jpg", ("annotations.xml", "<annotations><image")], "not valid XML"),
        (["images/1.jpg", "images/2.jpg"], "no subfolder with photos"),
        (["1.jpg", ("a.csv", "1.jpg,cat"), ("b.csv", "1.jpg,dog")], "several label tables"),
        (["cat/1.jpg", "dog/2.jpg", ("labels.csv", "cat/1.jpg,dog\ndog/2.jpg,cat")], "labels their photos otherwise"),
        (["a/1.jpg", "b/1.jpg", ("labels.csv", "1.jpg,cat")], "which may be"),
        (["1.jpg", ("metadata.jsonl", '{"file_name": "1.jpg", "text": "a cat"}')], "no labels"),
    ],
)
def test_an_ambiguous_layout_is_refused_with_what_was_found(tmp_path, files, message):
    with pytest.raises(ConfigError, match=message):
        read_labelled(lay_out(tmp_path, files))
