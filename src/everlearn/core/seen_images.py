"""The record of the images that a model has learned."""

from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress

import torch
from torch import Tensor
from torch.nn import functional as F

from everlearn.data.images import Images

_UNCOMMITTED_VERSION = -1
_create_empty_vector = partial(torch.zeros, 0, dtype=torch.long)


@dataclass(frozen=True, eq=False)
class SeenImages:
    """A record of the images of all tasks so far.

    Attributes:
        counts: Each output's number of training images.
        file_hashes: (N, 2): each learned file's content hash and output, in the order of learning.
        source_names: Each file's name; empty if it was not recorded.
        versions: The model version that learned each file; 0 if it was not recorded.
    """

    counts: Tensor = field(default_factory=_create_empty_vector)
    file_hashes: Tensor = field(default_factory=partial(torch.zeros, 0, 2, dtype=torch.long))
    source_names: tuple[str, ...] = ()
    versions: Tensor = field(default_factory=_create_empty_vector)

    @property
    def content_hashes(self) -> Tensor:
        """Each learned file's content hash."""
        return self.file_hashes[:, 0]

    @property
    def outputs(self) -> Tensor:
        """Each learned file's output index."""
        return self.file_hashes[:, 1]

    def add_files(self, images: Images) -> SeenImages:
        """Return the record with the source files of `images`, which are labeled by output."""
        if images.files is None:
            return self
        names = [images.source_names.get(file_hash, "") for file_hash in images.files.tolist()]
        added = torch.stack([images.files, images.labels], 1)
        return replace(
            self,
            file_hashes=torch.cat([self.file_hashes, added]),
            source_names=(*self.source_names, *names),
            versions=F.pad(self.versions, (0, len(images)), value=_UNCOMMITTED_VERSION),
        )

    def select_files(self, is_selected: Tensor) -> SeenImages:
        """Return the record of the files in the boolean mask `is_selected`. `counts` is kept."""
        return replace(
            self,
            file_hashes=self.file_hashes[is_selected],
            source_names=tuple(compress(self.source_names, is_selected.tolist())),
            versions=self.versions[is_selected],
        )

    def remove_files(self, is_removed: Tensor) -> SeenImages:
        """Return the record without the files in the mask `is_removed`, and with lower `counts`."""
        remaining = self.select_files(~is_removed)
        output_count = len(self.counts)
        counts = self.counts - self.outputs[is_removed].bincount(minlength=output_count)
        # A held-out file was never counted, so the difference can be too low.
        has_files = remaining.outputs.bincount(minlength=output_count) > 0
        return replace(remaining, counts=counts.maximum(has_files.long()))

    def assign_version(self, version: int) -> SeenImages:
        """Return the record in which the files added since the last commit have `version`."""
        is_uncommitted = self.versions == _UNCOMMITTED_VERSION
        return replace(self, versions=self.versions.masked_fill(is_uncommitted, version))
