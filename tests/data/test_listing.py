"""Common directory layouts and CSV label files."""

import csv
import io
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from everlearn import UserError
from everlearn.data.listing import directories, photos, text_files
from everlearn.data.listing.photos import list_photos
from everlearn_runtime import files


def create_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def get_labels(listing):
    return {directories.normalize_unicode(path.name): name for path, name in listing.photos}


def test_hidden_and_system_files_are_ignored(tmp_path):
    ignored = [".DS_Store", "cat/._1.jpg", "cat/Thumbs.db", "__MACOSX/cat/1.jpg", ".trash/9.jpg"]
    listing = list_photos(create_files(tmp_path, "cat/1.JPG", "dog/2.PNG", "dog/3.HEIC", *ignored))
    assert get_labels(listing) == {"1.JPG": "cat", "2.PNG": "dog", "3.HEIC": "dog"}
    assert listing.skipped == []


def test_every_other_skipped_file_is_reported(tmp_path):
    create_files(tmp_path, "cat/1.jpg", "cat/clip.mov", "loose.jpg")
    (tmp_path / "empty").mkdir()
    (tmp_path / "cat" / "loop").symlink_to(tmp_path)
    (tmp_path / "cat" / "gone.jpg").symlink_to(tmp_path / "nothing")
    listing = list_photos(tmp_path)
    assert get_labels(listing) == {"1.jpg": "cat"}
    skipped_names = {path.name for path, _ in listing.skipped}
    assert skipped_names == {"clip.mov", "loose.jpg", "empty", "loop", "gone.jpg"}


@pytest.mark.parametrize(
    ("files", "nesting", "known", "expected"),
    [
        ("wrap/cat/1.jpg wrap/dog/2.jpg", None, [], "cat dog"),
        ("zip/zip/cat/1.jpg zip/zip/dog/2.jpg", None, [], "cat dog"),
        ("labels/1.jpg masks/2.jpg", None, [], "labels masks"),
        ("cat/1.jpg", None, [], "cat"),
        ("cat/may/1.jpg cat/june/2.jpg", None, ["cat"], "cat cat"),
        ("cat/may/1.jpg dog/may/2.jpg", "top", [], "cat dog"),
        ("cat/may/1.jpg dog/may/2.jpg", None, ["cat", "dog"], "cat dog"),
        ("pets/cat/1.jpg wild/fox/2.jpg", "leaf", [], "cat fox"),
        ("pets/cat/1.jpg wild/fox/2.jpg", None, ["cat", "fox"], "cat fox"),
    ],
)
def test_class_directory_level_is_resolved(tmp_path, files, nesting, known, expected):
    labels = get_labels(list_photos(create_files(tmp_path, *files.split()), None, nesting, known))
    assert [labels[name] for name in sorted(labels)] == expected.split()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ("cat/may/1.jpg dog/may/2.jpg", "--classes top"),
        ("cat/1.jpg dog/old/2.jpg", "--classes top"),
        ("cat/2026-05-01/1.jpg cat/2026-06-01/2.jpg", "--classes top if 'cat'"),
        ("train/cat/1.jpg test/cat/2.jpg", "split into test and train"),
        ("1.jpg 2.jpg", "--labels"),
        ("images/1.png labels/1.png", "have no labels"),
        ("cat/notes.txt", "no photos"),
    ],
)
def test_an_ambiguous_layout_is_refused(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        list_photos(create_files(tmp_path, *files.split()))


def test_nfc_and_nfd_names_are_equivalent(tmp_path):
    nfc, nfd = (unicodedata.normalize(form, "crème") for form in ("NFC", "NFD"))
    create_files(tmp_path / nfd, f"{nfc}/1.jpg", f"{nfd}/2.jpg")
    assert get_labels(list_photos(tmp_path / nfc)) == {"1.jpg": nfc, "2.jpg": nfc}


@pytest.mark.parametrize("name", ["Red apple", "red  apple", "red apple ", "red_apple"])
def test_a_name_similar_to_a_known_class_warns(tmp_path, name):
    with pytest.warns(UserWarning, match="differ only in case or spacing"):
        list_photos(create_files(tmp_path, f"{name}/1.jpg"), known=["red apple"])


@pytest.mark.parametrize(
    ("module", "limit"),
    [(photos, "MAX_CLASSES"), (files, "MAX_FILES"), (text_files, "MAX_BYTES")],
)
def test_input_over_a_limit_is_refused_before_any_photo_is_opened(
    photo_directory, monkeypatch, module, limit
):
    monkeypatch.setattr(module, limit, 2)
    with pytest.raises(UserError, match="over the limit"):
        list_with_csv(photo_directory, VALID_CSV)


@pytest.fixture(scope="module")
def photo_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("labels") / "photos"
    return create_files(root, "a.jpg", "sub/b.jpg", unicodedata.normalize("NFD", "é.jpg"))


def list_with_csv(photo_directory, text, encoding="utf-8"):
    table = photo_directory.parent / "labels.csv"
    table.write_bytes(text.encode(encoding))
    return list_photos(photo_directory, table)


VALID_CSV = "path,label\na.jpg,007\nsub/b.jpg,NA\né.jpg,Crème\n"
EXPECTED = {"a.jpg": "007", "b.jpg": "NA", "é.jpg": "Crème"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        VALID_CSV,
        VALID_CSV.replace(",", ";").replace("\n", "\r\n"),
        VALID_CSV.replace(",", "\t").replace("\n", "\r"),
        VALID_CSV.replace(",", " , ").replace("\n", ",,\n,,,\n"),
        "sep=;\n" + VALID_CSV.replace(",", ";"),
        "Labels, second batch\n\n" + VALID_CSV.replace("path,label", "File Name,CLASS"),
        VALID_CSV + VALID_CSV,
        VALID_CSV.replace("sub/", ".\\SUB\\").replace("a.jpg", "C:\\Users\\me\\photos\\a.JPG"),
        VALID_CSV.replace("007", '="007"').replace("NA", '"NA"'),
        "id,label,category,path\n1,007,x,a.jpg\n2,NA,x,photos/sub/b.jpg\n3,Crème,x,é.jpg",
    ],
)
def test_a_label_file_is_read_in_every_dialect_and_encoding(photo_directory, text, encoding):
    assert get_labels(list_with_csv(photo_directory, text, encoding)) == EXPECTED


@given(
    st.lists(st.text(',;\t"| ax0', min_size=1).map(str.strip).filter(bool), min_size=3, max_size=3),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["utf-8", "utf-16", "cp1252"]),
)
@pytest.mark.filterwarnings("ignore:.*differ only")
def test_arbitrary_labels_round_trip_in_every_dialect(
    photo_directory, labels, separator, quoting, encoding
):
    rows = zip(labels, ["a.jpg", "sub/b.jpg", "é.jpg"], strict=True)
    file = io.StringIO()
    writer = csv.writer(file, delimiter=separator, quoting=quoting)
    writer.writerows([["label", "path"], *rows])
    assert [
        name for _, name in list_with_csv(photo_directory, file.getvalue(), encoding).photos
    ] == labels


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n" + VALID_CSV + "gone.jpg,x", "row 6 names 'gone.jpg'"),
        (VALID_CSV.replace("sub/", "other/"), "row 3 names 'other/b.jpg'"),
        (VALID_CSV.replace("NA", ""), "row 3 has no label"),
        (VALID_CSV.replace("NA", "milk, sour"), "row 3 has more cells"),
        (VALID_CSV.replace("\n", ",\n").replace("NA,", "milk, sour"), "row 3 has more cells"),
        (VALID_CSV.replace("NA", '"NA'), "row 3 has a line break"),
        ('path,label,note\na.jpg,x,"open\nsub/b.jpg,y,\n', "quote"),
        ("gone.jpg,007\nlost.jpg,NA", "no header"),
        ("path,class,category\na.jpg,x,y", "both 'class' and 'category'"),
        ("path,label\n", "no rows"),
        ("", "no header"),
    ],
)
def test_an_invalid_label_file_is_refused_with_its_row(photo_directory, text, message):
    with pytest.raises(UserError, match=message):
        list_with_csv(photo_directory, text)


def test_invisible_characters_create_no_extra_class(photo_directory):
    listing = list_with_csv(
        photo_directory, "path,label\na.jpg,Pink\xa0Lady\nsub/b.jpg,Pink Lady\u200b"
    )
    assert set(get_labels(listing).values()) == {"Pink Lady"}


def test_a_photo_without_a_row_is_reported(photo_directory):
    listing = list_with_csv(photo_directory, VALID_CSV.replace("a.jpg,007\n", ""))
    assert [path.name for path, _ in listing.skipped] == ["a.jpg"]
