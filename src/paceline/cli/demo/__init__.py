"""`paceline demo`: a config like any other, and the data that it names.

digits.csv.gz is the test part of "Optical Recognition of Handwritten Digits" by E. Alpaydin and
C. Kaynak (1998), from the UCI Machine Learning Repository, unchanged from scikit-learn's copy.
It is licensed under CC BY 4.0: https://creativecommons.org/licenses/by/4.0/
"""

from pathlib import Path

import numpy as np
import torch

CONFIG = Path(__file__).with_name("digits.yaml")


def digits() -> tuple[torch.Tensor, torch.Tensor]:
    """1,797 images of 8 x 8 pixels, as rows of 64 values from 0 to 1, and their labels."""
    table = np.loadtxt(CONFIG.with_name("digits.csv.gz"), delimiter=",", dtype=np.int64)
    return torch.tensor(table[:, :64] / 16, dtype=torch.float32), torch.tensor(table[:, 64])
