"""Random sequences of changes to a model with one damaged file never lose an intact version."""

import contextlib
import itertools
import json
import tempfile
import warnings
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch
from helpers import make_images, make_learner
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import everlearn
from everlearn import Images, Learner, UserError
from everlearn.photos.forgetting import find_holding_versions
from everlearn.photos.records import list_learned_photos

TEST_PIXELS = make_images("abc", 1, seed=9).pixels
INDEX = st.integers(0, 20)


@dataclass
class Version:
    """What the test knows about a version, independently of the store."""

    parent: int
    classes: tuple[str, ...]
    logits: torch.Tensor
    photos: dict[int, tuple[str, int]]  # each content hash's class, and the version that learned it
    files: dict[Path, bytes]  # the manifest and the tensor files, as committed

    def is_intact(self):
        return all(
            path.is_file() and path.read_bytes() == content for path, content in self.files.items()
        )


def pick_item(items, index):
    return sorted(items)[index % len(items)]


class VersionMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.cleanup = contextlib.ExitStack()
        self.cleanup.enter_context(warnings.catch_warnings(action="ignore"))
        self.directory = Path(self.cleanup.enter_context(tempfile.TemporaryDirectory())) / "model"
        self.pointer_path = self.directory / "model.json"
        self.versions = {}  # those that were not pruned
        self.parents = {}  # of every version, pruned or not
        self.current = 0  # None while model.json is unreadable
        self.old_pointers = {}
        self.has_damage = False
        self.damaged_path = None
        self.pixels = []  # of every photo; its index is its content hash
        self.names = (f"class {number}" for number in itertools.count())

    def teardown(self):
        self.cleanup.close()

    def list_intact_versions(self):
        return [number for number, version in self.versions.items() if version.is_intact()]

    def list_ancestors(self):
        ancestors = []
        parent = self.parents.get(self.current)
        while parent:
            ancestors.append(parent)
            parent = self.parents[parent]
        return ancestors

    def is_usable(self):
        return self.current in self.list_intact_versions()

    def is_pointer_outdated(self):
        return json.loads(self.pointer_path.read_text())["newest"] < max(
            self.list_intact_versions()
        )

    def has_spare_class(self):
        return self.is_usable() and len(self.versions[self.current].classes) > 2

    def load_learner(self):
        """Open the current version, and check that it predicts as it did when it was committed."""
        learner = Learner.load(self.directory, device="cpu", precision="float32")
        expected = self.versions[self.current]
        assert (learner.version, learner.classes) == (self.current, expected.classes)
        torch.testing.assert_close(learner.predict(TEST_PIXELS).logits, expected.logits)
        photos = {
            int(record["source"]): (record["label"], record["version"])
            for record in list_learned_photos(learner.state)
        }
        assert photos == expected.photos
        estimator = learner.state.estimator
        assert estimator.stored.content_hashes.tolist() == sorted(photos)
        assert estimator.counts.sum() == 3 * len(photos)  # each photo twice, and its close-up
        return learner

    def get_photos(self):
        return self.versions[self.current].photos if self.current else {}

    def map_labels(self, old_names, new_name):
        """Return the current photos after `old_names` become `new_name`, or for None retire."""
        photos = {}
        for content_hash, (name, version) in self.get_photos().items():
            if name not in old_names or new_name:
                photos[content_hash] = (new_name if name in old_names else name, version)
        return photos

    def record_commit(self, learner, photos):
        assert set(learner.classes) == {name for name, _ in photos.values()}
        assert learner.version not in self.versions
        manifest_path = self.directory / "versions" / f"{learner.version:04}.json"
        digests = json.loads(manifest_path.read_text())["files"].values()
        paths = [self.directory / "files" / f"{digest}.safetensors" for digest in digests]
        files = {path: path.read_bytes() for path in [manifest_path, *paths]}
        logits = learner.predict(TEST_PIXELS).logits
        self.versions[learner.version] = Version(
            self.current, learner.classes, logits, photos, files
        )
        self.parents[learner.version] = self.current
        self.current = learner.version
        self.old_pointers[self.current] = self.pointer_path.read_bytes()

    def learn_classes(self, learner, shape_names):
        images = make_images(shape_names, 3, seed=len(self.parents))
        names = [next(self.names) for _ in shape_names]
        labels = {len(self.pixels) + row: names[label] for row, label in enumerate(images.labels)}
        self.pixels += images.pixels
        self.learn_photos(learner, labels)

    def learn_photos(self, learner, labels, relabel=False):
        """Learn the photos in `labels`, which maps a content hash to a class."""
        hashes = list(labels)
        images = Images.from_arrays(
            torch.stack([self.pixels[x] for x in hashes]), [*labels.values()]
        )
        source_names = {content_hash: str(content_hash) for content_hash in hashes}
        learner.learn(
            replace(images, files=torch.tensor(hashes), source_names=source_names), relabel=relabel
        )
        learned = {content_hash: (name, learner.version) for content_hash, name in labels.items()}
        self.record_commit(learner, self.get_photos() | learned)

    @initialize()
    def create_model(self):
        learner = make_learner("frozen", folder=self.directory)
        self.learn_classes(learner, "ab")
        self.learn_classes(learner, "cd")

    @precondition(is_usable)
    @rule(shape_name=st.sampled_from("efg"))
    def learn_class(self, shape_name):
        self.learn_classes(self.load_learner(), shape_name)

    @precondition(is_usable)
    @rule(index=INDEX)
    def rename_class(self, index):
        learner = self.load_learner()
        old_name = pick_item(learner.classes, index)
        new_name = next(self.names)
        learner.rename(old_name, new_name)
        self.record_commit(learner, self.map_labels([old_name], new_name))

    @precondition(has_spare_class)
    @rule()
    def merge_classes(self):
        learner = self.load_learner()
        old_names = learner.classes[-2:]
        new_name = next(self.names)
        learner.merge(old_names, new_name)
        self.record_commit(learner, self.map_labels(old_names, new_name))

    @precondition(has_spare_class)
    @rule(index=INDEX)
    def retire_class(self, index):
        learner = self.load_learner()
        name = pick_item(learner.classes, index)
        learner.retire([name])
        self.record_commit(learner, self.map_labels([name], None))

    def pick_photos(self, index, count):
        """Return up to `count` content hashes of one class, which may be all that it has."""
        name = pick_item(self.versions[self.current].classes, index)
        return [key for key, (label, _) in self.get_photos().items() if label == name][:count]

    @precondition(has_spare_class)
    @rule(index=INDEX, count=st.integers(1, 3))
    def forget_photos(self, index, count):
        learner = self.load_learner()
        hashes = self.pick_photos(index, count)
        learner.forget(hashes)
        remaining = {key: photo for key, photo in self.get_photos().items() if key not in hashes}
        self.record_commit(learner, remaining)
        holding = find_holding_versions(learner.store, hashes)
        for number in self.list_intact_versions():
            assert (number in holding) == any(key in self.versions[number].photos for key in hashes)

    @precondition(has_spare_class)
    @rule(index=INDEX, count=st.integers(1, 3), target_index=st.none() | INDEX)
    def relabel_photos(self, index, count, target_index):
        learner = self.load_learner()
        name = next(self.names)
        if target_index is not None:
            name = pick_item(learner.classes, target_index)
        self.learn_photos(learner, dict.fromkeys(self.pick_photos(index, count), name), True)

    @rule(index=INDEX)
    def roll_back_to_version(self, index):
        target = pick_item(self.parents, index)
        if target in self.list_intact_versions():
            self.current = everlearn.rollback(self.directory, target)
            assert self.current == target
        else:
            with pytest.raises(UserError):
                everlearn.rollback(self.directory, target)

    @rule()
    def roll_back_by_default(self):
        intact = self.list_intact_versions()
        candidates = [number for number in self.list_ancestors() if number in intact]
        if not self.is_usable():
            candidates += reversed(intact)
        if candidates:
            self.current = everlearn.rollback(self.directory)
            assert self.current == candidates[0]
        else:
            with pytest.raises(UserError):
                everlearn.rollback(self.directory)

    @rule(keep=st.integers(1, 4))
    def prune_versions(self, keep):
        if not self.is_usable() or self.is_pointer_outdated():
            with pytest.raises(UserError):
                everlearn.prune(self.directory, keep)
            return
        intact = self.list_intact_versions()
        priority = dict.fromkeys([self.current, *self.list_ancestors(), *reversed(intact)])
        expected = [number for number in priority if number in intact][:keep]
        for number in everlearn.prune(self.directory, keep):
            del self.versions[number]
        assert self.list_intact_versions() == sorted(expected)

    @precondition(lambda self: not self.has_damage)
    @rule(index=INDEX, kind=st.sampled_from(["delete", "truncate", "flip a bit"]))
    def damage_version_file(self, index, kind):
        paths = {}  # newest first, so that a small index damages the current version
        for version in reversed(self.versions.values()):
            paths |= version.files
        path = list(paths)[index % len(paths)]
        content = bytearray(paths[path])
        if kind == "delete":
            path.unlink()
        elif kind == "truncate":
            path.write_bytes(content[: len(content) // 2])
        else:
            content[-10] ^= 1  # a manifest stays valid JSON
            path.write_bytes(content)
        self.has_damage = True
        self.damaged_path = path

    @precondition(lambda self: not self.has_damage)
    @rule(index=st.none() | INDEX)
    def delete_or_restore_pointer(self, index):
        self.has_damage = True
        self.pointer_path.unlink()
        self.current = None
        if index is not None:
            self.current = pick_item(self.old_pointers, index)
            self.pointer_path.write_bytes(self.old_pointers[self.current])

    @invariant()
    def check_no_file_is_lost(self):
        for version in self.versions.values():
            if self.damaged_path not in version.files:
                assert version.is_intact()

    @invariant()
    def check_info_shows_the_damage(self):
        if not self.list_intact_versions():
            return
        summary = everlearn.info(self.directory)
        intact = [entry["version"] for entry in summary["versions"] if not entry.get("damage")]
        assert intact == self.list_intact_versions()
        assert summary["version"] == self.current
        assert bool(summary.get("damage")) != self.is_usable()


TestVersionMachine = VersionMachine.TestCase
TestVersionMachine.settings = settings(
    max_examples=15,
    stateful_step_count=14,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
