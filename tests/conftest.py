import gc
import multiprocessing
import os
import random
import sys

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings

# Tests run side by side and start processes of their own, so each keeps to one thread.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL would report each trainer that it makes

# Since Python 3.14 the default is forkserver, under which each pool of workers takes seconds to
# start. The tests of that, and of spawn, choose them in processes of their own.
if sys.platform == "linux":
    multiprocessing.set_start_method("fork", force=True)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=100,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_finish():
    """Spare every later collection of garbage a walk through all that has been imported."""
    gc.freeze()


@pytest.fixture(autouse=True)
def seeded():
    """What a test draws does not depend on which tests came before it in this process."""
    torch.default_generator.manual_seed(0)
    np.random.seed(0)
    random.seed(0)
