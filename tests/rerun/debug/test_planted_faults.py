"""The quick share of scripts/planted_faults.py, on made-up images."""

import pytest
from support.planted import FAULTS

QUICK = [
    "an infinite pixel, under workers and microbatches",
    "three bad samples in a batch",
    "a transform divides a blank image by its deviation",
    "a file cannot be read",
    "the logarithm of a blank image, and the script refuses the NaN",
    "a square root at 0: a finite loss and a NaN gradient",
    "two equal samples, which fail only together",
    "Adam with eps=0 divides 0 by 0",
    "float16 overflows on one sample, under a GradScaler",
    "a label out of range on the second of two ranks",
    "a spike from one mislabelled image that is not scaled",
    "a glitch that does not repeat",
    "a NaN pixel, and first weights that are not seeded",
]


@pytest.mark.parametrize("name", QUICK)
def test_a_planted_fault_is_explained(name, images):
    FAULTS[name].plant(images)
    report = FAULTS[name].debug()
    assert FAULTS[name].mistakes(report) == [], report
