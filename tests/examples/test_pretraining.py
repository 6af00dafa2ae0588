import time

import pretraining
import pytest
import torch
from support.training import send

from paceline import Packed, Run
from paceline.cli.main import main as paceline
from paceline.run.between_steps import _POLL

STEPS, CHANGE = 36, 13  # a checkpoint is saved every 3 steps


class SteeredRun(Run):
    """Is sent `weights.plays=0` from outside, in the step before CHANGE."""

    def __iter__(self):
        for step in super().__iter__():
            if step.index == CHANGE - 1:
                send(self, "replan", weights={"plays": 0})
                time.sleep(_POLL)  # or a quick step would end before the run looks for commands
            yield step


@pytest.fixture(scope="module")
def pretrain(example, plays, sst, tmp_path_factory):
    small = ["--shards", tmp_path_factory.mktemp("corpora") / "shards", "--width", 16]

    def run(*arguments, steps=STEPS, **options):
        return example("pretraining", plays, sst, *small, "--steps", steps, *arguments, **options)

    return run


@pytest.fixture(scope="module")
def steered(pretrain):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pretraining, "Run", SteeredRun)
        return pretrain()


def test_a_token_sees_only_the_earlier_tokens_of_its_own_document():
    model = pretraining.Transformer(16)

    def logits(*documents):
        sample = Packed(documents, 8)[0]
        return model(sample["input_ids"][None], sample["position_ids"][None])[0]

    together = logits([1, 2, 3], [4, 5, 6, 7, 8])
    torch.testing.assert_close(together[3:7], logits([4, 5, 6, 7])[:4])
    assert not torch.allclose(together[4], logits([9, 5])[1], atol=1e-3)


def test_each_source_has_its_own_loss_until_its_weight_is_set_to_zero(steered):
    before, after = steered.rows[:CHANGE], steered.rows[CHANGE:]
    for row in before:
        lower, higher = sorted([row["loss_plays"], row["loss_reviews"]])
        assert lower < row["loss"] < higher
    assert not any("loss_plays" in row for row in after)
    assert [row["loss_reviews"] for row in after] == [row["loss"] for row in after]
    assert steered.printed("reviews") < 4 < before[0]["loss_reviews"]


def test_a_replay_that_crashes_just_after_the_change_resumes_to_the_same_end(
    pretrain, steered, tmp_path
):
    paceline(["replay", str(steered.folder), str(tmp_path / "replay")])
    pretrain(folder=tmp_path / "replay", crash_at=CHANGE + 1).assert_equals(steered)


def test_a_forked_cooldown_keeps_the_past_and_the_weights_and_decays_the_rate(
    pretrain, steered, tmp_path
):
    paceline(["fork", str(steered.folder), str(tmp_path / "cooldown"), "--step", "21"])
    rows = pretrain("--cooldown", 4, steps=25, folder=tmp_path / "cooldown").rows
    assert rows[:22] == steered.rows[:22]
    assert [row["lr"] for row in rows[21:]] == pytest.approx([0.01, 0.0075, 0.005, 0.0025])
    assert not any("loss_plays" in row for row in rows[21:])
