"""The mapping from a network's outputs to classes, as tensors."""

from functools import cached_property

import torch
from torch import Tensor

from everlearn.storage.output_labels import OutputLabels


class LabelMap(OutputLabels):
    """The class of each output, and the history of the class names. It is immutable."""

    @cached_property
    def class_indices(self) -> Tensor:
        """Each output's index in `classes`; -1 if it is retired."""
        indices = {name: index for index, name in enumerate(self.classes)}
        return torch.tensor([indices.get(name, -1) for name in self.output_names])

    @cached_property
    def _output_indices(self) -> Tensor:
        """Each class's output indices, as rows that are padded by repetition."""
        outputs: dict[str, list[int]] = {}
        for index, name in enumerate(self.output_names):
            outputs.setdefault(name, []).append(index)
        width = max(len(outputs[name]) for name in self.classes)
        return torch.tensor([(outputs[name] * width)[:width] for name in self.classes])

    def merge_logits(self, logits: Tensor) -> Tensor:
        """Return each class's largest logit. The last axis of `logits` is the output."""
        if len(self.classes) == len(self.outputs):
            return logits
        return logits[..., self._output_indices].amax(-1)
