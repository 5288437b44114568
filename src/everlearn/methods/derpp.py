"""DER++ (Buzzega et al., 2020): replay of exemplars with their labels and their stored logits."""

from typing import Any

import torch
from pydantic import Field
from torch import Tensor

from everlearn import UserError
from everlearn.core import Batch, Context, Edit, LossTerm, Method, Stage, Task, get_task_images
from everlearn.edits import compute_exit_logits, grow_and_fit, make_shared_schedule, update_memory
from everlearn.losses import MaskedCrossEntropy, compute_masked_mean
from everlearn.nn import ExitOutput


class DERPlusPlus(Method):
    alpha: float = Field(0.3, ge=0, description="The weight of the MSE to the stored logits.")
    beta: float = Field(0.5, ge=0, description="The weight of the exemplars' cross-entropy.")

    @classmethod
    def get_defaults(cls, recipe: str) -> dict[str, Any]:
        published = {"backbone": "resnet18", "augment.brightness": 0}
        published |= make_shared_schedule(batch_size=32, lr=0.03, momentum=0, weight_decay=0)
        published |= make_shared_schedule(epochs=50, milestones=[0.7, 0.9], decay_factor=0.2)
        return {"exemplars": "random"} | (published if recipe == "paper" else {})

    def stages(self, task: Task) -> list[Stage]:
        if task.settings.later.cutmix_every:
            raise UserError("derpp stores logits of unmixed images. Set later.cutmix_every to 0.")
        terms = [(1.0, LossTerm(MaskedCrossEntropy(lambda x: ~x.is_replayed), "cross_entropy"))]
        if task.n_old:
            label_loss = MaskedCrossEntropy(lambda batch: mask_replay_sample(batch, 0))
            terms.append((self.alpha, LossTerm(compute_logit_replay_loss)))
            terms.append((self.beta, LossTerm(label_loss, "label_replay")))
        fit = grow_and_fit(task, terms, feed=get_task_images, replayed=2 * task.schedule.batch_size)
        return [*fit, Edit("store logits", "remember", store_logits)]


def mask_replay_sample(batch: Batch, parity: int) -> Tensor:
    """Return the mask of every second exemplar. Each `parity` gives an independent sample."""
    return batch.is_replayed & (batch.is_replayed.cumsum(0) % 2 == parity)


def compute_logit_replay_loss(
    output: ExitOutput, teacher: ExitOutput | None, batch: Batch
) -> Tensor:
    """The MSE to this exit's stored logits, over the outputs that existed at that time."""
    logits_name, count_name = get_tensor_names(batch.exit_index)
    if logits_name not in batch.tensors:  # the memory has logits of only the last exit
        return output.logits.new_zeros(())
    stored = batch.tensors[logits_name]
    columns = torch.arange(stored.shape[1], device=stored.device)
    mask = (columns < batch.tensors[count_name][:, None]) & mask_replay_sample(batch, 1)[:, None]
    return compute_masked_mean((output.logits[:, : stored.shape[1]] - stored).square(), mask)


def get_tensor_names(exit_index: int) -> tuple[str, str]:
    """Return the names of an exit's stored logits and of their count. The last exit is -1."""
    suffix = "" if exit_index == -1 else str(exit_index)
    return f"logits{suffix}", f"logit_count{suffix}"


def store_logits(context: Context) -> None:
    """Refill the memory, with every exit's logits beside each new exemplar."""
    images = context.task.data
    logits = compute_exit_logits(context.network, images.pixels, context.device)
    tensors = {}
    for exit_index in range(-logits.shape[1], 0):
        logits_name, count_name = get_tensor_names(exit_index)
        tensors[logits_name] = logits[:, exit_index]
        tensors[count_name] = torch.full_like(images.labels, logits.shape[2])
    update_memory(context, images.with_tensors(**tensors))
