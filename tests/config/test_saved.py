import shutil
from pathlib import Path

import pytest
import yaml

from paceline.config import saved
from paceline.config.errors import ConfigError
from paceline.config.files import load
from paceline.config.withheld import leaves

SAVED = Path("saved.yaml")


@pytest.fixture(autouse=True)
def token(monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2")


def source_of(text, *overrides):
    Path("own.yaml").write_text(text)
    source = load(Path("own.yaml"), overrides)
    source.mistakes.report()
    return source


@pytest.mark.parametrize(
    ("text", "overrides", "value"),
    [
        (r"a: \${name}", [], "${name}"),
        (r"a: x\\\${name}\y", [], r"x\${name}\y"),
        ("a: ${b}\nb: ['\\${oc.env:TOKEN}']", [], ["${oc.env:TOKEN}"]),
        ("a: ${oc.env:TOKEN}", [], "hunter2"),
        ("a: Bearer ${b}!\nb: ${c}\nc: ${oc.env:TOKEN}", [], "Bearer hunter2!"),
        ("a: ${b}\nb: {x: '${oc.env:TOKEN}', y: '${.x}'}", [], {"x": "hunter2", "y": "hunter2"}),
        ("a: ${oc.${b}:TOKEN}\nb: env", [], "hunter2"),
        ("a: 1", ["a=${oc.env:TOKEN}"], "hunter2"),
        ("a: {x: '${oc.env:TOKEN}'}", ["a={y: 1}"], {"x": "hunter2", "y": 1}),
        ("a: ${oc.create:{x:${oc.env:TOKEN}}}", ["b=1"], {"x": "hunter2"}),
    ],
)
def test_a_saved_config_loads_to_the_same_values_and_has_no_secret(text, overrides, value):
    source = source_of(text, *overrides)
    saved.save(source, SAVED, 0)
    assert "hunter2" not in SAVED.read_text()
    again = load(SAVED)
    assert again.tree == source.tree
    assert again.tree["a"] == value
    assert saved.changes(source, SAVED) == []


def test_an_override_is_not_merged_into_a_mapping_that_would_then_be_saved_with_its_secret():
    with pytest.raises(ConfigError, match="comes from a resolver"):
        source_of("a: ${oc.create:{x:${oc.env:TOKEN}}}", "a={y: 1}")


def test_a_reference_to_another_key_is_saved_as_its_value():
    saved.save(source_of("a: ${b}\nb: 2\nc: ${oc.env:TOKEN}"), SAVED, 0)
    assert yaml.safe_load(SAVED.read_text())["a"] == 2


@pytest.mark.parametrize("earlier", ["${oc.env:TOKEN}", "hunter2"])
def test_the_copy_of_an_earlier_config_has_no_secret(earlier):
    saved.save(source_of(f"optimizer: {{key: ['{earlier}']}}\nb: 1"), SAVED, 0)
    source = source_of("optimizer: {key: ['${oc.env:TOKEN}']}\nb: 2")
    assert saved.changes(source, SAVED) == ["b"]
    saved.save(source, SAVED, 5)
    for path in (SAVED, Path("saved-before-step-5.yaml")):
        assert yaml.safe_load(path.read_text())["optimizer"] == {"key": ["${oc.env:TOKEN}"]}


def test_no_file_of_a_trained_run_has_the_secret(train, monkeypatch):
    monkeypatch.setenv("TOKEN", secret := "2retnuh".upper())  # a run keeps this file's source
    train("data.validation.split=${oc.env:TOKEN}")
    files = [path for path in Path("run").rglob("*") if path.is_file()]
    assert [path for path in files if secret.encode() in path.read_bytes()] == []
    assert load(Path("run/config.yaml")).tree["data"]["validation"]["split"] == secret


@pytest.mark.parametrize(
    ("text", "overrides", "key"),
    [
        ("a: {token: hunter2, header: 'Bearer ${a.token}'}", [], "a.token"),
        ("a: 1", ["a=https://me:hunter2@host/x"], "a"),
        ("a: ['s3://bucket/x?sig=hunter2']", [], "a.0"),
    ],
)
def test_a_typed_secret_is_not_saved_and_is_asked_for_again(text, overrides, key):
    source = source_of(text, *overrides)
    saved.save(source, SAVED, 0)
    assert "hunter2" not in SAVED.read_text() + Path("hyperparameters.json").read_text()
    with pytest.raises(ConfigError, match=f"a mistake\n  {key}: .* pass {key}="):
        load(SAVED).mistakes.report()
    again = load(SAVED, [f"{key}={dict(leaves(source.tree))[key]}"])
    again.mistakes.report()
    assert again.tree == source.tree and saved.changes(again, SAVED) == []


@pytest.mark.parametrize(
    "override",
    [
        "model.token=[hunter2",
        "run=https://me:hunter2@host",
        "model={_target_: my_code.Net, token: [hunter2",
    ],
)
def test_no_error_quotes_a_secret(cli, override):
    result = cli("train", "job.yaml", override)
    assert result.status == 2 and "hunter2" not in result.err


def test_a_mistake_under_the_name_of_a_secret_can_be_read(cli):
    mistakes = cli("train", "job.yaml", "model.token=hunter2").mistakes
    assert mistakes["model.token"].startswith("Net has no such argument")


def as_released(run):
    """Its config, as version 0.2 saved it."""
    tree = yaml.safe_load((path := Path(run, "config.yaml")).read_text())
    tree |= {"folders": list(tree["folders"].values()), "validate": "3/epoch"}
    path.write_text(yaml.safe_dump(tree))


@pytest.mark.parametrize("is_old", [False, True])
def test_a_run_uses_the_code_of_its_own_copy_of_the_project(train, tmp_path_factory, is_old):
    train("plan.epochs=1", folder="runs/a")
    if is_old:
        as_released("runs/a")
    copy, alone = tmp_path_factory.mktemp("copy"), tmp_path_factory.mktemp("alone") / "runs/a"
    shutil.copytree(".", copy, dirs_exist_ok=True)
    shutil.copytree("runs/a", alone)
    assert load(copy / "runs/a/config.yaml").folders == (copy,)
    assert load(alone / "config.yaml").folders == load(Path("runs/a/config.yaml")).folders
    assert load(alone / "config.yaml").folders == (Path.cwd(),)


def test_a_released_config_whose_validation_names_no_transform_trains_as_it_did(cli, train):
    run = train("plan.transform=my_code.jitter", "validate={every: 3/epoch, transform: null}")
    as_released("run")
    train(config="run/config.yaml", folder="again").assert_equals(run)
    assert "differs" not in cli("train", "run/config.yaml").err


def test_a_resume_keeps_the_recorded_hyperparameters_unless_the_config_has_changed():
    saved.save(source_of("a: 1"), SAVED, 0)
    (recorded := Path("hyperparameters.json")).write_text('{"a": "as it was spelt"}')
    saved.save(source_of("a: 1"), SAVED, 5)
    assert "as it was spelt" in recorded.read_text()
    saved.save(source_of("a: 2"), SAVED, 5)
    assert yaml.safe_load(recorded.read_text()) == {"a": 2}
