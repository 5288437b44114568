"""The interface of closed-form heads."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import ClassVar, Self

import torch
from torch import Tensor, nn

from everlearn.core.calibration import HeldOutLogits
from everlearn.core.tensor_reader import TensorReader
from everlearn.data.images import Images
from everlearn.errors import UserError
from everlearn.nn.network import BackboneNetwork

FeatureExtractor = Callable[[Tensor], list[Tensor]]  # from pixels to each exit's (N, width)


class Estimator(ABC):
    """Sufficient statistics from which heads are solved in closed form, without gradients.

    Register a subclass under "estimators", assign an instance to `state.estimator` in a "prepare"
    edit, and add the stage `everlearn.edits.solve_heads`.

    Attributes:
        batch_size: The number of images for one call of `extract_batch`.
    """

    batch_size: ClassVar[int] = 64

    def to(self, device: torch.device) -> Self:
        """Return the estimator that accumulates and solves on `device`, the network's.

        By default, its tensors stay on the CPU. The features always arrive there.
        """
        return self

    @abstractmethod
    def update(self, images: Images, feature_batches: Iterable[Sequence[Tensor]]) -> Self:
        """Return the estimator that includes `images`.

        Args:
            images: The task's images. `images.classes` has an entry for every output so far.
            feature_batches: The results of `extract_batch`, in the order of `images`.
        """

    @abstractmethod
    def solve(self, exit_index: int) -> Mapping[str, Tensor]:
        """Return the `state_dict` of the head at `exit_index`."""

    def cross_validate(self, reference: Self) -> HeldOutLogits | None:
        """Return logits for stored samples, each from heads that were solved without it.

        They calibrate confidences and exit thresholds, and guard updates against regressions.
        The default, None, means that the state's held-out images are used instead.

        Args:
            reference: The estimator whose samples are scored: this one, or an earlier version's.
        """
        return None

    @abstractmethod
    def remove_classes(self, is_removed: Tensor) -> Self:
        """Return the estimator without the data of retired classes. They keep their indices.

        Args:
            is_removed: A boolean mask over the outputs. It includes those retired earlier.
        """

    def remove_images(self, content_hashes: Tensor) -> Self:
        """Return the estimator that never included the images with these `content_hashes`.

        `forget` and `relabel` need this. The default raises `UserError`, as must an estimator that
        cannot remove one of the images exactly.
        """
        raise UserError(
            "This model's method cannot subtract a single photo from its statistics, so the model "
            "is unchanged. Learn a new model without the mistake, as everlearn rebuild does."
        )

    def score_images(self, content_hashes: Tensor) -> Iterator[tuple[Tensor, HeldOutLogits]]:
        """Yield batches of content hashes with their logits, as `cross_validate` computes them.

        `audit` needs this. An image that cannot be held out is omitted; by default, all are.

        Args:
            content_hashes: Those of the learned images to score.
        """
        yield from ()

    @abstractmethod
    def to_tensors(self) -> dict[str, Tensor]:
        """Return everything that `from_tensors` needs."""

    @classmethod
    @abstractmethod
    def from_tensors(cls, reader: TensorReader, network: BackboneNetwork) -> Self:
        """Return the estimator that `to_tensors` stored.

        Args:
            reader: The stored tensors. Loading fails unless each is read exactly once.
            network: The restored main network, for the expected shapes.
        """

    def extract_batch(self, pixels: Tensor, extract_features: FeatureExtractor) -> list[Tensor]:
        """Return each exit's features for a batch. Override it to add augmented views.

        Args:
            pixels: uint8 images (N, height, width, 3).
            extract_features: Runs the network on such images.
        """
        return extract_features(pixels)

    def load_heads(self, heads: Sequence[nn.Module]) -> None:
        """Solve for every exit, and load each solution into its element of `heads`."""
        for exit_index, head in enumerate(heads):
            head.load_state_dict(self.solve(exit_index))
