"""The stored feature vectors, their sample, and its folds for cross-validation."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

# Unit vectors are rounded to 16 bits, so that float64 sums of up to 2^23 of them are exact,
# and do not depend on the order of the images.
_QUANTIZATION_STEP = 2.0**-15
_FOLD_COUNT = 6
_TARGET_SAMPLE_SIZE = 8192
_MAX_PER_CLASS = 64
_MIN_PER_CLASS = 2
BATCH_SIZE = 1024  # images whose vectors are expanded to float64 at a time


def quantize_vectors(features: Tensor) -> Tensor:
    """Return `features`, L2-normalized along the last axis, as int16."""
    return (F.normalize(features, dim=-1) / _QUANTIZATION_STEP).round().clamp(-32767, 32767).short()


def dequantize_vectors(vectors: Tensor) -> Tensor:
    """Return the result of `quantize_vectors` as float64 unit vectors."""
    return vectors.double() * _QUANTIZATION_STEP


def list_summed_views(view_count: int) -> list[int]:
    """Return the view indices that each image adds to the sums. View 0 is in the majority.

    Otherwise the center crop of a small object would blur the boundary with a larger one's class.
    """
    return [0, *range(view_count)] if view_count > 1 else [0]


def expand_summed_views(vectors: Tensor) -> Tensor:
    """Return quantized `vectors` (image, view, width) as the unit vectors that are summed."""
    return dequantize_vectors(vectors[:, list_summed_views(vectors.shape[1])])


def get_class_quota(class_count: int) -> int:
    """Return the number of images to sample from each of `class_count` classes."""
    return min(max(_TARGET_SAMPLE_SIZE // class_count, _MIN_PER_CLASS), _MAX_PER_CLASS)


def _cluster_near_duplicates(vectors: Tensor) -> Tensor:
    """Return each vector's cluster index, below `_FOLD_COUNT`, by Ward's method."""
    from scipy.cluster.hierarchy import fcluster, ward

    if len(vectors) <= _FOLD_COUNT:
        return torch.arange(len(vectors))
    # Ward's method takes quadratic time, so any further vector joins its nearest neighbor.
    clustered = vectors[:_MAX_PER_CLASS].double()
    clusters = torch.from_numpy(fcluster(ward(clustered.numpy()), _FOLD_COUNT, "maxclust")).long()
    neighbors = (vectors[_MAX_PER_CLASS:].float() @ clustered.T.float()).argmax(1)
    return torch.cat([clusters, clusters[neighbors]]) - 1


@dataclass(frozen=True, eq=False)
class FeatureSample:
    """Feature vectors of images. The estimator keeps them in ascending order of content hash.

    Attributes:
        content_hashes: One for each image.
        labels: Each image's output index.
        vectors: For each exit, int16 (image, view, width). View 0 is the uncropped image.
    """

    content_hashes: Tensor
    labels: Tensor
    vectors: Sequence[Tensor]

    def select_rows(self, rows: Tensor) -> FeatureSample:
        vectors = [exit_vectors[rows] for exit_vectors in self.vectors]
        return FeatureSample(self.content_hashes[rows], self.labels[rows], vectors)

    def concatenate(self, other: FeatureSample) -> FeatureSample:
        vectors = [torch.cat(pair) for pair in zip(self.vectors, other.vectors, strict=True)]
        content_hashes = torch.cat([self.content_hashes, other.content_hashes])
        return FeatureSample(content_hashes, torch.cat([self.labels, other.labels]), vectors)

    def assign_folds(self) -> Tensor:
        """Return each image's fold; -1 where holding it out would leave its class empty."""
        folds = torch.full_like(self.labels, -1)
        for rows in self.labels.argsort(stable=True).split(self.labels.bincount().tolist()):
            clusters = _cluster_near_duplicates(self.vectors[-1][rows, 0])
            if clusters.any():
                first_fold = self.content_hashes[rows[0]] % _FOLD_COUNT
                folds[rows] = (clusters + first_fold) % _FOLD_COUNT
        return folds


def select_lowest_hashes(content_hashes: Tensor, labels: Tensor, quota: int) -> Tensor:
    """Return the rows of each class's `quota` lowest `content_hashes`, in ascending hash order."""
    hash_order = content_hashes.argsort(stable=True)
    class_order = labels[hash_order].argsort(stable=True)
    counts = labels.bincount()
    class_starts = counts.cumsum(0) - counts
    ranks = torch.arange(len(labels)) - class_starts[labels[hash_order][class_order]]
    return hash_order[class_order[ranks < quota].sort().values]


def compute_mean_shift(
    sample: FeatureSample, held_out: FeatureSample, exit_index: int, class_count: int
) -> Tensor:
    """Return how the class means of `sample` change when its subset `held_out` is removed.

    Applying this shift to a larger class also removes the near-duplicates that were not sampled.
    """
    sums, counts = _sum_by_class(sample, exit_index, class_count)
    held_out_sums, held_out_counts = _sum_by_class(held_out, exit_index, class_count)
    remaining_means = (sums - held_out_sums) / (counts - held_out_counts).clamp(min=1)
    return remaining_means - sums / counts.clamp(min=1)


def _sum_by_class(
    sample: FeatureSample, exit_index: int, class_count: int
) -> tuple[Tensor, Tensor]:
    vectors = sample.vectors[exit_index]
    sums = torch.zeros(class_count, vectors.shape[2], dtype=torch.float64)
    for rows in torch.arange(len(vectors)).split(BATCH_SIZE):
        sums.index_add_(0, sample.labels[rows], expand_summed_views(vectors[rows]).mean(1))
    return sums, sample.labels.bincount(minlength=class_count)[:, None]
