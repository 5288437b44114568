import csv
import io
import json
import shlex
import shutil

import numpy as np
import pytest
from bs4 import BeautifulSoup
from helpers import load_photo_model, write_photos
from PIL import Image

from everlearn import UserError
from everlearn.photos import grouping, triage

MARKUP_NAME = "<img src=x onerror=alert(1)>\"'&amp;"
FORMULA_LABEL = '=1+1, "Crème" </script>'


def read_groups(page):
    sections = BeautifulSoup(page.read_text("utf-8"), "html.parser").select("section")
    return [[image["alt"] for image in section.select("img")] for section in sections]


@pytest.fixture
def browser_page():
    from playwright.sync_api import sync_playwright

    executable = shutil.which("chromium")
    if executable is None:
        pytest.skip("chromium is not installed")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=["--disable-gpu"])
        yield browser.new_page()
        browser.close()


def test_labels_from_the_browser_are_learned(model, tmp_path, run_cli, browser_page, monkeypatch):
    monkeypatch.chdir(tmp_path)
    inbox = write_photos(tmp_path / "my inbox", "ef", 8)
    (inbox / "e" / "e0-0.png").rename(inbox / "e" / f"{MARKUP_NAME}.png")
    (inbox / "e" / "e0-1.png").rename(inbox / " =e\udcff.png")
    load_photo_model(model).rename("a", MARKUP_NAME)
    arguments = ["--report", "triage.html", "--min-confidence", "1"]
    assert run_cli("predict", "model", "my inbox", *arguments)[0] == 0

    page = browser_page
    events = []
    for event in ("pageerror", "console", "dialog", "request"):
        page.on(event, events.append)
    page.goto((tmp_path / "triage.html").as_uri())
    assert page.locator("img").count() == 16
    assert page.locator("#download").is_disabled()
    for section in page.locator("section").all():
        is_class_f = section.locator("img").first.get_attribute("alt").startswith("f/")
        section.locator(".name").fill("007" if is_class_f else FORMULA_LABEL)
    # One photo moves to a group of its own, which gets a known class. Another gets no label.
    moved = page.locator("section", has=page.get_by_alt_text("f/f0-0.png"))
    page.get_by_alt_text("f/f0-0.png").click()
    moved.locator(".split").click()
    known_class = moved.locator(".suggestion").first.inner_text()
    moved.locator(".suggestion").first.click()
    page.get_by_alt_text("f/f0-1.png").click()
    with page.expect_download() as download:
        page.locator("#download").click()
    download.value.save_as(tmp_path / download.value.suggested_filename)
    assert [getattr(event, "url", event) for event in events] == [page.url]

    _, *command = shlex.split(page.locator("code").inner_text())
    status, output, errors = run_cli(*command, "--max-drop", "100", "--json")
    assert status == 0, errors
    assert json.loads(output)["learned"] == {FORMULA_LABEL: 8, "007": 6, known_class: 1}


def test_report_has_only_unknown_and_low_confidence_photos(model, tmp_path):
    inbox = write_photos(tmp_path / "inbox", "aef", 6, seed=1)
    (inbox / "broken.png").write_bytes(b"text")
    page = tmp_path / "triage.html"
    results = load_photo_model(model).predict(inbox, report=page)

    expected = [
        result["path"].removeprefix(f"{inbox}/")
        for result in results
        if "error" not in result and (result["unknown"] or result["confidence"] < 0.7)
    ]
    groups = read_groups(page)
    assert 0 < len(expected) < 18
    assert sorted(name for group in groups for name in group) == expected
    assert all(len({name[0] for name in group}) == 1 for group in groups)
    assert "1 file could not be read" in page.read_text("utf-8")


def test_report_is_limited_and_replaces_only_its_own_kind(model, tmp_path, monkeypatch):
    inbox = write_photos(tmp_path / "inbox", "ae", 3, seed=1)
    photo_model = load_photo_model(model)
    page = tmp_path / "triage.html"
    photo_model.predict(inbox / "a" / "a1-0.png", report=page, min_confidence=0)
    monkeypatch.setattr(triage, "MAX_PHOTOS", 3)
    with pytest.warns(UserWarning, match="3 least confident of 6"):
        photo_model.predict(inbox, report=page, min_confidence=1)
    assert [name[0] for group in read_groups(page) for name in group] == ["e"] * 3

    page.write_text("notes")
    for options, message in [
        ({"report": page}, "is not a triage report"),
        ({"min_confidence": 0.5}, "no effect without a report"),
        ({"report": tmp_path / "new.html", "min_confidence": 70}, "from 0 to 1"),
        ({"report": tmp_path / "new.html", "csv": tmp_path / "new.html"}, "Give two files"),
    ]:
        with pytest.raises(UserError, match=message):
            photo_model.predict(inbox, **options)
    assert page.read_text() == "notes"


def test_report_shows_an_image_in_memory_without_a_label(model, tmp_path):
    page = tmp_path / "triage.html"
    load_photo_model(model).predict(np.zeros((9, 9, 3), np.uint8), report=page, min_confidence=1)
    assert read_groups(page) == [["<image 0>"]]
    assert 'type="checkbox"' not in page.read_text("utf-8")


def test_groups_are_pure_across_blocks_and_copies(monkeypatch):
    monkeypatch.setattr(grouping, "_MAX_BLOCK_SIZE", 50)
    generator = np.random.default_rng(0)
    labels = np.arange(200) % 10
    vectors = generator.normal(size=(10, 64))[labels] + 0.2 * generator.normal(size=(200, 64))
    groups = grouping.group_embeddings(np.concatenate([vectors, vectors]))
    assert sorted(row for group in groups for row in group) == list(range(400))
    assert sorted(sorted({row % 10 for row in group}) for group in groups) == [
        [label] for label in range(10)
    ]


def test_embed_takes_the_inputs_of_predict(model, tmp_path):
    inbox = write_photos(tmp_path / "inbox", "ab", 2)
    path = inbox / "a" / "a0-0.png"
    photo_model = load_photo_model(model)
    embeddings = photo_model.embed(inbox)
    np.testing.assert_allclose(np.linalg.norm(embeddings, axis=1), [1] * 4, atol=1e-5)
    assert (embeddings @ embeddings.T - np.eye(4)).argmax(1).tolist() == [1, 0, 3, 2]

    content = path.read_bytes()
    images = [b"text", content, io.BytesIO(content), np.asarray(Image.open(path))]
    with pytest.warns(UserWarning, match="<image 0>"):
        rows = photo_model.embed(images)
    assert np.isnan(rows[0]).all()
    np.testing.assert_allclose(rows[1:], embeddings[[0, 0, 0]], atol=1e-5)
    with pytest.raises(UserError, match="No photo can be read"):
        photo_model.embed(b"text")


def test_csv_has_novelty_after_the_released_columns(model, tmp_path):
    inbox = write_photos(tmp_path / "inbox", "ae", 1, seed=1)
    file = tmp_path / "predictions.csv"
    for _ in range(2):  # the second call must recognize the file
        results = load_photo_model(model).predict(inbox, top=1, csv=file)
    rows = list(csv.DictReader(file.read_text("utf-8-sig").splitlines()))
    assert list(rows[0])[:5] == ["path", "label", "confidence", "unknown", "error"]
    expected = [result["novelty"] for result in results]
    assert [float(row["novelty"]) for row in rows] == pytest.approx(expected, abs=1e-4)
