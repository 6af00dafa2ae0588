import os
import subprocess
import sys
from pathlib import Path

import pytest
import shakespeare
import torch

SHORT = ("--steps", 48, "--width", 32, "--microbatch-size", 5)

# torchrun's rendezvous would listen on every interface, so the ranks meet through a file.
RANK = """
import sys, torch.distributed as dist, shakespeare
rendezvous, rank, *argv = sys.argv[1:]
dist.init_process_group("gloo", init_method=rendezvous, rank=int(rank), world_size=2)
shakespeare.main(argv)
dist.destroy_process_group()
"""


@pytest.fixture(scope="module")
def unbroken(example, plays):
    return example("shakespeare", plays, *SHORT)


def test_the_loss_falls(unbroken):
    assert unbroken.rows[0]["loss"] > 4
    assert unbroken.printed("validation loss") < 3.2


def test_a_resumed_run_equals_the_unbroken_one(example, plays, unbroken):
    example("shakespeare", plays, *SHORT, crash_at=15).assert_equals(unbroken)


def test_two_ranks_with_other_microbatches_train_the_same_model(example, plays, unbroken, tmp_path):
    folder, rendezvous = tmp_path / "run", (tmp_path / "rendezvous").as_uri()
    argv = [plays, *SHORT, "--microbatch-size", 7, "--dir", folder]
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", RANK, rendezvous, *map(str, [rank, *argv])],
            cwd=Path(shakespeare.__file__).parent,
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
        )
        for rank in range(2)
    ]
    try:
        assert [rank.wait() for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()

    together = example("shakespeare", plays, *SHORT, folder=folder)
    torch.testing.assert_close(together.state["model"], unbroken.state["model"], atol=1e-4, rtol=0)
    assert together.rows == [pytest.approx(row, abs=1e-4) for row in unbroken.rows]


def test_every_character_of_a_speech_is_a_target_once():
    speech = "To be, or not to be. " * 20
    pieces = shakespeare.passages([speech])
    assert "".join(piece[1:] for piece in pieces) == speech + "\n\n"
    assert max(map(len, pieces)) == shakespeare.CONTEXT + 1
