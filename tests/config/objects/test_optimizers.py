import pytest

SCHEDULERS = "torch.optim.lr_scheduler"


def rates(train, scheduler, *overrides):
    run = train(f"scheduler={{_target_: {SCHEDULERS}.{scheduler}}}", *overrides)
    return list(run.column("lr").values())


@pytest.mark.parametrize(
    ("scheduler", "schedule", "key", "length"),
    [
        ("OneCycleLR, max_lr: 0.1", "step", "total_steps", 14),
        ("CosineAnnealingLR", "step", "T_max", 14),
        ("CosineAnnealingLR", "epoch", "T_max", 4),
        ("CosineAnnealingLR, T_max: 3", "step", "T_max", 3),
        ("LinearLR", "5 steps", "total_iters", 2),
        ("PolynomialLR", "2/epoch", "total_iters", 7),
    ],
)
def test_a_schedulers_length_is_the_number_of_its_steps(train, scheduler, schedule, key, length):
    run = train(f"scheduler={{_target_: {SCHEDULERS}.{scheduler}}}", f"schedule={schedule}")
    assert run.state["scheduler"][key] == length


def test_a_scheduler_can_step_by_epoch(train):
    expected = [0.1] * 7 + [0.05] * 4 + [0.025] * 2 + [0.0125]
    assert rates(train, "ExponentialLR, gamma: 0.5", "schedule=epoch") == expected


def test_a_plateau_scheduler_follows_the_validation(train):
    never_gains = "ReduceLROnPlateau, patience: 0, factor: 0.5, mode: max"
    assert rates(train, never_gains, "validate=epoch")[-3:] == [0.05, 0.05, 0.025]


def test_a_schedule_that_a_plateau_scheduler_would_ignore_is_refused(cli):
    plateau = f"scheduler={{_target_: {SCHEDULERS}.ReduceLROnPlateau}}", "schedule=epoch"
    assert "whenever val_loss is logged" in cli("plan", "job.yaml", *plateau).mistakes["schedule"]
    assert cli("plan", "job.yaml", *plateau, "validate=epoch").status == 0


def test_each_part_of_a_sequence_lasts_until_the_next_milestone(train):
    warm = f"{{_target_: {SCHEDULERS}.LinearLR, start_factor: 0.5}}"
    cool = f"{{_target_: {SCHEDULERS}.LinearLR, start_factor: 1, end_factor: 0}}"
    used = rates(train, f"SequentialLR, milestones: [4], schedulers: [{warm}, {cool}]")
    assert [used[step] for step in (0, 2, 4, 13)] == pytest.approx([0.05, 0.075, 0.1, 0.01])


def test_a_cycle_of_another_length_than_the_plans_is_refused(cli):
    mistakes = cli("train", "job.yaml", "scheduler.total_steps=452").mistakes
    assert "comes from the plan, and is 14" in mistakes["scheduler.total_steps"]


def test_parameter_groups_come_from_a_function_of_the_model(train):
    run = train("scheduler=null", "optimizer.params={_target_: my_code.groups}")
    assert (run.rows[0]["lr"], run.rows[0]["optimizer.1.lr"]) == (0.1, 0.5)


def test_a_schedule_ends_with_a_plan_by_step_and_samples(train):
    plan = "plan.batch_size={0: 10, 3: 25}", "plan.epochs=null", "plan.samples=140"
    found = rates(train, "OneCycleLR, max_lr: 0.1", *plan, "plan.span_epochs=true")
    assert len(found) == 3 + 5 and found[-1] == pytest.approx(0.1 / 25 / 1e4)
