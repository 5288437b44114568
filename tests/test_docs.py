"""The manual matches the code, and the examples of the released manual still work."""

import copy
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
import typer.main
from helpers import create_photo_model, load_photo_model, make_learner, train_tasks, write_photos
from markdown_it import MarkdownIt

from everlearn import Dataset, registry
from everlearn.cli.app import app
from everlearn.config.settings import Settings
from everlearn.data.datasets import sources

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")])
RELEASED_DOCS = ROOT / "tests" / "stored" / "released_docs.md"
PAGES_WITH_OWN_TESTS = {"custom-networks.md", "extending.md", "own-network.md"}
GENERATOR = runpy.run_path(str(ROOT / "scripts" / "generate_reference.py"))


def parse_page(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text("utf-8"))


def list_code_blocks(page, language):
    return [token.content for token in parse_page(page) if token.info == language]


def list_link_targets(page):
    inline_tokens = [child for token in parse_page(page) for child in token.children or ()]
    targets = [token.attrs.get("href") or token.attrs.get("src") for token in inline_tokens]
    return [target for target in targets if target and "://" not in target]


def list_anchors(page):
    """Return the anchors that GitHub gives the headings of `page`."""
    tokens = parse_page(page)
    anchors = set()
    for index, token in enumerate(tokens):
        if token.type == "heading_open":
            title = tokens[index + 1].content.lower()
            anchors.add(re.sub(r"[^\w\- ]", "", title).replace(" ", "-"))
    return anchors


def list_command_lines(page):
    """Return the arguments of every `everlearn` command in the shell blocks of `page`."""
    script = "".join(list_code_blocks(page, "sh")).replace("\\\n", " ")
    lines = re.findall(r"(?:^|bin/|-m )everlearn ([^&\n]+)", script, re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def collect_examples():
    """Return each distinct program once. The blocks of one current page form one program."""
    names_by_program = {}
    for page in PAGES:
        program = "".join(list_code_blocks(page, "python"))
        if program and page.name not in PAGES_WITH_OWN_TESTS:
            names_by_program[program] = page.name
    for index, program in enumerate(list_code_blocks(RELEASED_DOCS, "python")):
        is_covered = any(current.startswith(program) for current in names_by_program)
        if not is_covered and "everlearn.register" not in program:
            names_by_program[program] = f"released-{index}"
    return [pytest.param(program, id=name) for program, name in names_by_program.items()]


def disable_callbacks(command):
    """Make `command` and its subcommands parse their arguments without running."""
    command.callback = None
    for subcommand in getattr(command, "commands", {}).values():
        disable_callbacks(subcommand)


@pytest.fixture
def isolated_registry():
    """Unregisters an example's plugins after the test."""
    built_in = copy.deepcopy(registry.REGISTRY)
    yield
    registry.REGISTRY.update(built_in)


@pytest.fixture(scope="module")
def exported_file(tmp_path_factory):
    directory = tmp_path_factory.mktemp("export")
    create_photo_model(directory / "shop", write_photos(directory / "photos", "ab"))
    load_photo_model(directory / "shop").export(directory / "shop.onnx")
    return directory / "shop.onnx"


@pytest.fixture
def fewer_digits(monkeypatch):
    """Limit the data set "digits" to 20 training images of each class."""
    digits = sources._load_digits()
    digits = Dataset(digits.train.limit_per_class(20), digits.test, digits.defaults)
    monkeypatch.setattr(sources, "_load_digits", lambda: digits)


@pytest.mark.parametrize("program", collect_examples())
@pytest.mark.usefixtures("isolated_registry", "fewer_digits")
def test_python_example_runs(program, tmp_path, monkeypatch, capsys, request):
    monkeypatch.chdir(tmp_path)
    write_photos(tmp_path / "january", "ab", 6)
    write_photos(tmp_path / "february", "c", 6)
    write_photos(tmp_path, "b", 1, 9, suffix=".jpg")
    Path("b/b9-0.jpg").rename("photo.jpg")
    if "resnet18.a1_in1k" in program:
        request.getfixturevalue("pretrained")
    if "import onnxruntime" in program or "Classifier(" in program:
        shutil.copy(request.getfixturevalue("exported_file"), "shop.onnx")

    Path("example.py").write_text(program, "utf-8")
    runpy.run_path("example.py", run_name="__main__")

    output = capsys.readouterr().out
    assert output
    if "photo.jpg" in program:
        assert output.startswith("b ")


@pytest.mark.usefixtures("isolated_registry")
def test_released_plugin_example_trains_and_saves(tmp_path):
    blocks = list_code_blocks(RELEASED_DOCS, "python")
    (program,) = [block for block in blocks if "everlearn.register" in block]
    (tmp_path / "steady.py").write_text(program, "utf-8")
    registry.load_plugin(str(tmp_path / "steady.py"))

    learner = make_learner("steady", ["dlc", "exits"], {"backbone": "stack"}, tmp_path / "model")
    train_tasks(learner, ["ab", "cd"])

    assert list(type(learner).load(tmp_path / "model").classes) == list("abcd")


@pytest.mark.parametrize("pages", [PAGES, [RELEASED_DOCS]], ids=["current", "released"])
def test_documented_command_lines_parse(pages):
    command = typer.main.get_command(app)
    disable_callbacks(command)
    command_lines = [arguments for page in pages for arguments in list_command_lines(page)]
    assert len(command_lines) > 20
    for arguments in command_lines:
        command.main(arguments, "everlearn", standalone_mode=False)


def test_links_and_anchors_resolve():
    anchors_by_page = {page: list_anchors(page) for page in PAGES}
    broken_links = []
    for page in PAGES:
        for target in list_link_targets(page):
            relative_path, _, anchor = target.partition("#")
            path = (page.parent / relative_path).resolve() if relative_path else page
            if not path.exists() or (anchor and anchor not in anchors_by_page.get(path, ())):
                broken_links.append(f"{page.relative_to(ROOT)}: {target}")
    assert broken_links == []


def test_readme_links_to_every_page():
    readme = ROOT / "README.md"
    linked_paths = {ROOT / target.partition("#")[0] for target in list_link_targets(readme)}
    assert set(PAGES) - linked_paths == {readme}


def test_methods_page_lists_every_method_and_addon():
    text = (ROOT / "docs" / "methods" / "README.md").read_text("utf-8")
    first_cells = re.findall(r"^\|([^|]+)\|", text, re.MULTILINE)
    row_names = set(re.findall(r"`([\w-]+)`", " ".join(first_cells)))
    assert row_names == {name for _, name, _ in GENERATOR["list_components"]()}


@pytest.mark.parametrize("name", GENERATOR["PAGES"])
def test_generated_reference_is_current(name):
    committed = (ROOT / "docs" / "reference" / name).read_text("utf-8")
    is_current = committed == GENERATOR["render_page"](name)
    assert is_current, "run python scripts/generate_reference.py"


def test_every_setting_has_a_description():
    fields = dict(GENERATOR["list_fields"](Settings))
    for _, name, component in GENERATOR["list_components"]():
        fields.update(GENERATOR["list_fields"](component, f"{name}."))
    assert [key for key, field in fields.items() if not field.description] == []
