from pathlib import Path

import pytest
import yaml

from paceline.config import saved
from paceline.config.errors import ConfigError
from paceline.config.files import load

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


def test_no_file_of_a_trained_run_has_the_secret(train):
    train("data.validation.split=${oc.env:TOKEN}")
    files = [path for path in Path("run").rglob("*") if path.is_file()]
    assert [path for path in files if b"hunter2" in path.read_bytes()] == []
    assert load(Path("run/config.yaml")).tree["data"]["validation"]["split"] == "hunter2"
