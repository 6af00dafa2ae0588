"""The data and the model that the configs in this folder name."""

import torch
from torch import nn

from paceline.cli.demo import digits

# The labels go through one sequence 14 times, as a writer does who fills in a sheet.
SHEET_STARTS = [130, 256, 386, 516, 646, 776, 906, 1029, 1157, 1287, 1415, 1545, 1667]


def rows():
    """Those of the 0s to 6s, and only every fifth of the 7s, 8s and 9s."""
    _, y = digits()
    index = torch.arange(len(y))
    return index[(y < 7) | (index % 5 == 0)]


def unbalanced():
    x, y = digits()
    return x[rows()], y[rows()]


def sheets():
    return torch.bucketize(rows(), torch.tensor(SHEET_STARTS), right=True)


def mlp(hidden):
    return nn.Sequential(nn.Linear(64, hidden), nn.ReLU(), nn.Dropout(0.1), nn.Linear(hidden, 10))
