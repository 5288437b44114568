"""Scoring a run after each task, and summarizing the scores for results.json."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from everlearn.benchmark.analysis import (
    average_by_task,
    compute_nearest_mean_accuracy,
    measure_drift,
    measure_latency,
    summarize_confidence,
)
from everlearn.benchmark.schema import AccuracySeries, BudgetScores, OperatingPoint
from everlearn.data.encoded import Pixels
from everlearn.data.images import Images
from everlearn.inference.batched import NetworkOutputs, compute_outputs, extract_features
from everlearn.inference.predictor import Prediction, Predictor
from everlearn.inference.scores import compute_percentage, score_prediction
from everlearn.learner.learner import Learner
from everlearn.nn.cost import count_parameters
from everlearn.nn.network import Network
from everlearn.nn.routing import compute_confidence, find_threshold
from everlearn.reporting.metrics import (
    compute_backward_transfer,
    compute_forgetting,
    find_collapsed_tasks,
    summarize_accuracies,
)
from everlearn.runtime.device import Device
from everlearn.storage import Json

BUDGETS = (0.5, 0.6, 0.7, 0.75, 0.8, 1.0)
_CURVE_POINT_COUNT = 9
_TEST_CURVE_POINT_COUNT = 33


class _FlippedLogitCache:
    """The logits of `network` for the flipped `pixels`. Each image is run once, when needed."""

    def __init__(self, network: Network, pixels: Pixels, device: Device) -> None:
        self._network = network
        self._pixels = pixels
        self._device = device
        self._logits_by_row: dict[int, Tensor] = {}

    def compute_logits(self, rows: Tensor) -> Tensor:
        missing_rows = [row for row in rows.tolist() if row not in self._logits_by_row]
        if missing_rows:
            pixels = self._pixels[torch.tensor(missing_rows)]
            logits = compute_outputs(self._network, pixels, self._device, flipped=True).logits
            self._logits_by_row.update(zip(missing_rows, logits, strict=True))
        return torch.stack([self._logits_by_row[row] for row in rows.tolist()])


class Scorer:
    """Scores the current version of `learner`. Views of one network share a pass over `test`."""

    def __init__(self, learner: Learner, test: Images) -> None:
        self._learner = learner
        self._test = test
        state = learner.state
        self._class_tasks = state.main.get_class_tasks()
        self._image_tasks = self._class_tasks[test.labels]
        self._outputs: dict[Network, NetworkOutputs] = {}
        self._unbudgeted_logits = {}  # by view: the result of `average_with_flips`
        flipped_logits = {}
        for view in state.serving.views:
            predictor = learner.predictor(view)
            network = predictor.network
            if network not in self._outputs:
                self._outputs[network] = compute_outputs(network, test.pixels, learner.device)
                flipped_logits[network] = _FlippedLogitCache(network, test.pixels, learner.device)
            self._unbudgeted_logits[view] = predictor.average_with_flips(
                self._outputs[network].logits, flipped_logits[network].compute_logits
            )

    def score_task(self, analyse: bool) -> Json:
        """Return one entry of the "scores" in run.json. `analyse` adds latency and drift."""
        learner = self._learner
        state = learner.state
        served = learner.predictor()
        _, is_flipped = self._unbudgeted_logits["served"]
        mean_pass_count = 1 + int(is_flipped.sum()) / len(is_flipped)
        scores: Json = {
            "views": {view: self._score_view(view) for view in state.serving.views},
            "nme": self._score_nearest_means(),
            "parameters": count_parameters(served.network),
            "macs": round(mean_pass_count * served.macs.by_exit[-1]),
            "latency": None,
            "drift": None,
        }
        if analyse:
            scores["latency"] = measure_latency(served, self._test.pixels)
            previous_state = learner.load_parent_state()
            if previous_state:
                scores["drift"] = measure_drift(previous_state, state, self._test, learner.device)
        return scores

    def summarize_view(self, view: str, task_scores: Sequence[Json]) -> Json:
        """Return the `ViewScores` of `view`, given the results of `score_task` for every task."""
        scores = _summarize_task_scores([entry["views"][view] for entry in task_scores])
        predictor = self._learner.predictor(view)
        labels = self._test.labels
        predicted = self._predict_without_budget(view).logits.argmax(1)
        counts = Counter(zip(labels.tolist(), predicted.tolist(), strict=True))
        scores["confusion"] = [[*pair, count] for pair, count in sorted(counts.items())]
        if not predictor.policy:
            return scores

        logits = self._outputs[predictor.network].logits
        logits_by_exit = predictor.correct_logits(logits).unbind(1)
        for exit_scores, exit_logits in zip(scores["by_exit"], logits_by_exit, strict=True):
            exit_scores |= summarize_confidence(exit_logits, labels, self._image_tasks)
        scores["oracle"] = compute_percentage(self._compute_correct_by_exit(predictor).any(0))
        scores["exits"] = self._score_budgets(predictor)
        budgets = _space_budgets(predictor, _CURVE_POINT_COUNT)
        thresholds = [_get_threshold(predictor, budget) for budget in budgets]
        scores["curve"] = self._compute_curve(predictor, thresholds)
        budgets = _space_budgets(predictor, _TEST_CURVE_POINT_COUNT)
        test_thresholds = _find_test_thresholds(predictor, budgets, logits)
        scores["test_chosen_curve"] = self._compute_curve(predictor, test_thresholds)
        return scores

    def summarize_analysis(self, task_scores: Sequence[Json]) -> Json:
        """Return the `Analysis` of a result, given the results of `score_task` for every task."""
        analysis: Json = {
            key: [scores[key] for scores in task_scores]
            for key in ("parameters", "macs", "latency", "drift")
        }
        analysis["gate"] = None  # the schema has this key for every run
        served_outputs = self._outputs[self._learner.predictor().network]
        for name, values in served_outputs.diagnostics.items():
            analysis[name] = average_by_task(values, self._image_tasks)
        return analysis

    def _score_nearest_means(self) -> float | None:
        """Return the accuracy of the nearest-mean classifier; None without exemplars."""
        state = self._learner.state
        device = self._learner.device
        if not len(state.memory):
            return None
        if state.main in self._outputs:
            features = self._outputs[state.main].features
        else:
            features = extract_features(state.main, self._test.pixels, device)
        return compute_nearest_mean_accuracy(state, features, self._test.labels, device)

    def _predict_at_threshold(self, predictor: Predictor, threshold: float | None) -> Prediction:
        return predictor.simulate_routing(self._outputs[predictor.network].logits, threshold)

    def _compute_curve(
        self, predictor: Predictor, thresholds: Sequence[float | None]
    ) -> list[list[float]]:
        curve = []
        for threshold in thresholds:
            prediction = self._predict_at_threshold(predictor, threshold)
            point = _to_operating_point(prediction, self._test.labels)
            curve.append([point["cost"], point["accuracy"]])
        return curve

    def _score_budgets(self, predictor: Predictor) -> list[BudgetScores]:
        labels = self._test.labels
        logits = self._outputs[predictor.network].logits
        test_thresholds = _find_test_thresholds(predictor, BUDGETS, logits)
        scores: list[BudgetScores] = []
        for budget, test_threshold in zip(BUDGETS, test_thresholds, strict=True):
            threshold = _get_threshold(predictor, budget)
            test_chosen = self._predict_at_threshold(predictor, test_threshold)
            stops = F.one_hot(test_chosen.depth, len(predictor.costs)).double()
            scores.append(
                {
                    "budget": budget,
                    **_to_operating_point(self._predict_at_threshold(predictor, threshold), labels),
                    "threshold": None if threshold == math.inf else threshold,
                    "test_chosen": _to_operating_point(test_chosen, labels),
                    "exit_shares_by_task": average_by_task(100 * stops, self._image_tasks),
                }
            )
        return scores

    def _predict_without_budget(self, view: str) -> Prediction:
        logits, is_flipped = self._unbudgeted_logits[view]
        return self._learner.predictor(view).simulate_routing(logits, is_flipped=is_flipped)

    def _compute_correct_by_exit(self, predictor: Predictor) -> Tensor:
        """Return a boolean tensor (exit, image)."""
        logits = predictor.correct_logits(self._outputs[predictor.network].logits)
        return self._test.labels == logits.argmax(2).T

    def _score_view(self, view: str) -> Json:
        predictor = self._learner.predictor(view)
        prediction = self._predict_without_budget(view)
        logits = prediction.logits
        labels = self._test.labels
        scores = self._compute_accuracies(logits.argmax(1) == labels)
        scores["top5"] = score_prediction(prediction, labels).top5
        scores["task_aware"] = compute_task_aware_accuracy(logits, labels, self._class_tasks)
        if predictor.policy:
            exits = zip(predictor.costs, self._compute_correct_by_exit(predictor), strict=True)
            scores["by_exit"] = [
                {"cost": cost, **self._compute_accuracies(correct)} for cost, correct in exits
            ]
        return scores

    def _compute_accuracies(self, correct: Tensor) -> Json:
        tasks = self._image_tasks
        by_task = [compute_percentage(correct[tasks == task]) for task in tasks.unique()]
        return {"accuracy": compute_percentage(correct), "by_task": by_task}


def compute_task_aware_accuracy(logits: Tensor, labels: Tensor, class_tasks: Tensor) -> float:
    """Return the top-1 accuracy when each image is classified among its own task's classes.

    Args:
        logits: The logits (image, class).
        labels: The class index of each image.
        class_tasks: The task index of each class.
    """
    is_other_task = class_tasks != class_tasks[labels, None]
    return compute_percentage(logits.masked_fill(is_other_task, -math.inf).argmax(1) == labels)


def _get_threshold(predictor: Predictor, budget: float) -> float | None:
    # A budget below the first exit's cost selects that exit, and its entry shows the true cost.
    return predictor.get_threshold(budget) if budget >= predictor.costs[0] else 0


def _find_test_thresholds(
    predictor: Predictor, budgets: Sequence[float], logits: Tensor
) -> list[float]:
    """Return the threshold of each of `budgets`, fitted on the test `logits` as the paper does."""
    costs = predictor.costs
    measure = predictor.exit_policy.measure
    confidences = compute_confidence(predictor.correct_logits(logits), measure)
    return [
        find_threshold(budget, confidences, costs, margin=0) if budget >= costs[0] else 0
        for budget in budgets
    ]


def _to_operating_point(prediction: Prediction, labels: Tensor) -> OperatingPoint:
    accuracy = compute_percentage(prediction.logits.argmax(1) == labels)
    return {"cost": prediction.cost, "accuracy": accuracy}


def _space_budgets(predictor: Predictor, count: int) -> list[float]:
    return np.linspace(predictor.costs[0], predictor.costs[-1], count).tolist()


def _summarize_task_scores(task_scores: Sequence[Json]) -> Json:
    """Return the keys of `ViewScores` that follow from one view's scores after each task."""
    matrix = [scores["by_task"] for scores in task_scores]
    summary = {
        "accuracy": [scores["accuracy"] for scores in task_scores],
        **_summarize_tasks(task_scores),
        "backward_transfer": compute_backward_transfer(matrix),
        "top5": _summarize_series(task_scores, "top5"),
        "task_aware": _summarize_series(task_scores, "task_aware"),
        "collapsed": find_collapsed_tasks(matrix),
    }
    if "by_exit" in task_scores[-1]:
        exits = zip(*(scores["by_exit"] for scores in task_scores), strict=True)
        summary["by_exit"] = [
            {"cost": exit_scores[-1]["cost"], **_summarize_tasks(exit_scores)}
            for exit_scores in exits
        ]
    return summary


def _summarize_tasks(task_scores: Sequence[Json]) -> Json:
    summary = summarize_accuracies([scores["accuracy"] for scores in task_scores])
    matrix = [scores["by_task"] for scores in task_scores]
    return {**summary, "forgetting": compute_forgetting(matrix), "accuracy_by_task": matrix}


def _summarize_series(task_scores: Sequence[Json], key: str) -> AccuracySeries:
    values = [scores.get(key) for scores in task_scores]
    known_values = [value for value in values if value is not None]
    average = fmean(known_values) if len(known_values) == len(values) else None
    return {"accuracy": values, "average": average, "last": values[-1]}


def summarize_nearest_mean(task_scores: Sequence[Json]) -> AccuracySeries | None:
    """Return the "nme" of a result, from the results of `Scorer.score_task`."""
    series = _summarize_series(task_scores, "nme")
    return None if series["average"] is None else series
