"""The schema of results.json. Accuracies are percentages. Nothing here imports torch."""

from typing import Any, NotRequired, TypedDict


class AccuracySeries(TypedDict):
    """One accuracy metric over the tasks.

    Attributes:
        accuracy: The value after each task, on all classes seen so far. It is null for a task
            that a release without this metric scored.
        average: The mean of `accuracy`; null if one of its values is.
        last: The value after the last task.
    """

    accuracy: list[float | None]
    average: float | None
    last: float | None


class ExitSummary(TypedDict):
    """The scores of one exit, if it classifies every image.

    Attributes:
        cost: Its multiply-adds, as a fraction of `plain_macs`.
        average: Its mean accuracy over the tasks.
        last: Its accuracy after the last task.
        forgetting: Its forgetting; null after one task.
        accuracy_by_task: Row t has its accuracy on each task's classes after task t.
        confidence_by_task: Its mean top probability, from 0 to 1, on each task's images after the
            last task.
        correct_confidence_by_task: The same on only the images that it classifies correctly; null
            for a task without any.
    """

    cost: float
    average: float
    last: float
    forgetting: float | None
    accuracy_by_task: list[list[float]]
    confidence_by_task: list[float]
    correct_confidence_by_task: list[float | None]


class OperatingPoint(TypedDict):
    """The result of one exit threshold.

    Attributes:
        cost: The mean multiply-adds on the test images, as a fraction of `plain_macs`.
        accuracy: The top-1 accuracy.
    """

    cost: float
    accuracy: float


class BudgetScores(OperatingPoint):
    """The result of one compute budget, after the last task.

    Attributes:
        budget: The requested fraction of `plain_macs`. A budget below the first exit's cost
            selects that exit.
        threshold: The confidence at which an image exits; null if no image exits early.
        test_chosen: The result if the threshold is fitted on the test images, as in the paper.
        exit_shares_by_task: Row t has the percentage of task t's images that stop at each exit,
            at the threshold of `test_chosen`.
    """

    budget: float
    threshold: float | None
    test_chosen: OperatingPoint
    exit_shares_by_task: list[list[float]]


class ViewScores(TypedDict):
    """The scores of the served model, or of a variant that an add-on keeps for comparison.

    Attributes:
        accuracy: The top-1 accuracy after each task, on all classes seen so far, without the
            task's identity. With exits, no image exits early and the fallback classifies.
        average: The mean of `accuracy`: the average incremental accuracy.
        last: The last value of `accuracy`.
        forgetting: The mean, over all tasks but the last, of a task's peak accuracy minus its
            final accuracy; null after one task.
        backward_transfer: The mean, over all tasks but the last, of a task's final accuracy minus
            its accuracy immediately after its training; null after one task.
        top5: The top-5 accuracy. It is 100 while there are at most five classes.
        task_aware: The task-incremental accuracy: each image is classified among the classes of
            its own task.
        accuracy_by_task: Row t has the accuracy on each task's classes after task t.
        collapsed: The tasks, counted from 1, whose accuracy was below 5 immediately after their
            training.
        confusion: The (true class, predicted class, count) after the last task. Classes are
            indexed in the order in which they were learned.
        by_exit: With exits: the scores of each exit.
        exits: With exits: the scores at six compute budgets.
        oracle: With exits: the percentage of images that at least one exit classifies correctly.
        curve: With exits: the (cost, accuracy) at nine evenly spaced budgets.
        test_chosen_curve: With exits: the (cost, accuracy) at 33 evenly spaced budgets, with each
            threshold fitted on the test images, as in the paper.
    """

    accuracy: list[float]
    average: float
    last: float
    forgetting: float | None
    backward_transfer: float | None
    top5: AccuracySeries
    task_aware: AccuracySeries
    accuracy_by_task: list[list[float]]
    collapsed: list[int]
    confusion: list[list[int]]
    by_exit: NotRequired[list[ExitSummary]]
    exits: NotRequired[list[BudgetScores]]
    oracle: NotRequired[float]
    curve: NotRequired[list[list[float]]]
    test_chosen_curve: NotRequired[list[list[float]]]


class Drift(TypedDict):
    """The change of the network during one task, measured on images of the earlier classes.

    Attributes:
        blocks: For each block, the mean distance between its old and new outputs, divided by the
            mean norm of the old ones.
        features: The same for the pooled features.
        distances: The mean distances before that division: the blocks', then the features'.
        divergence: The mean KL divergence between the old and new predictions, at temperature 2.
        gamma: The square root of twice `divergence`, which bounds their mean L1 distance.
        least_probability: The minimum probability in the old predictions.
    """

    blocks: list[float]
    features: float
    distances: list[float]
    divergence: float
    gamma: float
    least_probability: float


class Analysis(TypedDict):
    """Measurements other than accuracy.

    Each value that the served network's `compute_diagnostics` returns adds a key, averaged over
    the images of each task like `gate`.

    Attributes:
        parameters: The parameter count after each task.
        macs: The multiply-adds for one image after each task.
        latency: With `analyse`: the median seconds to classify one image, after each task.
        drift: With `analyse`: for each task but the first, the drift on the exemplars ("memory")
            and on the test images ("test").
        gate: With DLC's gate: row t has the mean weight of each task's adapters on the images of
            task t, after the last task.
    """

    parameters: list[int]
    macs: list[int]
    latency: list[float | None]
    drift: list[dict[str, Drift] | None]
    gate: list[list[float]] | None


class RunResult(ViewScores):
    """One finished run: the scores of its served model, and these keys.

    Attributes:
        method: The method's name.
        addons: The add-ons' names.
        seed: The seed of the initial weights, the batches and the augmentation.
        data_name: The data set's name, or the last part of its path; null for data in memory.
        settings: Every setting, and the protocol: `data_hash`, `validate`, `base`, `inc`,
            `task_sizes` (null if `base` and `inc` determine them), `order_seed`, `class_order`
            (the hash of an explicit order), `budget` and `analyse`.
        environment: The versions, device, threads, processes, CUDA graphs and precision.
        classes: The class names of each task.
        seconds: The time of training and scoring, summed over resumptions. Loading and saving
            are excluded.
        parameters: The parameter count of the served model, including every head.
        head_parameters: The part of `parameters` that is in classifier heads.
        backbone_parameters: The parameter count of one backbone.
        macs: The multiply-adds of the served model's convolutions and linear layers for one
            image, without a compute budget: the mean over the test images, of which `mirror`
            runs some twice.
        plain_macs: The multiply-adds of one forward pass without add-ons.
        exemplars: The number of stored images.
        compressed: Whether they are stored, and were trained on, with lossy compression.
        memory_rule: How the classes share the memory.
        held_out: The number of stored images that are never trained on.
        memory_bytes: The size of the stored images.
        model: The model directory, relative to the directory of results.json.
        nme: The accuracy of the nearest-mean-of-exemplars classifier; null without exemplars.
        analysis: Measurements other than accuracy.
        base: With DLC: the scores of the same run's method without DLC.
        control: With `dlc.control`: the scores without adapters.
        trained_heads: With the drift correction: the scores of the method's own heads. With
            exits, TLC applies to them.
        without_tlc: With exits: the scores without the logit correction.
        base_without_tlc: With DLC and exits: `base` without the logit correction.
        control_without_tlc: With `dlc.control` and exits: `control` without the logit correction.
        nearest_mean: With exits on `icarl`: the scores of class-mean heads.
        nearest_mean_without_tlc: The same without the logit correction.
    """

    method: str
    addons: list[str]
    seed: int
    data_name: str | None
    settings: dict[str, Any]
    environment: dict[str, Any]
    classes: list[list[str]]
    seconds: float
    parameters: int
    head_parameters: int
    backbone_parameters: int
    macs: int
    plain_macs: int
    exemplars: int
    compressed: bool
    memory_rule: str
    held_out: int
    memory_bytes: int
    model: str
    nme: AccuracySeries | None
    analysis: Analysis
    base: NotRequired[ViewScores]
    control: NotRequired[ViewScores]
    trained_heads: NotRequired[ViewScores]
    without_tlc: NotRequired[ViewScores]
    base_without_tlc: NotRequired[ViewScores]
    control_without_tlc: NotRequired[ViewScores]
    nearest_mean: NotRequired[ViewScores]
    nearest_mean_without_tlc: NotRequired[ViewScores]


class FailedRun(TypedDict):
    """A run that diverged, or whose job ended early.

    Attributes:
        run: The run's directory, relative to the directory of results.json.
        error: The cause and the remedy.
    """

    run: str
    error: str


class Results(TypedDict):
    """The content of results.json. A run of an earlier release may lack newer keys.

    Attributes:
        format: The version of this format: 1.
        runs: Every finished run in the output directory.
        failed: The runs that failed in the latest command.
    """

    format: int
    runs: list[RunResult]
    failed: list[FailedRun]
