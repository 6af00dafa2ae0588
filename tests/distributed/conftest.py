from contextlib import closing

import pytest
from support.processes import SharedRanks


@pytest.fixture(scope="module")
def on():
    """`on(size, function)` calls `function(rank)` on ranks that a module's tests share."""
    with closing(SharedRanks(2)) as two, closing(SharedRanks(4)) as four:
        yield lambda size, function: {2: two, 4: four}[size](function)
