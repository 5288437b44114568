"""Sums and second moments of feature vectors, which accumulate over batches and tasks."""

from dataclasses import dataclass, replace
from typing import Literal, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from everlearn.core.tensor_reader import TensorReader

MomentKind = Literal["none", "shared", "per_class"]
_BLOCK_ROW_COUNT = 512


@dataclass(frozen=True, eq=False)
class FeatureStatistics:
    """Immutable float64 statistics. Up to rounding, the order of the features has no effect.

    Attributes:
        moment_kind: Whether there is no second moment, one over all classes, or one for each.
        counts: Each class's number of vectors.
        sums: Each class's sum of vectors, (class, width).
        packed_moments: One row for each second moment: the upper triangle of its sum of outer
            products. `get_moment` returns the matrix.
    """

    moment_kind: MomentKind
    counts: Tensor
    sums: Tensor
    packed_moments: Tensor

    @classmethod
    def create_empty(cls, width: int, moment_kind: MomentKind = "none") -> Self:
        """Return statistics with no classes, for vectors of `width`, on the CPU."""
        sums = torch.zeros(0, width, dtype=torch.float64)
        moments = sums.new_zeros(_get_packed_shape(moment_kind, 0, width))
        return cls(moment_kind, torch.zeros(0, dtype=torch.long), sums, moments)

    @property
    def width(self) -> int:
        """The width of a vector."""
        return self.sums.shape[1]

    @property
    def means(self) -> Tensor:
        """Each class's mean, (class, width). It is zero for a class without vectors."""
        return self.sums / self.counts.clamp(min=1)[:, None]

    def to(self, device: torch.device) -> Self:
        """Return the statistics on `device`, where all further computation then runs."""
        return replace(
            self,
            counts=self.counts.to(device),
            sums=self.sums.to(device),
            packed_moments=self.packed_moments.to(device),
        )

    def add_features(self, features: Tensor, labels: Tensor, class_count: int) -> Self:
        """Return the statistics that include `features`. This copies them, so add large batches.

        Args:
            features: (N, width), on any device.
            labels: Each row's class index.
            class_count: The number of classes so far, including any new ones.
        """
        features = features.to(self.sums)
        labels = labels.to(self.counts.device)
        added_count = class_count - len(self.counts)
        counts = F.pad(self.counts, (0, added_count)) + labels.bincount(minlength=class_count)
        sums = F.pad(self.sums, (0, 0, 0, added_count))
        moments = self.packed_moments
        if self.moment_kind == "shared":
            moments = moments + _compute_packed_moment(features)
        elif self.moment_kind == "per_class":
            moments = F.pad(moments, (0, 0, 0, added_count))
        for label in labels.unique().tolist():  # `index_add_` is not deterministic on a GPU
            rows = features[labels == label]
            sums[label] += rows.sum(0)
            if self.moment_kind == "per_class":
                moments[label] += _compute_packed_moment(rows)
        return replace(self, counts=counts, sums=sums, packed_moments=moments)

    def get_moment(self, index: int = 0) -> Tensor:
        """Return a new matrix (width, width): the shared moment, or that of the class `index`."""
        return _unpack_triangle(self.packed_moments[index], self.width)

    def compute_covariance(self, index: int) -> Tensor:
        """Return the unbiased covariance of the class `index`; zero for fewer than two vectors."""
        if self.moment_kind != "per_class":
            raise ValueError(f"moment_kind is {self.moment_kind!r}, and must be 'per_class'")
        count = int(self.counts[index])
        if count < 2:
            return self.sums.new_zeros(self.width, self.width)
        scatter = self.get_moment(index) - torch.outer(self.sums[index], self.sums[index]) / count
        return scatter / (count - 1)

    def remove_classes(self, is_removed: Tensor) -> Self:
        """Return the statistics with zeros for the classes in the boolean mask `is_removed`.

        A shared moment loses their means. Their scatter around those means cannot be separated
        from that of the other classes, and stays.
        """
        is_removed = is_removed.to(self.counts.device)
        moments = self.packed_moments
        if self.moment_kind == "shared":
            moments = moments - _pack_triangle(self.sums[is_removed].T @ self.means[is_removed])
        elif self.moment_kind == "per_class":
            moments = moments.masked_fill(is_removed[:, None], 0)
        counts = self.counts.masked_fill(is_removed, 0)
        sums = self.sums.masked_fill(is_removed[:, None], 0)
        return replace(self, counts=counts, sums=sums, packed_moments=moments)

    def to_tensors(self) -> dict[str, Tensor]:
        """Return the tensors that `from_tensors` reads."""
        return {"counts": self.counts, "sums": self.sums, "packed_moments": self.packed_moments}

    @classmethod
    def from_tensors(
        cls, reader: TensorReader, class_count: int, width: int, moment_kind: MomentKind = "none"
    ) -> Self:
        """Return the statistics in `reader`, whose shapes must match the other arguments."""
        packed_shape = _get_packed_shape(moment_kind, class_count, width)
        return cls(
            moment_kind,
            reader.read("counts", [class_count], torch.long),
            reader.read("sums", [class_count, width], torch.float64),
            reader.read("packed_moments", packed_shape, torch.float64),
        )


def compute_moment(vectors: Tensor) -> Tensor:
    """Return `vectors.T @ vectors`, with about half the multiplications if it is large.

    Args:
        vectors: (N, width).
    """
    return _unpack_triangle(_compute_packed_moment(vectors), vectors.shape[1])


def _compute_packed_moment(vectors: Tensor) -> Tensor:
    """Multiply only the blocks on and above the diagonal. torch has no symmetric product."""
    blocks = []
    for start in range(0, vectors.shape[1], _BLOCK_ROW_COUNT):
        columns = vectors[:, start:]
        blocks.append(_pack_triangle(columns[:, :_BLOCK_ROW_COUNT].T @ columns))
    return torch.cat(blocks)


def _get_packed_shape(moment_kind: MomentKind, class_count: int, width: int) -> tuple[int, int]:
    moment_count = {"none": 0, "shared": 1, "per_class": class_count}[moment_kind]
    return moment_count, width * (width + 1) // 2


def _pack_triangle(matrix: Tensor) -> Tensor:
    # Slices need no index tensor, which would be as large as the matrix.
    return torch.cat([row[index:] for index, row in enumerate(matrix)])


def _unpack_triangle(packed: Tensor, width: int) -> Tensor:
    upper = packed.new_zeros(width, width)
    for index, row in enumerate(packed.split(list(range(width, 0, -1)))):
        upper[index, index:] = row
    upper.diagonal().div_(2)
    return upper.T.clone(memory_format=torch.contiguous_format).add_(upper)
