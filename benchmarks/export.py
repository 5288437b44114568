"""The accuracy of a model's ONNX exports, and their speed as ratios within this one run.

python benchmarks/export.py MODEL DATA [PART...]

MODEL has early exits and a timm backbone, and has learned DATA/train. It is not changed.
Thresholds, the budget and 8-bit ranges come from training photos; DATA/test is only scored.
"""

import argparse
import statistics
import tempfile
import time
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import timm
import torch

import everlearn
from everlearn import PhotoModel
from everlearn.inference.batched import compute_exit_logits
from everlearn.inference.held_out import compute_held_out_logits
from everlearn.inference.thresholds import choose_threshold
from everlearn_runtime import Classifier
from everlearn_runtime.decoding.decode import decode_image

ROUNDS = 3
MAX_HELD_OUT_LOSS = 0.5  # points; the other half of one point is left for int8 and harder photos
MAX_DISAGREEMENT = 2
SPLIT_COUNT = 200


def select_evenly(paths, count):
    return [paths[index] for index in np.linspace(0, len(paths) - 1, count).astype(int)]


def get_values(results, key):
    return np.array([result[key] for result in results])


class Benchmark:
    def __init__(self, model, data, output_directory, thread_count):
        self.model = PhotoModel(model, device="cpu", precision="float32")
        self.learner = self.model.learner
        self.predictor = self.learner.predictor()
        self.training_photos = sorted((data / "train").glob("*/*"))
        self.test_photos = sorted((data / "test").glob("*/*"))
        self.output_directory = output_directory
        self.thread_count = thread_count

    @cached_property
    def budget(self):
        """The lowest budget that loses at most MAX_HELD_OUT_LOSS on held-out training photos."""
        predictor = self.predictor
        logits, outputs = compute_held_out_logits(
            self.learner.state, predictor.network, predictor.device
        )
        labels = np.array(predictor.label_map.output_names)[outputs]

        def compute_accuracy(budget):
            prediction = predictor.simulate_routing(logits, predictor.get_threshold(budget))
            return 100 * np.mean(prediction.labels == labels)

        min_accuracy = compute_accuracy(None) - MAX_HELD_OUT_LOSS
        budgets = [step / 100 for step in range(102) if step / 100 >= predictor.costs[0]]
        return next(budget for budget in budgets if compute_accuracy(budget) >= min_accuracy)

    def export_classifier(self, name, **options):
        file = self.output_directory / f"{name}.onnx"
        exported = self.model.export(file, **options)
        print(f"{file.name}: {exported['bytes'] / 1e6:.1f} MB")
        return Classifier(file, threads=self.thread_count)

    @cached_property
    def float_classifier(self):
        return self.export_classifier("float")

    @cached_property
    def int8_classifier(self):
        calibration = select_evenly(self.training_photos, 32)
        return self.export_classifier("int8", int8=True, calibration=calibration)

    @cached_property
    def test_logits(self):
        """torch's logits (photo, exit, output)."""
        pixels = [decode_image(path, self.learner.preprocess) for path in self.test_photos]
        pixels = torch.from_numpy(np.stack(pixels))
        return compute_exit_logits(self.predictor.network, pixels, self.predictor.device)

    def measure_seconds(self, functions):
        """Return each function's median time over interleaved rounds; CPU time on one thread."""
        clock = time.process_time if self.thread_count == 1 else time.perf_counter
        times = {name: [] for name in functions}
        for _ in range(ROUNDS):
            for name, function in functions.items():
                start_time = clock()
                function()
                times[name].append(clock() - start_time)
        return {name: statistics.median(values) for name, values in times.items()}


def benchmark_agreement(benchmark):
    photos = select_evenly(benchmark.test_photos, 200)
    for budget in (None, 0.7, 0.45):
        expected = get_values(benchmark.model.predict(photos, compute=budget), "label")
        actual = get_values(benchmark.float_classifier.predict(photos, compute=budget), "label")
        match_count = (actual == expected).sum()
        print(f"compute {budget}: predict's label for {match_count} of {len(photos)} photos")


def predict_in_batches(classifier, photos, batch_size, budget):
    results = []
    for start in range(0, len(photos), batch_size):
        results += classifier.predict(photos[start : start + batch_size], compute=budget)
    return results


def benchmark_exits(benchmark):
    photos = select_evenly(benchmark.test_photos, 32)
    classifier = benchmark.float_classifier
    budgets = (None, benchmark.budget)
    full_cost, cost = (
        get_values(classifier.predict(photos, compute=budget), "compute").mean()
        for budget in budgets
    )
    saved_cost = 1 - cost / full_cost
    for batch_size in (1, 32):
        predict = partial(predict_in_batches, classifier, photos, batch_size)
        seconds = benchmark.measure_seconds(
            {budget: partial(predict, budget) for budget in budgets}
        )
        saved_time = 1 - seconds[benchmark.budget] / seconds[None]
        print(
            f"float, batch {batch_size}: {saved_cost:.1%} fewer multiply-adds save "
            f"{saved_time:.1%} of the time, a ratio of {saved_time / saved_cost:.1%}"
        )


@torch.inference_mode()
def run_in_batches(network, images, batch_size):
    for batch in images.split(batch_size):
        network(batch)


def benchmark_speed(benchmark):
    """The runtime decodes files; timm gets tensors, at the best of three batch sizes."""
    name = benchmark.learner.state.main.backbone.spec["timm"]
    network = timm.create_model(name, num_classes=0).eval().to(memory_format=torch.channels_last)
    images = torch.randn(16, 3, *benchmark.predictor.network.working_size)
    images = images.contiguous(memory_format=torch.channels_last)
    functions = {
        f"timm, batch {batch_size}": partial(run_in_batches, network, images, batch_size)
        for batch_size in (1, 4, 16)
    }
    counts = dict.fromkeys(functions, len(images))
    budget = benchmark.budget
    for name, classifier, compute, count in (
        ("float", benchmark.float_classifier, None, 16),
        ("int8", benchmark.int8_classifier, None, 16),
        (f"int8, compute {budget}", benchmark.int8_classifier, budget, 200),
    ):
        photos = select_evenly(benchmark.test_photos, count)
        functions[name] = partial(classifier.predict, photos, compute=compute)
        counts[name] = count
    seconds = benchmark.measure_seconds(functions)
    rates = {name: counts[name] / seconds[name] for name in functions}
    eager_rate = max(rate for name, rate in rates.items() if name.startswith("timm"))
    for name, rate in rates.items():
        print(f"{name}: {rate:.1f} photos/s, {rate / eager_rate:.2f}x")


def benchmark_accuracy(benchmark):
    labels = np.array([path.parent.name for path in benchmark.test_photos])
    expected = benchmark.predictor.simulate_routing(benchmark.test_logits).labels
    print(f"torch: {100 * np.mean(expected == labels):.2f}% of {len(labels)} photos")
    for budget in (None, benchmark.budget):
        results = benchmark.int8_classifier.predict(benchmark.test_photos, compute=budget)
        actual = get_values(results, "label")
        print(
            f"int8, compute {budget}: {100 * np.mean(actual == labels):.2f}% at a cost of "
            f"{get_values(results, 'compute').mean():.3f}, "
            f"agreement with torch {np.mean(actual == expected):.2%}"
        )


def benchmark_disagreement(benchmark):
    """Choose the threshold on a random half of the test photos, and score the other half."""
    logits = benchmark.test_logits
    predictor = benchmark.predictor
    expected = np.array(predictor.simulate_routing(logits).labels)
    generator = torch.Generator().manual_seed(0)
    rates = []
    costs = []
    for _ in range(SPLIT_COUNT):
        chosen, scored = torch.randperm(len(logits), generator=generator).chunk(2)
        calibrated = replace(predictor, policy=predictor.refit_policy(logits[chosen]))
        threshold = choose_threshold(benchmark.learner.state, calibrated, None, MAX_DISAGREEMENT)
        prediction = predictor.simulate_routing(logits[scored], threshold)
        rates.append(100 * np.mean(prediction.labels != expected[scored]))
        costs.append(prediction.cost)
    held_count = sum(rate <= MAX_DISAGREEMENT for rate in rates)
    print(
        f"max disagreement {MAX_DISAGREEMENT}%: {rates[0]:.2f}% in the first split, and "
        f"{np.mean(rates):.2f}% on average at a cost of {np.mean(costs):.3f}; "
        f"it holds in {held_count} of {SPLIT_COUNT} splits"
    )
    threshold = choose_threshold(benchmark.learner.state, predictor, None, MAX_DISAGREEMENT)
    prediction = predictor.simulate_routing(logits, threshold)
    print(
        f"chosen on held-out training photos instead: {np.mean(prediction.labels != expected):.2%} "
        f"at a cost of {prediction.cost:.3f}"
    )


PARTS = {
    "agreement": benchmark_agreement,
    "exits": benchmark_exits,
    "speed": benchmark_speed,
    "accuracy": benchmark_accuracy,
    "disagreement": benchmark_disagreement,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", choices=PARTS)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--compute", type=float, help="A budget instead of the chosen one.")
    parser.add_argument("--out", type=Path, help="A directory in which to keep the ONNX files.")
    arguments = parser.parse_args()
    everlearn.configure_allocator()
    torch.set_num_threads(arguments.threads)
    with tempfile.TemporaryDirectory() as directory:
        output_directory = arguments.out or Path(directory)
        benchmark = Benchmark(arguments.model, arguments.data, output_directory, arguments.threads)
        if arguments.compute is not None:
            benchmark.budget = arguments.compute
        for name in arguments.parts or PARTS:
            print(f"== {name}", flush=True)
            PARTS[name](benchmark)


if __name__ == "__main__":
    main()
