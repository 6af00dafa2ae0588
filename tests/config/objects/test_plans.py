import json
from pathlib import Path

import numpy as np
import pytest
from sklearn import model_selection

from paceline.config.errors import ConfigError

SPLIT = "data.validation=null"
NOT_AUGMENTED = "validate={transform: null}"
LABELS = np.repeat(range(4), [70, 10, 10, 10])
PATIENTS = np.array([f"patient {n % 23}" for n in range(100)])
GROUPS = "data.groups={_target_: my_code.patients}"
STREAM = (
    "data.train={_target_: paceline.Stream, factory: {_target_: my_code.rows, _partial_: true}}"
)


def drawn(plan, epoch=0):
    steps = range(plan.steps_before_epoch(epoch), plan.steps_before_epoch(epoch + 1))
    return np.concatenate([plan.indices(step) for step in steps]).tolist()


def sampler(text):
    return f"plan.sampler={{_target_: {text}}}"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("paceline.InOrder, indices: [9, 2]", [2, 9]),
        ("paceline.InOrder, _args_: [[9, 2]]", [2, 9]),
        ("paceline.Shuffle, indices: {start: 4, stop: 7}", [4, 5, 6]),
        ("paceline.Weighted, weights: [0, 1], indices: [3, 8], samples: 3", [8, 8, 8]),
        ("torch.utils.data.RandomSampler", list(range(100))),
        ("torch.utils.data.SubsetRandomSampler, indices: list.txt", [5, 6]),
    ],
)
def test_a_sampler_draws_what_the_config_says(planned, text, expected):
    Path("list.txt").write_text("5\n6\n")
    assert sorted(drawn(planned(sampler(text)).train)) == expected


def test_samplers_go_by_epoch_and_the_last_stays(planned):
    listed = "[{_target_: paceline.InOrder, indices: [1]}, null]"
    plan = planned(f"plan.sampler={listed}").train
    assert [plan.samples_in_epoch(epoch) for epoch in range(4)] == [1, 100, 100, 100]


def test_a_torch_batch_sampler_fixes_the_batches(planned):
    inner = "sampler: {_target_: torch.utils.data.RandomSampler}, batch_size: 30, drop_last: true"
    plans = planned("plan.batch_size=null", sampler(f"torch.utils.data.BatchSampler, {inner}"))
    assert plans.train.total_steps == 12


@pytest.mark.parametrize("data", ["my_code.load", "my_code.pairs"])
def test_balanced_weights_draw_each_class_equally_often(planned, data):
    weighted = sampler("paceline.Weighted, weights: balanced, samples: 4000")
    plan = planned(f"data.train={{_target_: {data}}}", weighted).train
    assert np.bincount(LABELS[drawn(plan)]) == pytest.approx([1000] * 4, rel=0.1)


@pytest.mark.parametrize(
    "holdout",
    ["0.2", "20", "{start: 80, stop: 100}", "{_target_: paceline.holdout, validation: 20}"],
)
def test_a_holdout_never_overlaps_and_ignores_the_seed(planned, holdout):
    plans, reseeded = (planned(SPLIT, f"data.holdout={holdout}", f"plan.seed={n}") for n in (0, 1))
    held = drawn(plans.validations["val"][0])
    assert len(held) == 20
    assert sorted(held + drawn(plans.train)) == list(range(100))
    assert drawn(reseeded.validations["val"][0]) == held


def test_held_out_samples_leave_a_samplers_indices_with_their_weights(planned):
    weighted = sampler("paceline.Weighted, indices: [1, 2, 3], weights: [9, 0, 1], samples: 5")
    assert drawn(planned(SPLIT, "data.holdout=[1]", weighted).train) == [3] * 5


def test_a_sampler_that_could_draw_held_out_samples_is_refused(planned):
    with pytest.raises(ConfigError, match="could draw held-out samples"):
        planned(SPLIT, "data.holdout=0.2", sampler("torch.utils.data.RandomSampler"))


def test_cross_validation_holds_each_sample_out_once(planned):
    folds = [planned(SPLIT, "data.folds=3", f"data.fold={fold}") for fold in range(3)]
    held = [drawn(plans.validations["val"][0]) for plans in folds]
    assert sorted(np.concatenate(held)) == list(range(100))
    assert not any(set(own) & set(drawn(p.train)) for own, p in zip(held, folds, strict=True))


def test_folds_can_come_from_a_target(planned):
    plans = planned(SPLIT, "data.folds={_target_: paceline.kfold, k: 4, seed: 1}", "data.fold=3")
    assert plans.train.samples_in_epoch(0) == 75


def splitter(name, **options):
    return json.dumps({"_target_": f"sklearn.model_selection.{name}", **options})


def sides(plans):
    return sorted(drawn(plans.train)), drawn(plans.validations["val"][0])


@pytest.mark.parametrize(
    ("name", "options"),
    [("StratifiedGroupKFold", {"n_splits": 3}), ("LeaveOneGroupOut", {})],
)
def test_a_scikit_learn_splitter_gets_the_labels_and_the_groups(planned, name, options):
    expected = list(getattr(model_selection, name)(**options).split(LABELS, LABELS, PATIENTS))
    for keys, fold in ((["data.fold=2", "data.folds"], 2), (["data.holdout"], 0)):
        keys[-1] += f"={splitter(name, **options)}"
        assert sides(planned(SPLIT, GROUPS, *keys)) == tuple(map(list, expected[fold]))


def test_a_splitter_that_shuffles_without_a_seed_always_splits_alike(planned):
    holdout = f"data.holdout={splitter('StratifiedShuffleSplit', test_size=0.2)}"
    first, second = (sides(planned(SPLIT, holdout, f"plan.seed={seed}")) for seed in (0, 1))
    assert first == second and np.bincount(LABELS[first[1]]).tolist() == [14, 2, 2, 2]


@pytest.mark.parametrize(
    ("groups", "keys"),
    [
        (GROUPS, ["data.holdout=0.2"]),
        ("data.groups=lines.txt", ["data.holdout=20"]),
        ("data.groups=table.csv", ["data.folds=4", "data.fold=1"]),
        (f"data.groups={[n % 23 for n in range(100)]}", ["data.folds=5", "data.fold=4"]),
    ],
)
def test_with_groups_a_plain_number_puts_no_group_on_both_sides(planned, groups, keys):
    Path("lines.txt").write_text("\n".join(["patient", *PATIENTS, ""]), "utf-8-sig")
    Path("table.csv").write_text("\n".join(["age,Group", *(f'1,"{p}"' for p in PATIENTS)]))
    train, held = sides(planned(SPLIT, groups, *keys))
    assert sorted(train + held) == list(range(100)) and 15 <= len(held) <= 30
    assert not set(PATIENTS[train]) & set(PATIENTS[held])


@pytest.mark.parametrize(
    ("head", "row"), [("", "{g}"), ("Visits, 2024;\n\nage; GROUP \n", "1,5; {g}.0\n;")]
)
def test_a_file_of_groups_splits_as_a_list_of_them(planned, head, row):
    groups, keys = [n % 23 for n in range(100)], (SPLIT, "data.holdout=0.2")
    Path("own.csv").write_text(head + "\n".join(row.format(g=g) for g in groups), newline="\r\n")
    expected = sides(planned(*keys, f"data.groups={groups}"))
    assert sides(planned(*keys, "data.groups=own.csv")) == expected


@pytest.mark.parametrize(
    ("keys", "why"),
    [
        ([GROUPS, f"data.holdout={splitter('KFold')}"], "'patient 0' on both sides"),
        ([GROUPS, "data.holdout=[0, 1]"], "on both sides"),
        ([f"data.holdout={splitter('GroupKFold')}"], "has not got data.groups"),
        (["data.groups=[1, 2]", "data.holdout=0.2"], "data.groups: it has 2 values"),
        ([f"data.groups={[1] * 99 + ['']}", "data.holdout=0.2"], "group of sample 99"),
        ([GROUPS, "validate=null"], "needs data.holdout or data.folds"),
    ],
)
def test_a_split_that_would_leak_or_lacks_its_groups_is_refused(planned, keys, why):
    with pytest.raises(ConfigError, match=why):
        planned(SPLIT, *keys)


def test_weighted_rotating_folds_keep_their_sides_apart_in_every_epoch(planned):
    plans = planned(
        *(SPLIT, "data.folds=3", "data.epochs_per_fold=2", "plan.epochs=null"),
        sampler("paceline.Weighted, weights: balanced"),
        "validate={val: epoch, quick: {every: 2 steps, batch_size: 8, max_steps_per_epoch: 1}}",
    )
    full, quick = (plans.validations[name][0] for name in ("val", "quick"))
    assert plans.train.epochs == 6
    assert drawn(full, 0) == drawn(full, 1) != drawn(full, 2)
    for epoch in range(6):
        assert not set(drawn(plans.train, epoch)) & set(drawn(full, epoch))
        assert len(set(drawn(quick, epoch)) & set(drawn(full, epoch))) == 8


def test_tasks_take_their_labels_from_the_data_and_set_the_epochs(planned):
    tasks = sampler("paceline.Tasks, classes_per_task: 2, epochs_per_task: [1, 2]")
    plan = planned(tasks, "plan.epochs=null", SPLIT, "data.holdout=[0, 99]").train
    assert [sorted(drawn(plan, epoch)) for epoch in range(plan.epochs)] == [
        list(range(1, 80)),
        *[list(range(80, 99))] * 2,
    ]


def test_data_and_batch_size_can_be_functions_of_the_epoch(planned):
    data = "data.train={_target_: my_code.curriculum, _partial_: true}"
    plan = planned(data, "plan.batch_size=my_code.doubling").train
    assert [plan.samples_in_epoch(epoch) for epoch in range(4)] == [20, 40, 60, 80]
    assert [plan.steps_in_epoch(epoch) for epoch in range(4)] == [2, 2, 2, 1]


def test_a_stream_of_unknown_length_trains_but_has_no_thirds_and_no_schedule(cli, train):
    assert "give it a length" in cli("train", "job.yaml", STREAM).mistakes["validate"]
    assert list(cli("train", "job.yaml", STREAM, "validate=epoch").mistakes) == ["scheduler"]
    run = train(STREAM, "validate=epoch", "scheduler=null")
    assert list(run.column("val_loss")) == [6, 10, 12, 13]


def test_validation_is_not_augmented_and_fits_where_a_microbatch_does(planned):
    plain = planned("run.microbatch_size=8").validations["val"][0]
    plan = planned(
        "run.microbatch_size=8", "plan.transform=my_code.jitter", NOT_AUGMENTED
    ).validations["val"][0]
    assert plan.total_steps == 5
    assert plan.batch(0)[0].equal(plain.batch(0)[0])


def test_validation_is_every_epoch_by_default_and_null_turns_it_off(planned):
    assert planned("validate=null").validations == {}
    Path("job.yaml").write_text(Path("job.yaml").read_text().replace("validate: 3/epoch", ""))
    assert str(planned().validations["val"][1]) == "epoch"


MIX = "{_target_: paceline.Mix, sources: {a: {_target_: my_code.load}, b: {_target_: my_code.load}}"
WEIGHTED = MIX + ", weights: {0: {a: 1, b: 0}, 2: {a: 0, b: 1}}}"


def test_a_mix_follows_its_weights_by_step_in_training_and_in_validation(planned):
    plans = planned(f"data.train={WEIGHTED}", f"data.validation={WEIGHTED}")
    assert max(drawn(plans.train)[:32]) < 100 <= min(drawn(plans.train)[32:])
    assert plans.validations["val"][0].indices(1).max() < 100


def test_a_zip_nests_and_takes_a_transform_by_name(planned):
    data = f"{{_target_: paceline.Zip, sources: {{x: {{_target_: my_code.load}}, y: {WEIGHTED}}}}}"
    overrides = f"data.train={data}", SPLIT, "data.holdout=0.2", NOT_AUGMENTED
    plain, plan = (
        planned(*overrides, f"plan.transform={{y: {f}}}") for f in ("null", "my_code.jitter")
    )
    before, after = plain.train.batch(0), plan.train.batch(0)
    assert before["x"][0].equal(after["x"][0]) and not before["y"][0].equal(after["y"][0])
    assert plan.train.samples_in_epoch(0) == 80


def test_only_a_mix_without_weights_can_be_split(planned):
    assert len(drawn(planned(f"data.train={MIX}}}", SPLIT, "data.holdout=0.2").train)) == 160
    with pytest.raises(ConfigError, match=r"data.holdout: a Mix with weights"):
        planned(f"data.train={WEIGHTED}", SPLIT, "data.holdout=0.2")


def test_data_keeps_its_own_order_unless_a_sampler_is_given(planned):
    data = "data.train={_target_: support.mixtures.Blocks, size: 40}"
    assert drawn(planned(data).train) == list(range(40))
    plan = planned(data, "plan.sampler=[{_target_: paceline.Shuffle}, null]").train
    assert drawn(plan) != list(range(40)) == drawn(plan, 1)
