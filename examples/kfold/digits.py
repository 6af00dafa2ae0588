"""The data and the model that the configs in this folder name."""

import torch
from torch import nn

from paceline.cli.demo import digits


def unbalanced():
    """The handwritten digits, with only every fifth of the 7s, 8s and 9s."""
    x, y = digits()
    kept = (y < 7) | (torch.arange(len(y)) % 5 == 0)
    return x[kept], y[kept]


def mlp(hidden):
    return nn.Sequential(nn.Linear(64, hidden), nn.ReLU(), nn.Dropout(0.1), nn.Linear(hidden, 10))
