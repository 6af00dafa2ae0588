from contextlib import ExitStack, closing

import pytest
from support.processes import SharedRanks


@pytest.fixture(scope="module")
def on():
    """`on(size, function)` calls `function(rank)` on ranks that a module's tests share."""
    with ExitStack() as stack:
        ranks = {size: stack.enter_context(closing(SharedRanks(size))) for size in (1, 2, 3, 4)}
        yield lambda size, function: ranks[size](function)
