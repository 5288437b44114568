"""CODA-Prompt (Smith et al., 2023): attention prefixes that are weighted sums of components."""

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from everlearn import UserError
from everlearn.core import Stage, Task
from everlearn.edits import make_shared_schedule
from everlearn.losses import present_cross_entropy
from everlearn.methods.transformer.method import CONSTANT_ADAM, TransformerMethod
from everlearn.methods.transformer.network import TransformerConfig
from everlearn.methods.transformer.prompts import PromptNetwork
from everlearn.nn.backbones.transformer import TransformerBackbone


class CodaPrompt(TransformerMethod):
    """Attention prefixes on a frozen ViT, mixed for each image from the components of all tasks."""

    published_schedule = make_shared_schedule(
        epochs=20, batch_size=128, lr=0.001, **CONSTANT_ADAM | {"decay": "quarter-cosine"}
    )

    blocks: PositiveInt = Field(default=5, description="The number of first blocks with a prefix.")
    components: PositiveInt = Field(
        default=10,
        description="The number of components that each task adds to each of those blocks. The "
        "total cannot exceed the width of a token.",
    )
    length: PositiveInt = Field(
        default=4, description="The number of key rows, and of value rows, in a prefix."
    )

    def create_network(
        self, backbone: TransformerBackbone, size: tuple[int, int]
    ) -> CodaPromptNetwork:
        return CodaPromptNetwork(backbone, size, self)

    def stages(self, task: Task) -> list[Stage]:
        return self.create_stages(task, [(1, present_cross_entropy)])


def mix_components(
    queries: Tensor, feature_weights: Tensor, keys: Tensor, prompts: Tensor
) -> Tensor:
    """Return the sum of `prompts`, each weighted by a cosine without softmax: (N, blocks, size).

    Args:
        queries: (N, width).
        feature_weights: Each component's factors for the query, (blocks, components, width).
        keys: What the weighted query is compared with, of the same shape.
        prompts: The flattened prefixes, (blocks, components, size).
    """
    weighted_queries = F.normalize(queries[:, None, None] * feature_weights, dim=3)
    cosines = (weighted_queries * F.normalize(keys, dim=2)).sum(3)
    return (cosines.transpose(0, 1) @ prompts).transpose(0, 1)


def sample_orthonormal_rows(previous: Tensor, row_count: int) -> Tensor:
    """Return `row_count` random unit rows that are orthogonal to each other and to `previous`.

    Args:
        previous: (blocks, rows, size). Each block is independent.
        row_count: The number of new rows of each block.
    """
    block_count, previous_count, size = previous.shape
    rows = torch.cat([previous.detach().cpu(), torch.randn(block_count, row_count, size)], 1)
    basis, triangle = torch.linalg.qr(rows.mT)
    basis = basis * triangle.diagonal(0, 1, 2).sign()[:, None]  # as Gram-Schmidt's signs
    return basis.mT[:, previous_count:].contiguous()


class Components(nn.Module):
    """One task's components. The arguments are those of `mix_components`."""

    def __init__(self, feature_weights: Tensor, keys: Tensor, prompts: Tensor) -> None:
        super().__init__()
        self.feature_weights = nn.Parameter(feature_weights)
        self.keys = nn.Parameter(keys)
        self.prompts = nn.Parameter(prompts)


class CodaPromptNetwork(PromptNetwork[CodaPrompt]):
    """Uses the components of all tasks, and trains those of the newest."""

    config_schema = TransformerConfig[CodaPrompt]

    def __init__(
        self, backbone: TransformerBackbone, size: tuple[int, int], options: CodaPrompt
    ) -> None:
        super().__init__(backbone, size, options)
        self.check_block_count(options.blocks, "coda-prompt.blocks")
        self.tasks = nn.ModuleList()

    def add_task(self, class_count: int) -> None:
        options = self.options
        width = self.backbone.embedding_width
        task_count = len(self.tasks) + 1
        if task_count * options.components > width:
            raise UserError(
                f"Task {task_count} needs {task_count * options.components} orthogonal components, "
                f"but the backbone's width is {width}. Start a model with a lower "
                f"coda-prompt.components than {options.components}, or a wider backbone."
            )
        super().add_task(class_count)
        if self.tasks:
            previous = self._concatenate_components()
        else:
            sizes = (width, width, 2 * options.length * width)
            previous = [torch.empty(options.blocks, 0, size) for size in sizes]
        new_rows = [sample_orthonormal_rows(rows, options.components) for rows in previous]
        self.tasks.append(Components(*new_rows))

    def get_trainable_modules(self, locked: float) -> list[nn.Module]:
        return [self.tasks[-1], self.head]

    def compute_features(self, tokens: Tensor) -> Tensor:
        prefixes = mix_components(self.compute_queries(tokens), *self._concatenate_components())
        return self.forward_prefixed(tokens, prefixes.unflatten(2, (2 * self.options.length, -1)))

    def _concatenate_components(self) -> list[Tensor]:
        names = ("feature_weights", "keys", "prompts")
        return [torch.cat([getattr(task, name) for task in self.tasks], 1) for name in names]
