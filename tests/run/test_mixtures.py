import os
import signal
import threading
import time

import pytest
import torch
from support.mixtures import Noisy, batches, flat, jitter, sources
from support.processes import on_ranks, started

from paceline import Control, Mix, NotExact, Plan, PlanChanged, Run, Zip, by_step
from paceline.cli.main import main

EVEN = {"a": 1, "b": 1, "c": 1}


def mixed(weights=EVEN, data=None, **options):
    return Plan(Mix(data or sources(), weights, length=20), batch_size=3, steps=24, **options)


def trained(path, plan, steps=99, body=lambda run, step: None, **options):
    seen = {}
    with Run(path, plan, {}, progress=False, **options) as run:
        for step in run.take(steps):
            seen[step.index] = step.batch.tolist()
            body(run, step)
    return seen


def test_weights_changed_by_the_loop_survive_a_stop_at_every_step(tmp_path):
    def body(run, step):
        if step.index % 5 == 1:
            run.replan(weights={"b": step.index % 2})
            run.replan(weights={"c": step.index}, batch_size=2 + step.index % 3)

    seen = {}
    for _ in range(12):
        seen |= trained(tmp_path, mixed().replan(0, steps=12), 1, body)
    expected = mixed().replan(0, steps=12)
    for step in (1, 6, 11):
        expected = expected.replan(
            step + 1, weights={"b": step % 2, "c": step}, batch_size=2 + step % 3
        )
    assert list(seen.values()) == batches(expected)


def test_weights_from_the_command_line_survive_a_kill_and_are_replayed(tmp_path):
    path = tmp_path / "run"

    def steered_and_killed():
        def steer():
            for change in ("weights.a=0", "weights.c=2.5"):
                main(["replan", str(path), change])
            os.kill(os.getpid(), signal.SIGKILL)

        def body(run, step):
            if step.index == 3:
                threading.Thread(target=steer, daemon=True).start()
            time.sleep(0.2 * (step.index >= 3))

        trained(path, mixed(), body=body, checkpoint="100 steps")

    with started(steered_and_killed) as child:
        assert child.exit_code() == -signal.SIGKILL
    first, second = (e["step"] for e in Control(path).journal() if e["event"] == "replan")
    expected = batches(mixed().replan(first, weights={"a": 0}).replan(second, weights={"c": 2.5}))
    assert list(trained(path, mixed()).values()) == expected != batches(mixed())
    main(["replay", str(path), str(tmp_path / "again")])
    assert list(trained(tmp_path / "again", mixed()).values()) == expected


def test_a_long_table_of_weights_comes_back_from_the_journal(tmp_path):
    table = by_step({step: {"a": step % 3} for step in range(70)})

    def body(run, step):
        if step.index == 1:
            run.replan(weights=table)

    seen = trained(tmp_path, mixed(), 5, body) | trained(tmp_path, mixed())
    assert list(seen.values()) == batches(mixed().replan(2, weights=table))


@pytest.mark.parametrize(
    ("plan", "words"),
    [
        (lambda: mixed(EVEN | {"b": 2}), "weight of 'b' from step 0 was 1.0 and is now 2.0"),
        (lambda: mixed(by_step({0: EVEN, 5: EVEN | {"b": 0}})), "step 5 is finished"),
        (lambda: mixed(data=sources({"a": 11, "b": 5, "c": 6})), "source 'b' was 4 samples"),
        (lambda: mixed(data=sources({"a": 11, "c": 7, "b": 4})), "'c' is in the place of 'b'"),
        (lambda: mixed(EVEN | {"d": 1}, sources() | {"d": [1]}), "source 'd' is new"),
        (lambda: Plan(torch.arange(22), batch_size=3), "was a Mix and is now one source"),
    ],
)
def test_other_weights_or_sources_for_finished_steps_are_refused(tmp_path, plan, words):
    trained(tmp_path, mixed(), 6)
    with pytest.raises(PlanChanged, match=words):
        trained(tmp_path, plan(), reopen=True)


def test_reopening_accepts_weights_and_sources_that_differ_only_later(tmp_path):
    seen = trained(tmp_path, mixed(), 6)
    weights = by_step({0: EVEN | {"d": 0}, 6: EVEN | {"a": 0, "d": 5}})
    later = mixed(weights, sources() | {"d": torch.arange(22, 30)})
    with pytest.raises(PlanChanged, match="reopen=True lets"):
        trained(tmp_path, later)
    assert list((seen | trained(tmp_path, later, reopen=True)).values()) == batches(later)


def test_a_new_source_that_would_lengthen_the_epochs_names_the_length_to_keep(tmp_path):
    seen = trained(tmp_path, Plan(Mix(sources(), EVEN), batch_size=3, epochs=2), 10)

    def grown(**length):
        mix = Mix(sources() | {"d": torch.arange(22, 30)}, EVEN | {"d": 0}, **length)
        return Plan(mix, batch_size=3, epochs=2)

    with pytest.raises(PlanChanged, match=r"source 'd' is new.*pass length=22 to the Mix"):
        trained(tmp_path, grown(), reopen=True)
    seen |= trained(tmp_path, grown(length=22), reopen=True)
    assert list(seen.values()) == batches(grown(length=22))


def test_reopening_with_a_later_weight_that_replan_has_replaced_warns(tmp_path, capsys):
    trained(tmp_path, mixed(), 6, lambda run, step: run.replan(weights={"b": 3}))
    without_a = by_step({0: EVEN, 9: EVEN | {"a": 0}})
    trained(tmp_path, mixed(without_a), 1, reopen=True)  # another source's weight: no warning
    without_b = by_step({0: EVEN, 9: EVEN | {"a": 0, "b": 0}})
    with pytest.warns(NotExact, match=r"differs in weights.b, but .* run.replan\(weights="):
        trained(tmp_path, mixed(without_b), 1, reopen=True)
    main(["status", str(tmp_path)])
    assert "weights     a=1  b=3  c=1" in capsys.readouterr().out


@pytest.mark.parametrize("workers", [0, 1])
def test_skip_errors_replaces_a_bad_sample_of_a_zips_second_source(tmp_path, workers):
    pool = Mix({"good": 100 + torch.zeros(3).double(), "bad": Noisy(4, bad=2)})
    plan = Plan(Zip({"a": torch.arange(9), "pool": pool}, {"pool": 2}), batch_size=3, epochs=2)
    with (
        pytest.warns(UserWarning, match="sample 14 could not be read"),
        Run(tmp_path, plan, {}, skip_errors=1, workers=workers, progress=False) as run,
    ):
        found = flat(step.batch["pool"].int().tolist() for step in run)
    assert len(found) == 36 and set(found) == {0, 1, 3, 100} and found.count(100) in (15, 16)


def test_ranks_and_microbatches_slice_every_source_of_a_zip():
    def plan():
        return Plan(Zip(sources(), {"c": 2}), batch_size=7, transform=jitter)

    def train(rank):
        with Run(None, plan(), {}, microbatch_size=2, progress=False) as run:
            return [[(b["a"].tolist(), b["c"].tolist()) for b, _ in s.microbatches] for s in run]

    for batch, *ranks in zip(plan().loader(), *on_ranks(2, train), strict=True):
        parts = flat(ranks)
        assert all(len(c) == 2 * len(a) for a, c in parts)
        assert flat(c for _, c in parts) == batch["c"].tolist()


def test_evaluating_a_mix_with_default_weights_counts_every_sample_once():
    with Run(None, mixed(), {}, progress=False) as run:
        plan = Plan(Mix(sources()), batch_size=5)
        assert run.evaluate(lambda x: {"x": x.double().mean()}, plan)["x"] == pytest.approx(10.5)
