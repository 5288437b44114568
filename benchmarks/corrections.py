"""The exactness and cost of correcting a `frozen` model, and the recall of `audit`.

python benchmarks/corrections.py DATA [PART...]     DATA holds train/ and test/ of class directories

Times are CPU seconds of this process. Learning train/ takes most of the time; --model skips that.
"""

import argparse
import itertools
import random
import shutil
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch
from timing import time_command

import everlearn
from everlearn import Images, PhotoModel
from everlearn.learner.versions import save_version
from everlearn.methods.frozen.sample import dequantize_vectors

CORRECTED_COUNT = 10
COMPARED_COUNT = 40  # test photos, in addition to the corrected ones
SWAPPED_FRACTION = 0.02
AUDIT_SEEDS = (1, 2, 3)  # seed 0 chose the score and its threshold


def measure_cpu_seconds(function, *arguments, **options):
    start_time = time.process_time()
    result = function(*arguments, **options)
    return time.process_time() - start_time, result


class BenchmarkContext:
    def __init__(self, data, scratch_directory, model_directory):
        self.scratch_directory = scratch_directory
        self._path_indices = itertools.count()
        self.model_directory = model_directory or self.create_path()
        model = PhotoModel(self.model_directory, device="cpu")
        if not model.classes:
            seconds, _ = measure_cpu_seconds(model.learn, data / "train")
            print(f"learning train/: {seconds:.0f} s")
        self.learner = model.learner
        test_photos = sorted((data / "test").glob("*/*"))
        self.compared = random.Random(0).sample(test_photos, CORRECTED_COUNT + COMPARED_COUNT)
        self.corrected = self.compared[:CORRECTED_COUNT]

    def create_path(self):
        return self.scratch_directory / str(next(self._path_indices))

    def copy_model(self):
        return shutil.copytree(self.model_directory, self.create_path())

    def write_corrected_photos(self, label_offset):
        """Copy the photos to correct, each into the class `label_offset` after its own."""
        root = self.create_path()
        classes = self.learner.classes
        for path in self.corrected:
            name = classes[(classes.index(path.parent.name) + label_offset) % len(classes)]
            (root / name).mkdir(parents=True, exist_ok=True)
            shutil.copy(path, root / name / f"{path.parent.name}-{path.name}")
        return root

    def write_model(self, labels, features):
        """Return the directory of a model of `features`, which saves running the backbone."""
        state = self.learner.state
        hashes = torch.randperm(len(labels))
        names = {content_hash: str(row) for row, content_hash in enumerate(hashes.tolist())}
        pixels = torch.empty(len(labels), 0, 0, 3)
        images = Images(pixels, labels, state.label_map.output_names, hashes, source_names=names)
        estimator = state.estimator.remove_images(state.seen.content_hashes)
        seen = state.seen.remove_files(torch.ones(len(state.seen.versions), dtype=torch.bool))
        seen = replace(seen.add_files(images).assign_version(1), counts=images.count_by_class())
        state = replace(state, estimator=estimator.update(images, [features]), seen=seen)
        store = PhotoModel(self.copy_model()).store
        keys = {
            "change": "",
            "notes": {},
            "plan": store.read_manifest(self.learner.version)["plan"],
        }
        with store.acquire_write_lock():
            save_version(store, state, self.learner.tasks, self.learner.device, keys, False)
        return store.path

    def get_features(self):
        stored = self.learner.state.estimator.stored
        return stored.labels, [dequantize_vectors(vectors).float() for vectors in stored.vectors]


def compute_confidences(directory, paths):
    model = PhotoModel(directory, device="cpu")
    results = model.predict(paths, top=len(model.classes))
    by_class = [{entry["label"]: entry["confidence"] for entry in row["top"]} for row in results]
    return torch.tensor([[row[name] for name in model.classes] for row in by_class])


def call_model(directory, method_name, *arguments, **options):
    """Open the model and call one method, as a command does."""
    return getattr(PhotoModel(directory, device="cpu"), method_name)(*arguments, **options)


def estimate_pass_seconds(context):
    """Extrapolate the time to decode and classify every learned photo, after a warm-up."""
    model = PhotoModel(context.model_directory, device="cpu")
    model.predict(context.corrected)
    seconds, _ = measure_cpu_seconds(model.predict, context.compared)
    return seconds / len(context.compared) * len(model.list_photos())


def benchmark_forget(context):
    """Ten photos are learned under wrong labels, and then forgotten or relabelled."""
    right = context.write_corrected_photos(label_offset=0)
    wrong = context.write_corrected_photos(label_offset=1)
    mistaken = context.copy_model()
    call_model(mistaken, "learn", wrong)
    clean = context.copy_model()
    call_model(clean, "learn", right)
    before = compute_confidences(mistaken, context.compared)
    rebuild_seconds = estimate_pass_seconds(context)
    print(f"one pass over train/, less than a rebuild takes: about {rebuild_seconds:.0f} s")

    for name, reference, arguments, options in (
        ("forget", context.model_directory, ("forget", wrong), {}),
        ("relabel", clean, ("learn", right), {"relabel": True}),
    ):
        directory = shutil.copytree(mistaken, context.create_path())
        seconds, _ = measure_cpu_seconds(call_model, directory, *arguments, **options)
        expected = compute_confidences(reference, context.compared)
        actual = compute_confidences(directory, context.compared)
        print(
            f"{name}: {seconds:.1f} s, {seconds / rebuild_seconds:.1%} of that pass; the largest "
            f"difference from a clean model's confidences goes from "
            f"{(before - expected).abs().max():.2g} to {(actual - expected).abs().max():.2g}"
        )


def benchmark_audit(context):
    """Labels are replaced by a random class, or by the class with the most similar mean."""
    labels, features = context.get_features()
    class_count = len(context.learner.classes)
    means = context.learner.state.estimator.sums[-1] / labels.bincount()[:, None]
    means = torch.nn.functional.normalize(means - means.mean(0))
    similar_classes = (means @ means.T).fill_diagonal_(-1).argmax(1)
    swapped_count = round(SWAPPED_FRACTION * len(labels))
    print(f"no swaps: {len(call_model(context.model_directory, 'audit')['suspects'])} suspects")
    for kind, seed in itertools.product(("random", "similar"), AUDIT_SEEDS):
        torch.manual_seed(seed)
        rows = torch.randperm(len(labels))[:swapped_count]
        swapped = labels.clone()
        swapped[rows] = similar_classes[labels[rows]]
        if kind == "random":
            swapped[rows] = (labels[rows] + torch.randint(1, class_count, rows.shape)) % class_count
        result = call_model(context.write_model(swapped, features), "audit", top=2 * swapped_count)
        found = {int(photo["source"]) for photo in result["suspects"]} & set(rows.tolist())
        print(
            f"{kind} class, seed {seed}: {len(found)} of {swapped_count} swaps "
            f"({len(found) / swapped_count:.0%}) among the first {2 * swapped_count}"
        )


def benchmark_scale(context):
    """The larger model has ten noisy copies of each photo's features."""
    labels, features = context.get_features()
    right = context.write_corrected_photos(label_offset=0)
    wrong = context.write_corrected_photos(label_offset=1)
    for copy_count in (1, 10):
        copies = [exit_features.repeat(copy_count, 1, 1) for exit_features in features]
        copies = [copy * (1 + 0.1 * torch.randn_like(copy)) for copy in copies]
        directory = context.write_model(labels.repeat(copy_count), copies)
        call_model(directory, "learn", wrong)
        seconds = {
            "photos": measure_cpu_seconds(call_model, directory, "list_photos")[0],
            "audit": measure_cpu_seconds(call_model, directory, "audit")[0],
            "relabel": measure_cpu_seconds(call_model, directory, "learn", right, relabel=True)[0],
            "forget": measure_cpu_seconds(call_model, directory, "forget", right)[0],
        }
        everlearn.rollback(directory)
        audit_peak = time_command("audit", directory)[1]
        forget_peak = time_command("forget", directory, right)[1]
        store = PhotoModel(directory).store
        print(
            f"{copy_count * len(labels)} photos: "
            + ", ".join(f"{name} {value:.1f} s" for name, value in seconds.items())
            + f"; peak memory of audit {audit_peak:.0f} MB, of forget {forget_peak:.0f} MB; "
            f"a version takes {store.get_size(store.get_current_version()) / 1e6:.0f} MB"
        )


PARTS = {"forget": benchmark_forget, "audit": benchmark_audit, "scale": benchmark_scale}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; default: all")
    parser.add_argument("--model", type=Path, help="a model of train/; it is created if absent")
    options = parser.parse_args()
    everlearn.configure_allocator()  # as the command line does
    with tempfile.TemporaryDirectory() as scratch_directory:
        context = BenchmarkContext(options.data, Path(scratch_directory), options.model)
        for name in options.parts or PARTS:
            PARTS[name](context)


if __name__ == "__main__":
    main()
