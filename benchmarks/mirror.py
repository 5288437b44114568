"""The accuracy and cost of a run's model with no flipped images, with its margin, and with all.

python benchmarks/mirror.py DATA RUN/model [--validate]
"""

import argparse
from dataclasses import replace
from statistics import fmean

import everlearn
from everlearn.benchmark.protocol import DatasetCache, SplitConfig
from everlearn.inference.batched import compute_outputs
from everlearn.inference.predictor import create_predictor
from everlearn.inference.scores import score_prediction
from everlearn.learner.versions import load_version
from everlearn.runtime.device import Device
from everlearn.storage import ModelStore


def score_variants(predictor, images):
    """Return the accuracy and the mean number of passes of each variant of `predictor`."""
    logits, flipped_logits = (
        compute_outputs(predictor.network, images.pixels, predictor.device, flipped).logits
        for flipped in (False, True)
    )
    variants = {
        "one pass": replace(predictor, mirrored=False),
        "margin": predictor,
        "always": replace(predictor, mirror_margin=None),
    }
    scores = {}
    for name, variant in variants.items():
        mean_logits, is_flipped = variant.average_with_flips(logits, flipped_logits.__getitem__)
        accuracy = score_prediction(variant.simulate_routing(mean_logits), images.labels).accuracy
        scores[name] = (accuracy, 1 + float(is_flipped.float().mean()))
    return scores


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="the run's data, as for everlearn run")
    parser.add_argument("model", help="the run's model directory, with a version for each task")
    parser.add_argument("--validate", action="store_true", help="if the run had this option")
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    everlearn.configure_allocator()
    device = Device.resolve(options.device, "auto")
    dataset, _ = DatasetCache().load_dataset(SplitConfig(options.data, validate=options.validate))
    store = ModelStore(options.model)
    task_scores = []
    for number in range(1, store.require_version() + 1):
        state = load_version(store, number, device)[1].state
        images = dataset.test.select(state.label_map.classes)
        task_scores.append(score_variants(create_predictor(state, device), images))
    for name in task_scores[0]:
        accuracies, pass_counts = zip(*(scores[name] for scores in task_scores), strict=True)
        print(
            f"{name}: average / last accuracy {fmean(accuracies):.2f} / {accuracies[-1]:.2f}, "
            f"at {fmean(pass_counts):.2f} / {pass_counts[-1]:.2f} passes"
        )


if __name__ == "__main__":
    main()
