from paceline.rerun.records import Record
from paceline.rerun.verify.compare import Difference, differences


def run(*visits):
    """One rank's record of these (step, batch) pairs."""
    steps = [
        dict(step=step, batch=batch, indices=0, state={}, tensors={}) for step, batch in visits
    ]
    end = dict(status="running", next_step=visits[-1][0] + 1, rows=[])
    return [Record([dict(first_step=0, state={}), *steps, end])]


def test_steps_that_a_run_repeats_are_compared_in_the_order_in_which_they_came():
    one = run((0, "a"), (1, "b"), (2, "c"), (1, "d"), (2, "e"))
    other = run((0, "a"), (1, "b"), (2, "X"), (1, "X"), (2, "e"))
    assert differences(one, other, 3) == [Difference(2, 0, "batch"), Difference(1, 0, "batch")]


def test_going_back_to_a_later_checkpoint_is_no_difference():
    one = run((0, "a"), (1, "b"), (0, "a"), (1, "c"))
    assert differences(one, run((0, "a"), (1, "b"), (1, "c")), 2) == []
