"""The runtime's `Classifier`, its command line and its distribution."""

import json
import subprocess
import sys
import tomllib
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx_files import CLASSES, make_color_pixels, write_onnx_file
from PIL import Image

import everlearn_runtime
from everlearn_runtime import Classifier, UserError
from everlearn_runtime.cli import main
from everlearn_runtime.decoding.decode import Preprocess
from everlearn_runtime.onnx_reader import OnnxReader

ROOT = Path(__file__).parents[2]
RED = make_color_pixels("red")


@pytest.fixture
def file(tmp_path):
    return write_onnx_file(tmp_path / "colors.onnx", version=7)


def test_results_keep_their_order_across_chunks_and_runs(tmp_path):
    names = CLASSES * 15
    classifier = Classifier(write_onnx_file(tmp_path / "large.onnx", side=128), threads=1)
    failure, *results = classifier.predict([b"", *map(make_color_pixels, names)], top=2)
    assert failure == {"path": "<image 0>", "error": "it is empty"}
    assert [result["label"] for result in results] == names
    assert {len(result["top"]) for result in results} == {2}


def test_outputs_that_the_file_does_not_declare_are_reported(file):
    bright, dark = Classifier(file).predict([RED, RED // 5])
    assert (bright["unknown"], bright["novelty"], bright["version"]) == (False, -2, 7)
    assert (dark["unknown"], dark["novelty"]) == (True, 2)


def test_a_budget_selects_the_largest_threshold_within_it(file):
    classifier = Classifier(file)
    for compute, threshold in {None: 1, 0.5: 0.25, 0.59: 0.25, 0.6: 0.75, 2: 0.75}.items():
        assert classifier.predict(RED, compute=compute)[0]["compute"] == threshold
    for compute in (0.49, float("nan")):
        with pytest.raises(UserError, match=r"smallest budget .* is 0\.5"):
            classifier.predict(RED, compute=compute)


def test_a_file_of_the_first_release_works_without_the_keys_that_it_lacks(tmp_path):
    preprocess = Preprocess((16, 16)).to_dict()
    del preprocess["fit"]
    missing = dict.fromkeys(["version", "calibrated", "thresholds", "undeclared_outputs"])
    classifier = Classifier(
        write_onnx_file(tmp_path / "old.onnx", preprocess=preprocess, **missing)
    )
    (result,) = classifier.predict(RED)
    assert (result["label"], result["unknown"]) == ("red", False)
    assert [result[key] for key in ("novelty", "compute", "version")] == [None] * 3
    with pytest.raises(UserError, match="has no early exits"):
        classifier.predict(RED, compute=0.5)


def test_large_weights_are_read_into_a_buffer_that_outlives_the_file(file):
    model = onnx.load(file)
    matrix = np.random.default_rng(0).normal(0, 0.01, (3, 401)).astype(np.float32)
    for name, weights in {"first": matrix, "second": matrix.T}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    model.graph.node[2].input[0] = "mixed"
    model.graph.node.insert(2, onnx.helper.make_node("MatMul", ["means", "first"], ["hidden"]))
    model.graph.node.insert(3, onnx.helper.make_node("MatMul", ["hidden", "second"], ["mixed"]))
    onnx.save(model, file)
    with file.open("rb") as stream:
        assert len(OnnxReader(stream).content) < matrix.nbytes
    classifier = Classifier(file)
    file.write_bytes(file.read_bytes()[:-6000])
    expected = 3 - (RED[0, 0] @ matrix @ matrix.T).max() / 40
    assert classifier.predict(RED)[0]["novelty"] == pytest.approx(expected)
    with pytest.raises(UserError, match="truncated"):
        Classifier(file)


def test_an_unusable_file_is_refused_with_its_cause(file, tmp_path):
    (tmp_path / "truncated.onnx").write_bytes(file.read_bytes()[:300])
    (tmp_path / "empty.onnx").touch()
    write_onnx_file(tmp_path / "foreign.onnx", classes=None)
    causes = {
        "missing.onnx": "No such file",
        "truncated.onnx": "cannot load",
        "empty.onnx": "cannot load",
        "foreign.onnx": "lacks valid metadata",
        ".": "is a directory",
    }
    for name, cause in causes.items():
        with pytest.raises(UserError, match=cause):
            Classifier(tmp_path / name)


def test_command_line_prints_escaped_rows_and_names_options_in_errors(file, tmp_path, capsys):
    Image.fromarray(RED).save(tmp_path / "a\x1b.png")
    (tmp_path / "b.png").touch()
    with warnings.catch_warnings(action="always"):
        main(["predict", str(file), str(tmp_path), "--top", "2"])
        output, status = capsys.readouterr()
        assert output == f"{tmp_path}/a\\x1b.png\tred\t0.96\t\tgreen 0.02\n"
        assert "b.png: it is empty" in status
        assert "Warning: 1 files are left out" in status
        for option in ("--top", "--threads", "--compute"):
            with pytest.raises(SystemExit, match="2"):
                main(["predict", str(file), str(tmp_path), option, "0"])
            assert f"Error: {option} is 0" in capsys.readouterr().err


def test_predict_imports_no_package_but_its_three_dependencies(file, tmp_path):
    Image.fromarray(RED).save(tmp_path / "red.jpg")
    program = """
import sys
startup_modules = set(sys.modules)
from everlearn_runtime.cli import main
main()
packages = {name.partition(".")[0] for name in sys.modules.keys() - startup_modules}
print(*sorted(name for name in packages - sys.stdlib_module_names if not name.startswith("_")))
"""
    command = [sys.executable, "-c", program, "predict", file, tmp_path / "red.jpg", "--json"]
    output, packages = subprocess.check_output(command, text=True).splitlines()
    assert json.loads(output)[0]["label"] == "red"
    # Pillow imports defusedxml if it is installed.
    assert set(packages.split()) - {"defusedxml"} == {
        "PIL",
        "everlearn_runtime",
        "numpy",
        "onnxruntime",
    }


def test_the_main_distribution_includes_everything_that_the_runtime_declares():
    main_project, runtime_project = (
        tomllib.loads((directory / "pyproject.toml").read_text("utf-8"))["project"]
        for directory in (ROOT, ROOT / "runtime")
    )
    assert main_project["version"] == runtime_project["version"] == everlearn_runtime.__version__
    assert set(runtime_project["dependencies"]) <= set(main_project["dependencies"])
    for table in ("optional-dependencies", "scripts"):
        assert runtime_project[table].items() <= main_project[table].items()
