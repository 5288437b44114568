"""Counting multiply-adds."""

import torch
from torch import nn

from everlearn.nn.cost import count_segment_macs


class LatentQueryModel(nn.Module):
    """Passes a view of a parameter to a submodule, as attention pooling does."""

    exit_count = 1

    def __init__(self):
        super().__init__()
        self.latent = nn.Parameter(torch.ones(1, 4))
        self.projection = nn.Linear(4, 3)

    def forward_segment(self, exit_index, x):
        return x

    def forward_head(self, exit_index, x):
        return self.projection(self.latent.expand(len(x), -1))


def test_a_layer_whose_input_is_a_parameter_is_counted():
    assert count_segment_macs(LatentQueryModel(), torch.ones(1, 4)).by_exit == (12,)
