"""The class of the pickled models. It is not one of transformers', whose pickles change with that library."""

import torch
from torch import nn


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(2, 2), nn.Tanh()) for _ in range(4))

    def forward(self, hidden):
        for block in self.blocks:
            hidden = block(hidden)
        return hidden

    def get_compiled_call(self, settings):
        return "compiled"
