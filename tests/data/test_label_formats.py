"""The encodings and export formats of label files."""

import json

import pytest
from test_listing import create_files

from everlearn import UserError
from everlearn.data.listing import label_file
from everlearn.data.listing.photos import list_photos

EXPECTED_LABELS = {"a1.jpg": "cat", "b 2.png": "dog", "c3.JPG": "cat"}
FILE_NAMES = list(EXPECTED_LABELS)


@pytest.fixture
def root(tmp_path):
    return create_files(tmp_path / "export", *(f"images/{name}" for name in FILE_NAMES))


def read_labels(root, content, file_name="table.csv", known=(), **options):
    """Return the labels by file name that a label file with `content` gives under `root`."""
    path = root.parent / file_name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    keywords = {"label_options": label_file.LabelFileOptions(**options)} if options else {}
    listing = list_photos(root, path, None, known, **keywords)
    return {path.name: label for path, label in listing.photos}


def format_table(labels):
    rows = [f"images/{name},{label}" for name, label in zip(FILE_NAMES, labels, strict=False)]
    return "\r\n".join(["path,label", *rows])


@pytest.mark.parametrize(
    ("encoding", "labels"),
    [
        ("cp932", "りんご バナナ 梨 ﾄﾏﾄ Tシャツ"),
        ("gbk", "苹果 香蕉 梨 桃 T恤 A类"),
        ("big5", "蘋果 香蕉 梨 鳳梨"),
        ("cp949", "사과 바나나 배"),
        ("cp1251", "Яблоко Груша Щи Сок_J7 M8\u044520"),
        ("cp850", "Käse Öl"),
        ("cp1253", "Μήλο Αχλάδι"),
        ("cp1250", "Hruška Rajče Čaj Třešně Jabłko Mąka Stół Země"),
        ("cp1254", "Şeker Yoğurt"),
        (
            "mac_roman",
            "Crème Café Müsli Äpfel Jalapeño Sandía Azúcar Öl Smörgås Limón Pêche Bœuf Æble",
        ),
        ("utf-16-le", "中 Яблоко"),
        ("iso2022_jp", "りんご"),
    ],
)
def test_other_encodings_are_refused_until_named(root, encoding, labels):
    for label in labels.split():
        content = format_table([label, "plain"]).encode(encoding)
        with pytest.raises(UserError, match="--encoding"):
            read_labels(root, content)
        assert read_labels(root, content, encoding=encoding)["a1.jpg"] == label


@pytest.mark.parametrize(
    "label",
    [
        *("Crème fraîche", "Müsli", "Jalapeño", "Smörgås", "Maçã", "Æbler", "Weißbier", "Bœuf"),
        *("Pâte à tartiner", "CAFÉ", "Ben\u2019s \u2013 Rice®", "Huile d\u2019olive", "Açaí"),
        *("µSD", "5µm", "Ø10"),
        *("5 €", "10 £", "elbow 90°", "½ inch", "3\xd74", "m²", "Coke™", "Nº 5", "„Bio“", "Lunedì"),
    ],
)
def test_western_labels_load_from_windows_1252(root, label):
    assert read_labels(root, format_table([label]).encode("cp1252")) == {"a1.jpg": label}


def test_known_class_confirms_windows_1252(root):
    content = format_table(["Þorskur"]).encode("cp1252")
    assert read_labels(root, content, known=["Þorskur"]) == {"a1.jpg": "Þorskur"}


@pytest.mark.parametrize("prefix", [b"", b"\xef\xbb\xbf"])
@pytest.mark.parametrize("label", ["Crème", "Öl", "voilà", "boîte", "りんご", "MÜSLI"])
def test_utf8_with_one_windows_1252_byte_is_refused(root, prefix, label):
    content = prefix + format_table([label, "Caf"]).encode() + b"\xe9"
    with pytest.raises(UserError, match=r"not UTF-8.*--encoding"):
        read_labels(root, content)


@pytest.mark.parametrize("label", ["???", "Caf\ufffd"])
def test_labels_lost_in_an_earlier_conversion_are_refused(root, label):
    with pytest.raises(UserError, match=r"row 2 .* corrupted"):
        read_labels(root, format_table([label]))


@pytest.mark.parametrize(
    ("encoding", "message"),
    [("klingon", "is unknown"), ("ascii", "not valid in"), ("utf8", "not valid in")],
)
def test_wrong_encoding_option_is_refused(root, encoding, message):
    with pytest.raises(UserError, match=message):
        read_labels(root, format_table(["Crème"]).encode("cp1252"), encoding=encoding)


def format_json_lines(make_item):
    return "\n".join(json.dumps(make_item(*pair)) for pair in EXPECTED_LABELS.items())


def format_json_list(make_item):
    return json.dumps([make_item(*pair) for pair in EXPECTED_LABELS.items()], indent=1)


def make_label_studio_task(name, label):
    def make_annotation(choice, **fields):
        return {"result": [{"type": "choices", "value": {"choices": [choice]}}], **fields}

    return {
        "id": 1,
        "data": {"image": f"/data/upload/3/0a1b2c3d-{name}", "label": "imported"},
        "annotations": [make_annotation(label), make_annotation("wrong", was_cancelled=True)],
        "predictions": [make_annotation("predicted")],
    }


COCO = {
    "images": [{"id": index, "file_name": name} for index, name in enumerate(FILE_NAMES)],
    "categories": [{"id": 7, "name": "cat"}, {"id": 8, "name": "dog"}],
    "annotations": [{"image_id": index, "category_id": 7 + index % 2} for index in range(3)],
}
EXPORTS = {
    "kaggle.csv": "id,label\na1,cat\nb 2,dog\nc3,cat",
    "kaggle_other_name.csv": "id,animal\na1,cat\nb 2,dog\nc3,cat",
    "kaggle_image_id.csv": "id,image_id,target,age\n1,a1,cat,3\n2,b 2,dog,3\n3,c3,cat,3",
    "german.csv": "Inventur\nBild;Label\na1.jpg;cat\nb 2.png;dog\nc3.jpg;cat",
    "one_hot.csv": "filename, cat, dog, Unlabeled\na1.jpg, 1, 0, 0\nb 2.png, 0, 1, 0\nc3.JPG,1,0,0",
    "flags.csv": "path,label,is_valid\na1.jpg,cat,0\nb 2.png,dog,1\nc3.JPG,cat,0",
    "no_header.csv": "cat,a1.jpg\ndog,b 2.png\ncat,c3.JPG",
    "absolute.csv": "path,label\nD:\\x\\images\\a1.jpg,cat\n/x/images/b 2.png,dog\nc3.JPG,cat",
    "vertex.csv": "TRAIN,gs://b/a1.jpg,cat\nTEST,gs://b/x/b 2.png,dog\n,gs://b/c3.JPG,cat",
    "label_studio.csv": "annotation_id,choice,id,image\n1,cat,1,/data/upload/3/0a1b2c3d-a1.jpg\n"
    "2,dog,2,/data/local-files/?d=x/b%202.png\n3,cat,3,https://host/c3.JPG?token=1\n"
    ",,4,/data/upload/3/unannotated.jpg",
    "cvat_train.txt": "a1.jpg 0\nb 2.png 1\nc3 0\n",
    "cvat.xml": '<?xml version="1.0" encoding="utf-8"?><annotations><meta/>'
    + "".join(
        f'<image id="0" name="{name}"><tag label="{label}"/></image>'
        for name, label in EXPECTED_LABELS.items()
    )
    + "</annotations>",
    "metadata.jsonl": format_json_lines(
        lambda name, label: {"file_name": f"images/{name}", "label": label}
    ),
    "vertex.jsonl": format_json_lines(
        lambda name, label: {
            "imageGcsUri": f"gs://bucket/{name}",
            "classificationAnnotation": {"displayName": label},
        }
    ),
    "output.manifest": format_json_lines(
        lambda name, label: {
            "source-ref": f"s3://bucket/{name}",
            "job": 0,
            "job-metadata": {"class-name": label},
        }
    ),
    "label_studio.json": format_json_list(make_label_studio_task),
    "label_studio_min.json": format_json_list(
        lambda name, label: {"image": f"s3://bucket/{name}", "id": 1, "choice": label}
    ),
    "create_ml.json": format_json_list(
        lambda name, label: {"image": name, "annotations": [{"label": label}]}
    ),
    "fiftyone.json": json.dumps(
        {"classes": ["cat", "dog"], "labels": {"a1": 0, "b 2": {"label": "dog"}, "c3": "cat"}}
    ),
    "coco.json": json.dumps(COCO),
    "mapping.json": json.dumps(EXPECTED_LABELS),
}


@pytest.mark.parametrize("file_name", EXPORTS)
def test_export_loads(root, file_name):
    (root.parent / "synsets.txt").write_text("cat\ndog\n")
    assert read_labels(root, EXPORTS[file_name], file_name) == EXPECTED_LABELS


@pytest.mark.parametrize(
    ("file_name", "content", "columns"),
    [
        ("t.csv", "path,scan,label,kind\nx,a1.jpg,x,cat", ("Scan", "kind")),
        ("t.csv", "a1.jpg,0,cat", ("1", "3")),
        ("t.json", '[{"a": {"b": "a1.jpg"}, "label": "x", "c": {"d": ["cat"]}}]', ("a.b", "c.d")),
    ],
)
def test_options_select_columns(root, file_name, content, columns):
    options = dict(zip(("path_column", "label_column"), columns, strict=True))
    assert read_labels(root, content, file_name, **options) == {"a1.jpg": "cat"}


@pytest.mark.parametrize(
    ("file_name", "content", "message"),
    [
        ("t.csv", "filename,cat,dog\na1.jpg,1,1", "row 2 has several labels"),
        ("t.csv", "filename,cat,dog\na1.jpg,1,\nc3.JPG,O,1", "row 3 has 'O'"),
        ("t.csv", "image_id,caption\na1,a cat\nc3,a cat", "--label-column"),
        ("t.csv", "file_name,width\na1.jpg,640\nc3.JPG,640", "--label-column"),
        ("t.csv", "id,breed\nmissing,cat\na1,cat", "row 2 names 'missing'"),
        ("t.csv", "missing.jpg,cat\na1.jpg,cat", "row 1 names 'missing.jpg'"),
        ("t.csv", "path,label\n/other/camera/a1.jpg,cat", "row 2 names"),
        ("t.txt", "a1.jpg 0 1", "row 1 has several labels"),
        ("t.jsonl", '{"file_name": "a1.jpg", "label": ["cat", "dog"]}\n{}', "several labels"),
        ("t.jsonl", '{"file_name": "a1.jpg", "label": "cat"}\n{"file', "not valid JSON.*line 2"),
        ("t.json", json.dumps(COCO | {"categories": []}), "not a consistent"),
        ("t.xml", "<annotations>", "not valid XML"),
        ("t.xlsx", "PK", "Save it as CSV"),
    ],
)
def test_invalid_export_is_refused(root, file_name, content, message):
    with pytest.raises(UserError, match=message):
        read_labels(root, content, file_name)


def test_json_lines_file_with_one_record_loads(root):
    content = '{"file_name": "a1.jpg", "label": 7}'
    assert read_labels(root, content, "t.jsonl") == {"a1.jpg": "7"}


def test_id_of_two_images_is_refused(root):
    create_files(root, "images/a1.png")
    with pytest.raises(UserError, match="fits several"):
        read_labels(root, "id,label\na1,cat")


def test_url_of_another_split_matches_no_image(tmp_path):
    with pytest.raises(UserError, match="is not a photo"):
        read_labels(create_files(tmp_path / "train", "1.jpg"), "path,label\ngs://b/test/1.jpg,cat")


def test_conventional_label_file_is_found(root):
    (root / "metadata.jsonl").write_text(EXPORTS["metadata.jsonl"])
    listing = list_photos(root)
    assert {path.name: label for path, label in listing.photos} == EXPECTED_LABELS
    assert listing.skipped == []


def test_label_file_that_contradicts_the_directories_is_refused(tmp_path):
    create_files(tmp_path, "north/1.jpg", "north/2.jpg", "south/3.jpg")
    (tmp_path / "metadata.csv").write_text("file_name,label\n1.jpg,cat\n2.jpg,dog\n3.jpg,cat")
    with pytest.raises(UserError, match="different classes"):
        list_photos(tmp_path)
    assert {label for _, label in list_photos(tmp_path, None, "top").photos} == {"north", "south"}


def test_label_options_without_a_label_file_are_refused(tmp_path):
    options = label_file.LabelFileOptions(label_column="kind")
    with pytest.raises(UserError, match="no effect"):
        list_photos(create_files(tmp_path, "cat/1.jpg"), label_options=options)
