"""The feature cache: its database, its keys, and its use by benchmark runs."""

import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import pytest
import torch
from helpers import get_vit_settings, make_images, make_learner

import everlearn
from everlearn import Dataset, UserError
from everlearn.inference.batched import compute_outputs
from everlearn.inference.cached_features import use_feature_cache
from everlearn.nn.network import BackboneNetwork
from everlearn.storage.feature_cache import FeatureCache

DATASET = Dataset(make_images("abcd", 6), make_images("abcd", 3, seed=1))
PIXELS = DATASET.test.pixels


@pytest.fixture
def cache(tmp_path):
    return FeatureCache(tmp_path / "cache", max_bytes=400_000)


@pytest.fixture
def backbone_rows(monkeypatch):
    """A list that receives the number of images of each pass through a backbone."""
    row_counts = []
    normalize_images = BackboneNetwork.normalize_images

    def count_rows(network, images):
        if images.any():  # multiply-adds are counted on a black image
            row_counts.append(len(images))
        return normalize_images(network, images)

    monkeypatch.setattr(BackboneNetwork, "normalize_images", count_rows)
    return row_counts


def make_values(start, stop):
    return {b"%04d" % index: b"%04d" % index * 768 for index in range(start, stop)}


def run_benchmark(out, method, **options):
    settings = get_vit_settings("simplecil")
    results = everlearn.run(
        DATASET, out, methods=[method], settings=settings, device="cpu", **options
    )
    return results["runs"][0]


def test_the_least_recently_used_extractor_is_evicted(cache):
    values = make_values(0, 40)
    for extractor, written in ((b"a", values), (b"b", values), (b"a", {}), (b"c", values)):
        cache.write_values(extractor, written)
    assert cache.path.stat().st_size <= cache.max_bytes
    assert cache.read_values(b"a", list(values)) == cache.read_values(b"c", list(values)) == values
    assert len(cache.read_values(b"b", list(values))) < 20


def test_a_damaged_value_is_a_miss(cache):
    values = make_values(0, 2)
    cache.write_values(b"a", values)
    with closing(sqlite3.connect(cache.path, autocommit=True)) as database:
        database.execute("UPDATE features SET value = zeroblob(3072) WHERE image = ?", [b"0000"])
    assert cache.read_values(b"a", list(values)) == make_values(1, 2)


def test_concurrent_writers_lose_nothing(cache):
    with ThreadPoolExecutor(4) as pool:
        batches = [make_values(start, start + 10) for start in range(0, 60, 5)]
        list(pool.map(lambda values: cache.write_values(b"a", values), batches))
    assert cache.read_values(b"a", list(make_values(0, 65))) == make_values(0, 65)


def test_a_crash_during_a_write_is_rolled_back(cache):
    values = make_values(0, 40)
    cache.write_values(b"a", values)
    intact_bytes = cache.path.read_bytes()
    program = (
        "import os, sqlite3, sys; database = sqlite3.connect(sys.argv[1]); "
        "database.execute('PRAGMA cache_size = 1'); "
        "database.execute('UPDATE features SET value = zeroblob(3072)'); os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", program, cache.path], check=True)
    assert cache.path.read_bytes() != intact_bytes
    assert cache.read_values(b"a", list(values)) == values


def test_cached_outputs_are_the_networks_and_follow_every_change(cache, backbone_rows):
    learner = make_learner("simplecil", ["exits"], get_vit_settings("simplecil"))
    with pytest.warns(UserWarning, match="No images are held out"):
        learner.learn(DATASET.train)
    network = learner.state.main
    device = learner.device

    def count_computed_rows(pixels=PIXELS, flipped=False):
        with use_feature_cache(None):
            expected = compute_outputs(network, pixels, device, flipped)
        backbone_rows.clear()
        actual = compute_outputs(network, pixels, device, flipped)
        torch.testing.assert_close(actual.logits, expected.logits)
        torch.testing.assert_close(actual.features, expected.features)
        return sum(backbone_rows)

    with use_feature_cache(cache):
        assert count_computed_rows(PIXELS[:5]) == 5
        assert count_computed_rows(PIXELS.flip(0)) == 7
        network.head.weight.data.neg_()
        assert count_computed_rows() == 0
        assert count_computed_rows(flipped=True) == 12
        network.backbone.whole.norm.weight.data[0] += 1e-6
        assert count_computed_rows() == 12
        network.mean += 1
        assert count_computed_rows() == 12
        network.backbone.spec = network.backbone.spec | {"resize": "bicubic"}
        assert count_computed_rows() == 12
        device = replace(device, dtype=torch.bfloat16)
        assert count_computed_rows() == 12


def test_another_method_seed_and_class_order_skip_the_backbone(tmp_path, cache, backbone_rows):
    options = {"seeds": [1], "order_seed": 5}
    expected = run_benchmark(tmp_path / "uncached", "fecam", feature_cache_size=0, **options)
    backbone_rows.clear()
    run_benchmark(tmp_path / "first", "simplecil", feature_cache=cache.directory)
    assert sum(backbone_rows) == len(DATASET.train) + len(DATASET.test)
    backbone_rows.clear()
    actual = run_benchmark(tmp_path / "second", "fecam", feature_cache=cache.directory, **options)
    assert not backbone_rows
    assert actual["confusion"] == expected["confusion"]


def test_only_benchmarks_write_to_the_default_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    make_learner("simplecil", (), get_vit_settings("simplecil")).learn(DATASET.train)
    assert not (tmp_path / "torch").exists()
    run_benchmark(tmp_path / "run", "frozen", tasks=1)
    assert len(list(tmp_path.glob("torch/hub/everlearn-features/*.sqlite"))) == 1


def test_a_run_continues_without_a_damaged_database(tmp_path, cache):
    cache.directory.mkdir()
    cache.path.write_bytes(b"not a database" * 100)
    with pytest.warns(UserWarning, match="cannot be used .* Delete that file"):
        result = run_benchmark(
            tmp_path / "run", "simplecil", feature_cache=cache.directory, tasks=1
        )
    assert result["last"] == 100


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("simplecil", {"feature_cache_size": "4"}, "is not a size"),
        ("simplecil", {"feature_cache_size": "-1GB"}, "is not a size"),
        ("simplecil", {"feature_cache": __file__}, "is a file"),
        ("simplecil", {"feature_cache": "cache", "feature_cache_size": "0"}, "has no effect"),
        ("finetune", {"feature_cache_size": "1GB"}, "has no effect"),
    ],
)
def test_invalid_options_are_refused(tmp_path, method, options, message):
    with pytest.raises(UserError, match=message):
        run_benchmark(tmp_path / "run", method, **options)
    assert not (tmp_path / "run").exists()
