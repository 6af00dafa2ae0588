from pathlib import Path

import pytest
from omegaconf import OmegaConf

from paceline.config.errors import ConfigError
from paceline.config.files import load


def tree_of(text, *overrides):
    Path("own.yaml").write_text(text)
    source = load(Path("own.yaml"), overrides)
    source.mistakes.report()
    return source.tree


def test_a_rate_with_an_exponent_is_a_number_in_files_and_overrides():
    assert tree_of("a: 1e-3", "b=2E-4") == {"a": 0.001, "b": 0.0002}


def test_a_config_extends_others_key_by_key_and_the_last_wins():
    Path("short.yaml").write_text("plan: {epochs: 1, seed: 5}")
    tree = tree_of("extends: [job.yaml, short.yaml]\nplan: {seed: 7, batch_size: [8]}")
    assert tree["plan"] == {"epochs": 1, "seed": 7, "batch_size": [8]}
    assert tree["validate"] == "3/epoch"


def test_another_target_does_not_inherit_arguments():
    tree = tree_of("extends: job.yaml\nmodel: {_target_: a.b}", "optimizer={_target_: c.d}")
    assert (tree["model"], tree["optimizer"]) == ({"_target_": "a.b"}, {"_target_": "c.d"})


def test_overriding_the_target_alone_keeps_its_arguments():
    tree = tree_of("extends: job.yaml", "optimizer._target_=a.b")
    assert tree["optimizer"] == {"_target_": "a.b", "lr": 0.1}


def test_overrides_reach_into_lists_and_interpolations_follow_them():
    assert tree_of("a: [{b: 1}]\nc: ${a.0.b}", "a.0.b=2") == {"a": [{"b": 2}], "c": 2}


def test_code_beside_an_extended_config_is_importable(cli, monkeypatch):
    Path("sub").mkdir()
    Path("sub/own.yaml").write_text("extends: ../job.yaml")
    monkeypatch.chdir("sub")
    assert "14 steps" in cli("plan", "own.yaml").out


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_the_same(encoding):
    Path("own.yaml").write_text(Path("job.yaml").read_text(), encoding, newline="\r\n")
    assert load(Path("own.yaml")).tree == load(Path("job.yaml")).tree


@pytest.mark.parametrize(
    ("text", "overrides", "why"),
    [
        ("", [], "has no keys"),
        ("- 1", [], "has no keys"),
        ("a: 1\nb: [1", [], "from line 2"),
        ("a:\n\tb: 1", [], "line 2, column 1.*not tabs"),
        ("a: 1\nb:\xa02\nc: 3", [], "from line 2.*plain space"),
        ("a: 1\na: 2", [], "duplicate key a"),
        ("extends: own.yaml", [], "extends itself"),
        ("extends: gone.yaml", [], "gone.yaml: No such file"),
        ("extends: .", [], "it is a folder"),
        ("extends: {a: 1}", [], "must be a path"),
        ("a: ${b}\nc: ???", [], r"(?s)a: .*'b' not found.*c: is \?\?\?"),
        ("a: 1", ["plan.epochs", "6"], "plan.epochs: it is not KEY=VALUE"),
        ("a: epoch", ["a.b=1"], "a is 'epoch', and has no keys"),
        ("a: 1", ["a=[16,", "32]"], "quote an override that has spaces"),
        ("a: [1]", ["a.3=1"], "a.3=1: .*out of range"),
        pytest.param("#" * 2**21, [], "larger than 1 MiB", id="huge"),
    ],
)
def test_a_file_or_override_that_cannot_be_read_is_refused_with_its_cause(text, overrides, why):
    with pytest.raises(ConfigError, match=why):
        tree_of(text, *overrides)


def doubling(first, template):
    """40 keys, each of which uses the one before it twice."""
    lines = [
        f"k{n}: " + template.replace("OWN", f"k{n}").replace("@", f"k{n - 1}") for n in range(1, 40)
    ]
    return "\n".join([f"k0: {first}", *lines])


@pytest.mark.parametrize(
    ("text", "overrides", "why"),
    [
        ("model: {a: '${loss}', b: '${loss}'}\nloss: {a: '${model}', b: '${model}'}", [], "itself"),
        ("a: ${b}${b}\nb: ${a}${a}", [], "a: .*refers back to itself"),
        (doubling("[1]", "['${@}', '${@}']"), [], "more than 50,000 values"),
        (doubling("x", "${@}${@}"), [], "4 MiB of text"),
        (doubling("x", "${oc.select:@}${oc.select:@}"), [], "4 MiB of text"),
        (doubling("x" * 9999, "${oc.create:[${@},${@}]}"), [], "4 MiB of text"),
        (doubling("''", "${@}${@}"), ["k39.a.b=1"], "k39 is '', and has no keys"),
        (doubling("&k0 [1]", "&OWN [*@, *@]"), [], "too many YAML nodes"),
        ("a: 1", ["a={" + doubling("&k0 [1]", "&OWN [*@, *@]").replace("\n", ", ") + "}"], "nodes"),
        ("a: &a [*a]", [], "recursive aliases"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_circular_or_exponential_config_is_refused(text, overrides, why):
    with pytest.raises(ConfigError, match=why):
        tree_of(text, *overrides)


def test_configs_that_extend_each_other_exponentially_are_refused():
    for n in range(40):
        Path(f"{n}.yaml").write_text(f"extends: [{n + 1}.yaml, {n + 1}.yaml]")
    Path("40.yaml").write_text("a: 1")
    with pytest.raises(ConfigError, match="more than 100 files"):
        load(Path("0.yaml"))


def test_each_reference_is_evaluated_once():
    assert tree_of(doubling("''", "${@}${@}"), "k38={a: 1}", "k39=${k37}")["k39"] == ""


@pytest.mark.parametrize(
    "text",
    [
        "a: ${b}-${c}\nb: ${c}\nc: 2",
        "a: {x: 1, y: '${b.x}', z: '${.x}'}\nb: ${a}",
        "a: ${b.${c}}\nb: {x: ['${c}']}\nc: x",
        "a: ${oc.select:b,0}\nb: ${oc.select:gone,${c}}\nc: ${oc.decode:'[1, 2]'}",
        "a: ${oc.dict.values:b}\nb: {x: '${c}'}\nc: null",
        "a: ${b}!\nb: \\${c} \\\\${c} \\\\\\${c}\nc: 1",
    ],
)
def test_interpolations_mean_what_they_mean_to_omegaconf(text):
    assert tree_of(text) == OmegaConf.to_container(OmegaConf.create(text), resolve=True)
