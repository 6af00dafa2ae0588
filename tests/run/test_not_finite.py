"""A run says at once when its weights stop being finite, and only then."""

import math
import warnings

import pytest
import torch
from support.processes import on_ranks
from support.training import make_plan, make_state, on_step, train, update

from paceline import Control, NotExact, RewindOnSpike, Run
from paceline.cli.report import as_text


def poison(run):
    run.state["model"][0].weight.data.fill_(math.nan)


def test_the_run_and_its_status_say_since_which_step(tmp_path, capsys):
    def then(run, step):
        on_step(4, poison)(run, step)
        said.append((run.not_finite_since, "not finite" in capsys.readouterr().err))

    said = []
    train(tmp_path, then, steps=8)
    assert said == [(None, False)] * 6 + [(5, True), (5, False)]
    assert "not finite  the weights, since step 5" in as_text(Control(tmp_path).status())
    train(tmp_path, steps=1)
    assert f"since step 5; to find the cause: paceline debug {tmp_path}" in capsys.readouterr().err


def test_a_loop_that_logs_nothing_hears_of_it_at_the_next_checkpoint(tmp_path, capsys):
    with Run(tmp_path, make_plan(), make_state(make_plan()), checkpoint="4 steps") as run:
        for step in run:
            on_step(5, poison)(run, step)
    assert run.not_finite_since == 7 and "at step 7 or before" in capsys.readouterr().err


def test_a_rewind_to_finite_weights_takes_it_back(tmp_path):
    train(tmp_path, on_step(4, poison), checkpoint="4 steps", keep=1)
    assert Control(tmp_path).rewind(5) == 4  # the newest finite checkpoint was not pruned
    assert Control(tmp_path).status().not_finite_since is None


def test_a_value_that_is_not_finite_is_no_alarm_while_the_weights_are(tmp_path, capsys):
    train(tmp_path / "metric", lambda run, step: run.log(precision=math.nan, norm=math.inf))

    def spike(run, step):
        if step.index == 4 and not spiked:
            spiked.append(poison(run))
            run.log(watched=math.nan)
        else:
            run.log(watched=1.0)
        run.check(RewindOnSpike("watched"))

    spiked = []
    train(tmp_path / "rewound", spike)
    assert spiked and "not finite" not in capsys.readouterr().err


def test_every_rank_knows_of_one_ranks_weights(tmp_path):
    def since(rank):
        with Run(None, make_plan(), make_state(make_plan())) as run:
            for step in run.take(4):
                if (step.index, rank) == (2, 1):
                    poison(run)
                update(run, step)
        return run.not_finite_since

    assert on_ranks(2, since) == [2, 2]


def test_a_restart_from_the_old_runs_weights_says_so(tmp_path, capsys):
    state = make_state(make_plan())
    train(tmp_path / "run", state=state, steps=2)
    with pytest.warns(NotExact, match=r"state\['model'\] are the old run's"):
        train(tmp_path / "run", state=state, steps=2, if_exists="restart")
    assert "anew" not in capsys.readouterr().err
    for layer in (state["model"][0], state["model"][-1]):
        torch.nn.init.zeros_(layer.weight)
    with warnings.catch_warnings(action="error"):
        train(tmp_path / "run", state=state, steps=2, if_exists="restart")
    assert "starting anew" in capsys.readouterr().err
