"""The sufficient statistics of Gaussian discriminant heads."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from everlearn.core import Estimator, FeatureExtractor, HeldOutLogits, TensorReader
from everlearn.core.calibration import compute_log_loss, fit_temperature, get_top_logits
from everlearn.data.images import Images
from everlearn.data.transforms.augment import zoom_to_center
from everlearn.errors import UserError
from everlearn.methods.frozen.discriminant import Solution, solve_discriminant
from everlearn.methods.frozen.sample import (
    BATCH_SIZE,
    FeatureSample,
    compute_mean_shift,
    dequantize_vectors,
    expand_summed_views,
    get_class_quota,
    list_summed_views,
    quantize_vectors,
    select_lowest_hashes,
)
from everlearn.nn.network import BackboneNetwork

_MAX_LOGIT_COUNT = 10**7  # in one exit's cross-validation
_EARLY_SHRINKAGE_FACTOR = 0.2  # more would let an early exit's few large channels dominate
_REMOVED_BIAS = -1e4  # of a removed class, so that a softmax ignores it


@dataclass(frozen=True, eq=False)
class GaussianEstimator(Estimator):
    """Class sums and a shared second moment of L2-normalized features, for each exit.

    Attributes:
        shrinkage: That of the last exit's covariance.
        counts: Each class's number of summed vectors. An image may add several.
        sums: For each exit, (class, width).
        moments: For each exit, (width, width), over all classes.
        stored: The vectors that are kept: those of `sample`, or with `keeps_all_vectors` of all.
        temperatures: For each exit, the divisor of its logits.
        freedom_offset: The degrees of freedom of `moments` beyond what `counts` implies.
        keeps_all_vectors: Whether no vector is discarded, so that any image can be removed again.
            A user's photos set this. A data set, which may be far larger, does not.
        normalizes_scores: As for `solve_discriminant`.
    """

    shrinkage: float
    counts: Tensor
    sums: Sequence[Tensor]
    moments: Sequence[Tensor]
    stored: FeatureSample
    temperatures: Tensor
    freedom_offset: int = 0
    keeps_all_vectors: bool = False
    normalizes_scores: bool = False
    _validation_cache: dict[FeatureSample, HeldOutLogits] = field(default_factory=dict, init=False)

    @classmethod
    def create_empty(
        cls,
        widths: Sequence[int],
        shrinkage: float,
        view_count: int,
        normalizes_scores: bool = False,
    ) -> Self:
        """Return an estimator with no classes, for exits with features of these `widths`."""
        empty = torch.zeros(0, dtype=torch.long)
        sums = [torch.zeros(0, width, dtype=torch.float64) for width in widths]
        moments = [torch.zeros(width, width, dtype=torch.float64) for width in widths]
        vectors = [torch.zeros(0, view_count, width, dtype=torch.int16) for width in widths]
        stored = FeatureSample(empty, empty, vectors)
        temperatures = torch.ones(len(widths))
        return cls(
            shrinkage,
            empty,
            sums,
            moments,
            stored,
            temperatures,
            normalizes_scores=normalizes_scores,
        )

    @property
    def view_count(self) -> int:
        """2 if each image's center crop is learned too, otherwise 1."""
        return self.stored.vectors[0].shape[1]

    @cached_property
    def sample(self) -> FeatureSample:
        """The vectors that are cross-validated: each class's with the lowest content hashes."""
        stored = self.stored
        quota = _get_sample_quota(self.counts)
        return stored.select_rows(select_lowest_hashes(stored.content_hashes, stored.labels, quota))

    def to_tensors(self) -> dict[str, Tensor]:
        tensors = {
            "shrinkage": torch.tensor(self.shrinkage, dtype=torch.float64),
            "counts": self.counts,
            "identities": self.stored.content_hashes,
            "labels": self.stored.labels,
            "temperatures": self.temperatures,
            "freedom_offset": torch.tensor(self.freedom_offset),
        }
        if self.keeps_all_vectors:
            tensors["keeps_all_vectors"] = torch.tensor(True)
        if self.normalizes_scores:
            tensors["normalizes_scores"] = torch.tensor(True)
        for exit_index, vectors in enumerate(self.stored.vectors):
            tensors[f"sums.{exit_index}"] = self.sums[exit_index]
            tensors[f"moments.{exit_index}"] = self.moments[exit_index]
            tensors[f"vectors.{exit_index}"] = vectors.flatten(1)
        return tensors

    @classmethod
    def from_tensors(cls, reader: TensorReader, network: BackboneNetwork) -> Self:
        counts = reader.read("counts", [None], torch.long)
        labels = reader.read_labels("labels", len(counts))
        content_hashes = reader.read("identities", [len(labels)], torch.long)
        sums = []
        moments = []
        vectors = []
        for exit_index, head in enumerate(network.get_heads()):
            width = head.in_features
            sums.append(reader.read(f"sums.{exit_index}", [len(counts), width], torch.float64))
            moments.append(reader.read(f"moments.{exit_index}", [width, width], torch.float64))
            name = f"vectors.{exit_index}"
            flattened = reader.read(name, [len(labels), None], torch.int16)
            if flattened.shape[1] % width:
                raise reader.make_error(name, f"does not hold vectors of width {width}")
            vectors.append(flattened.unflatten(1, (-1, width)))
        shrinkage = float(reader.read("shrinkage", [], torch.float64))
        temperatures = reader.read("temperatures", [len(sums)])
        freedom_offset = 0
        if "freedom_offset" in reader:  # earlier releases lack it
            freedom_offset = int(reader.read("freedom_offset", [], torch.long))
        stored = FeatureSample(content_hashes, labels, vectors)
        return cls(
            shrinkage,
            counts,
            sums,
            moments,
            stored,
            temperatures,
            freedom_offset,
            keeps_all_vectors=_read_flag(reader, "keeps_all_vectors"),
            normalizes_scores=_read_flag(reader, "normalizes_scores"),
        )

    def extract_batch(self, pixels: Tensor, extract_features: FeatureExtractor) -> list[Tensor]:
        """Return each exit's features as (image, view, width)."""
        views = [pixels, zoom_to_center(pixels)] if self.view_count > 1 else [pixels]
        exit_features = extract_features(torch.stack(views, 1).flatten(0, 1))
        return [features.unflatten(0, (-1, len(views))) for features in exit_features]

    def update(self, images: Images, feature_batches: Iterable[Sequence[Tensor]]) -> Self:
        content_hashes = images.get_content_hashes()
        labels = images.labels
        class_count = len(images.classes)
        added_count = class_count - len(self.counts)
        counts = F.pad(self.counts, (0, added_count)) + self._count_vectors(labels, class_count)
        sums = [F.pad(exit_sums, (0, 0, 0, added_count)) for exit_sums in self.sums]
        moments = [moment.clone() for moment in self.moments]
        keeps_all_vectors = self.keeps_all_vectors or bool(images.source_names)
        quota = int(counts.max()) if keeps_all_vectors else _get_sample_quota(counts)
        stored_rows = select_lowest_hashes(content_hashes, labels, quota).sort().values
        stored_vectors = [
            vectors.new_empty(len(stored_rows), *vectors.shape[1:])
            for vectors in self.stored.vectors
        ]

        start = 0
        for exit_features in feature_batches:
            stop = start + len(exit_features[0])
            is_in_batch = (stored_rows >= start) & (stored_rows < stop)
            batch_rows = stored_rows[is_in_batch] - start
            for exit_index, features in enumerate(exit_features):
                vectors = quantize_vectors(features)
                _accumulate_moments(
                    sums[exit_index], moments[exit_index], labels[start:stop], vectors
                )
                stored_vectors[exit_index][is_in_batch] = vectors[batch_rows]
            start = stop

        added = FeatureSample(content_hashes[stored_rows], labels[stored_rows], stored_vectors)
        stored = self.stored.concatenate(added)
        stored = stored.select_rows(
            select_lowest_hashes(stored.content_hashes, stored.labels, quota)
        )
        return replace(
            self,
            counts=counts,
            sums=sums,
            moments=moments,
            stored=stored,
            keeps_all_vectors=keeps_all_vectors,
        )._fit_temperatures()

    def remove_images(self, content_hashes: Tensor) -> Self:
        """Return the estimator without these images, whose stored vectors subtract exactly."""
        missing_count = int((~torch.isin(content_hashes, self.stored.content_hashes)).sum())
        if missing_count:
            raise UserError(
                f"The model lacks the feature vectors of {missing_count} of these photos, so it "
                "cannot subtract them, and is unchanged. An earlier release kept the vectors of "
                "only a sample of each class. Learn a new model without the mistake, as everlearn "
                "rebuild does."
            )
        is_removed = torch.isin(self.stored.content_hashes, content_hashes)
        removed = self.stored.select_rows(is_removed)
        sums = [exit_sums.clone() for exit_sums in self.sums]
        moments = [moment.clone() for moment in self.moments]
        for exit_sums, moment, vectors in zip(sums, moments, removed.vectors, strict=True):
            _accumulate_moments(exit_sums, moment, removed.labels, vectors, sign=-1)
        return replace(
            self,
            counts=self.counts - self._count_vectors(removed.labels, len(self.counts)),
            sums=sums,
            moments=moments,
            stored=self.stored.select_rows(~is_removed),
        )._fit_temperatures()

    def remove_classes(self, is_removed: Tensor) -> Self:
        """Return the estimator without the classes in the boolean mask `is_removed`.

        Their stored vectors and their means are subtracted from the moments exactly. The scatter
        of any unstored vectors around their mean cannot be. It stays if the other classes'
        unstored scatter has full rank, which masks it. Otherwise it could be isolated, so the
        moments are rebuilt from the other classes' stored vectors.
        """
        counts = self.counts.masked_fill(is_removed, 0)
        sums = [exit_sums.masked_fill(is_removed[:, None], 0) for exit_sums in self.sums]
        stored = self.stored.select_rows(~is_removed[self.stored.labels])
        erased = self.stored.select_rows(is_removed[self.stored.labels])
        unstored_counts = self.counts - self._count_vectors(self.stored.labels, len(counts))
        unstored_freedom = (unstored_counts - 1).clamp(min=0)
        removed_freedom = int(unstored_freedom[is_removed].sum())
        other_freedom = int(unstored_freedom[~is_removed].sum())
        distinct_fraction = self.view_count / len(list_summed_views(self.view_count))
        masking_rank = (other_freedom + self.freedom_offset) * distinct_fraction

        moments = []
        if removed_freedom and masking_rank < max(map(len, self.moments)):
            freedom_offset = -other_freedom
            for exit_sums, vectors in zip(sums, stored.vectors, strict=True):
                moments.append(_compute_moment(exit_sums, unstored_counts, stored.labels, vectors))
        else:
            freedom_offset = self.freedom_offset + removed_freedom
            for exit_index, vectors in enumerate(erased.vectors):
                erased_sums = self.sums[exit_index] - sums[exit_index]
                moment = _compute_moment(erased_sums, unstored_counts, erased.labels, vectors)
                moments.append(self.moments[exit_index] - moment)
        return replace(
            self,
            counts=counts,
            sums=sums,
            moments=moments,
            stored=stored,
            freedom_offset=freedom_offset,
        )._fit_temperatures()

    def solve(self, exit_index: int) -> dict[str, Tensor]:
        sums = self.sums[exit_index]
        means = sums / self.counts[:, None]
        moment = self.moments[exit_index]
        return self._solve_head(exit_index, self.counts, sums, moment, means)._asdict()

    def solve_without(
        self, exit_index: int, held_out: FeatureSample, sample: FeatureSample
    ) -> Solution:
        """Return the head at `exit_index` without `held_out`, which is a subset of `sample`."""
        class_count = len(self.counts)
        counts = self.counts - self._count_vectors(held_out.labels, class_count)
        sums = self.sums[exit_index].clone()
        moment = self.moments[exit_index].clone()
        _accumulate_moments(sums, moment, held_out.labels, held_out.vectors[exit_index], sign=-1)
        means = self.sums[exit_index] / self.counts[:, None]
        means += compute_mean_shift(sample, held_out, exit_index, class_count)
        return self._solve_head(exit_index, counts, sums, moment, means)

    def cross_validate(self, reference: Self) -> HeldOutLogits:
        """Return logits for `reference.sample`. Near-duplicates are held out together."""
        sample = reference.sample
        is_active = self.counts[sample.labels] > 0
        if not is_active.all():  # a class has been removed since `reference`
            sample = sample.select_rows(is_active)
        if sample not in self._validation_cache:
            self._validation_cache[sample] = self._score_folds(sample)
        return self._validation_cache[sample]

    def _score_folds(self, sample: FeatureSample) -> HeldOutLogits:
        folds = sample.assign_folds()
        class_count = len(self.counts)
        scored_rows = (folds >= 0).nonzero()[: _MAX_LOGIT_COUNT // class_count, 0].contiguous()
        logits = torch.empty(len(scored_rows), len(self.sums), class_count)
        for rows, batch_logits in self._iterate_fold_logits(sample, folds, scored_rows):
            logits[torch.searchsorted(scored_rows, rows)] = batch_logits
        return HeldOutLogits(logits, sample.labels[scored_rows])

    def score_images(self, content_hashes: Tensor) -> Iterator[tuple[Tensor, HeldOutLogits]]:
        pooled_hashes = torch.cat([self.sample.content_hashes, content_hashes])
        pool = self.stored.select_rows(torch.isin(self.stored.content_hashes, pooled_hashes))
        folds = pool.assign_folds()
        is_scored = torch.isin(pool.content_hashes, content_hashes) & (folds >= 0)
        for rows, logits in self._iterate_fold_logits(pool, folds, is_scored.nonzero()[:, 0]):
            yield pool.content_hashes[rows], HeldOutLogits(logits, pool.labels[rows])

    def _iterate_fold_logits(
        self, sample: FeatureSample, folds: Tensor, scored_rows: Tensor
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield batches of `scored_rows`, with their logits from heads without their fold."""
        for fold in folds[scored_rows].unique():
            held_out = sample.select_rows(folds == fold)
            solutions = [
                self.solve_without(exit_index, held_out, sample)
                for exit_index in range(len(self.sums))
            ]
            for rows in scored_rows[folds[scored_rows] == fold].split(BATCH_SIZE):
                logits = [
                    solution.compute_logits(dequantize_vectors(vectors[rows, 0]))
                    for solution, vectors in zip(solutions, sample.vectors, strict=True)
                ]
                yield rows, torch.stack(logits, 1).float()

    def _solve_head(
        self, exit_index: int, counts: Tensor, sums: Tensor, moment: Tensor, means: Tensor
    ) -> Solution:
        is_active = self.counts > 0
        counts = counts[is_active]
        sums = sums[is_active]
        scatter = moment.addmm(sums.T, sums / counts[:, None], alpha=-1)
        shrinkage = self.shrinkage
        if exit_index < len(self.sums) - 1:
            shrinkage *= _EARLY_SHRINKAGE_FACTOR
        degrees_of_freedom = max(0, int(counts.sum()) - len(counts) + self.freedom_offset)
        solution = solve_discriminant(
            means[is_active], scatter, degrees_of_freedom, shrinkage, self.normalizes_scores
        )
        temperature = self.temperatures[exit_index]
        weight = torch.zeros_like(means)
        bias = torch.full_like(means[:, 0], _REMOVED_BIAS)
        weight[is_active] = solution.weight / temperature
        bias[is_active] = solution.bias / temperature
        return Solution(weight, bias, solution.quadratic / temperature)

    def _count_vectors(self, labels: Tensor, class_count: int) -> Tensor:
        return len(list_summed_views(self.view_count)) * labels.bincount(minlength=class_count)

    def _fit_temperatures(self) -> Self:
        unscaled = replace(self, temperatures=torch.ones(len(self.sums)))
        logits, labels = unscaled.cross_validate(unscaled)
        if not len(labels):
            return unscaled
        temperatures = torch.tensor(
            [_fit_exit_temperature(exit_logits, labels) for exit_logits in logits.unbind(1)]
        )
        scaled = replace(self, temperatures=temperatures)
        scaled._validation_cache[self.sample] = HeldOutLogits(
            logits / temperatures[:, None], labels
        )
        return scaled


def _read_flag(reader: TensorReader, name: str) -> bool:
    """Return the boolean tensor `name`, which is stored only if it is true."""
    return name in reader and bool(reader.read(name, [], torch.bool))


def _accumulate_moments(
    sums: Tensor, moment: Tensor, labels: Tensor, vectors: Tensor, sign: int = 1
) -> None:
    """Add `sign` times the quantized `vectors` to `sums` and `moment`, in place."""
    for batch_labels, batch in zip(
        labels.split(BATCH_SIZE), vectors.split(BATCH_SIZE), strict=True
    ):
        unit_vectors = expand_summed_views(batch)
        sums.index_add_(0, batch_labels, unit_vectors.sum(1), alpha=sign)
        flattened = unit_vectors.flatten(0, 1)
        moment.addmm_(flattened.T, flattened, alpha=sign)


def _get_sample_quota(counts: Tensor) -> int:
    """Return the number of images to sample from each class. Removed classes take no share."""
    return get_class_quota(max(1, int(counts.count_nonzero())))


def _compute_moment(
    sums: Tensor, unstored_counts: Tensor, labels: Tensor, vectors: Tensor
) -> Tensor:
    """Return the second moment if each class's unstored vectors all equaled their mean.

    Args:
        sums: Each class's sum over all its vectors, stored or not; zero to leave a class out.
        unstored_counts: Each class's number of vectors that are not stored.
        labels: The class of each stored image.
        vectors: The stored images' vectors.
    """
    stored_sums = torch.zeros_like(sums)
    moment = sums.new_zeros(sums.shape[1], sums.shape[1])
    _accumulate_moments(stored_sums, moment, labels, vectors)
    unstored_sums = sums - stored_sums
    return moment.addmm(unstored_sums.T, unstored_sums / unstored_counts.clamp(min=1)[:, None])


def _fit_exit_temperature(logits: Tensor, labels: Tensor) -> float:
    top_logits = get_top_logits(logits)
    is_correct = logits.argmax(1) == labels

    def compute_loss(temperature: float) -> Tensor:
        return compute_log_loss((top_logits / temperature).softmax(1)[:, 0], is_correct)

    return fit_temperature(compute_loss, len(labels))
