import json
import shutil

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from starlette.testclient import TestClient
from support import TESTS

from paceline import Plan, Run
from paceline.cli.results import compare
from paceline.dashboard.app import create_app
from paceline.dashboard.guard import Address
from paceline.dashboard.texts import from_text
from paceline.store.branch import fork

OF_A_RUN = ["run", "csv", "journal", "config", "step", "positions", "gallery"]
OF_A_RUN += ["provenance", "debugged"]
OF_A_RUN = [f"/page/{route}" for route in OF_A_RUN]
READS = ["/", "/page/runs", "/page/ranking", "/page/curves", "/page/mean_curves", *OF_A_RUN]


def client_for(root):
    client = TestClient(create_app(root, Address("127.0.0.1"), "secret"), "http://127.0.0.1:8642")

    def ask(path, *, method="GET", token="secret", headers=None, body=None, **query):
        params = {"token": token, "last": 100} | query
        return client.request(method, path, params=params, headers=headers, json=body)

    return ask


@pytest.fixture
def served(tmp_path, record):
    """A folder with the run "a". Beside it lies the run "private", which is not served."""
    record(tmp_path / "private")
    return record(tmp_path / "served" / "a").parent


@pytest.fixture
def ask(served):
    return client_for(served)


def statuses(ask):
    return {run["name"]: run["status"] for run in ask("/page/runs").json()["runs"]}


@pytest.mark.parametrize("token", ["", "wrong", "secre", "sécret"])
def test_nothing_of_a_run_is_given_or_done_without_the_token(ask, token):
    assert {ask(path, run="a", token=token).status_code for path in READS} == {401}
    assert ask("/page/command", method="POST", run="a", token=token).status_code == 401
    assert {ask(path, run="a").status_code for path in READS} == {200}


def test_a_foreign_host_is_refused_even_with_the_token(ask):
    for path in [*READS, "/static/main.js"]:
        assert ask(path, run="a", headers={"host": "rebound.test:8642"}).status_code == 403


@pytest.mark.parametrize(
    ("listening", "header", "answers"),
    [
        ("127.0.0.1", "localhost:9000", True),
        ("127.0.0.1", "LOCALHOST", True),
        ("127.0.0.1", "[::1]:9000", True),
        ("127.0.0.1", "[::1]", True),
        ("127.0.0.1", "", False),
        ("127.0.0.1", "localhost.other.test", False),
        ("127.0.0.1", "192.0.2.7:8642", False),
        ("node.test", "node.test:8642", True),
        ("0.0.0.0", "192.0.2.7:8642", True),
        ("0.0.0.0", "other.test:8642", False),
    ],
)
def test_the_host_must_name_where_it_listens(listening, header, answers):
    assert Address(listening).answers_to(header) is answers


@pytest.mark.parametrize(
    ("origin", "code"),
    [
        ("http://other.test", 403),
        ("http://127.0.0.1:9999", 403),
        ("null", 403),
        ("http://127.0.0.1:8642", 200),
    ],
)
def test_only_its_own_page_may_send_commands(ask, origin, code):
    sent = {"headers": {"origin": origin}, "body": {"command": "stop"}}
    assert ask("/page/command", method="POST", run="a", **sent).status_code == code


def test_the_page_may_load_only_its_own_files_and_cannot_be_framed(ask):
    policy = ask("/").headers["content-security-policy"]
    assert "default-src 'self'" in policy
    assert "frame-ancestors 'none'" in policy
    assert "unsafe" not in policy


def test_uplot_is_served_with_its_licence(ask):
    assert "MIT License" in ask("/static/uplot/LICENSE").text
    assert "javascript" in ask("/static/uplot/uPlot.esm.js").headers["content-type"]


def test_no_name_reaches_a_run_outside_the_folder(ask, served):
    private = served.with_name("private")
    (served / "link").symlink_to(private)
    (served / "loop").symlink_to(served / "loop")
    for name in ("../private", "a/../../private", str(private), "link", "loop", "absent"):
        assert {ask(path, run=name).status_code for path in OF_A_RUN} == {404}
        assert ask("/page/command", method="POST", run=name, body={"command": "stop"}).is_error
    assert ask("/static/%2e%2e/routes.py").status_code == 404
    assert statuses(ask) == {"a": "finished"}


@pytest.mark.parametrize("file", ["run.json", "status.json", "journal.jsonl", "metrics.jsonl"])
def test_a_run_whose_file_is_a_link_to_the_outside_is_refused(ask, served, file):
    assert ask("/page/curves", run="a").json()[0]["curves"]
    (served / "a" / file).unlink()
    (served / "a" / file).symlink_to(served.with_name("private") / file)
    assert {ask(path, run="a").status_code for path in OF_A_RUN} == {403}
    assert not ask("/page/curves", run="a").json()[0]["curves"]
    assert statuses(ask) == {"a": "unreadable"}


def test_checkpoints_on_another_disk_are_left_out_and_the_rest_is_shown(ask, served):
    shutil.rmtree(served / "a" / "checkpoints")
    (served / "a" / "checkpoints").symlink_to(served.with_name("private") / "checkpoints")
    assert ask("/page/run", run="a").json()["checkpoints"] == []


def test_runs_are_found_at_depth_and_a_corrupt_one_hides_no_other(ask, served, record):
    record(served / "sweep" / "seed 1")
    record(served / ".hidden")
    (record(served / "broken") / "run.json").write_text("{")
    assert statuses(ask) == {"a": "finished", "broken": "unreadable", "sweep/seed 1": "finished"}
    assert "corrupt" in ask("/page/run", run="broken").text


def test_a_single_run_is_served_from_its_own_folder(served):
    ask = client_for(served / "a")
    assert statuses(ask) == {".": "finished"}
    run, epochs = ask("/page/run", run=".").json(), ask("/page/journal", run=".").json()["epochs"]
    assert [(row["steps"], row["batch_size"]) for row in epochs] == [(10, 2), (5, 4)]
    assert [saved["step"] for saved in run["checkpoints"]] == [15, 10]


def test_a_fork_names_its_parent_only_if_that_is_served_too(ask, served):
    fork(served / "a", served / "forks" / "b", 10)
    fork(served.with_name("private"), served / "c", 10)
    assert ask("/page/run", run="forks/b").json()["parent"] == "a"
    assert ask("/page/run", run="c").json()["parent"] is None


def test_values_that_json_lacks_travel_as_strings(ask, served, record):
    record(served / "b", lambda step: {"loss": float("nan"), "norm": float("-inf")})
    metrics = ask("/page/run", run="b").json()["status"]["metrics"]
    assert metrics == {"loss": "NaN", "norm": "-Infinity"}
    loss, norm = ask("/page/curves", run="b").json()[0]["curves"]
    assert loss["latest"] == {"step": 14, "value": "NaN"}
    assert set(norm["not_finite"]["values"]) == {"-Infinity"}


def test_the_download_is_the_runs_own_csv(ask, served, record):
    path = record(served / 'a "b" é')
    response = ask("/page/csv", run=path.name)
    assert response.content == (path / "metrics.csv").read_bytes()
    assert response.headers["content-disposition"].endswith("''a%20%22b%22%20%C3%A9.csv")


@pytest.mark.parametrize("query", [{"width": 0}, {"smooth": 0}, {"first": "x"}, {"last": 2**70}])
def test_a_senseless_view_is_refused(ask, query):
    assert ask("/page/curves", run="a", **query).status_code == 400


@pytest.mark.parametrize("body", [None, [], {"command": "export"}, {"command": "set", "values": 1}])
def test_a_malformed_command_is_refused(ask, body):
    assert ask("/page/command", method="POST", run="a", body=body).status_code == 400


def test_a_command_to_an_ended_run_says_how_it_ended(ask):
    response = ask("/page/command", method="POST", run="a", body={"command": "pause"})
    while (sent := response.json())["state"] == "waiting":
        response = ask("/page/answer", number=sent["id"])
    assert "finished at step 15" in sent["message"]


@pytest.mark.parametrize(
    ("text", "default", "value"),
    [
        ("10,000", 0, 10_000),
        (" 1 000 000", 0, 10**6),
        ("1e6", 0, 10**6),
        ("1,50", 0, "1,50"),
        ("0,001", 0, "0,001"),
        ("1,500", 0.0, "1,500"),
        ("10,000", "", "10,000"),
    ],
)
def test_thousands_may_be_marked_where_that_is_not_ambiguous(text, default, value):
    assert from_text(text, default) == value


def test_no_reply_holds_a_secret_that_an_old_folder_has_in_clear_text(ask, served):
    url, path = "https://me:hunter2@host/a.tar?sig=hunter2", served / "hf_token=kept"
    plan = Plan(range(2), batch_size=1)
    with Run(path, plan, {}, config={"data": "PLANTED", "api": "PLAIN"}, progress=False) as run:
        for _ in run:
            run.show(story="read PLANTED")
            run.log(loss=len(run.knob("source", "PLANTED") + run.knob("api", "PLAIN")))
            run.set(source="PLANTED ", api="PLAIN ")
            run.stop("PLANTED")
    for file in path.glob("*.json*"):
        text = file.read_text().replace("PLANTED", url).replace("PLAIN", "hunter2")
        file.write_text(text.replace('"api"', '"api_key"'))
    with Run(served / "b", plan, {}, config={"data": "other"}):
        pass
    replies = {route: ask(route, run=path.name, over="data").text for route in READS}
    replies["media"] = ask("/page/media", run=path.name, name="story").text
    replies["diff"] = ask("/page/diff", run=[path.name, "b"]).text
    replies["error"] = ask("/page/media", run=path.name, name=url).text
    assert [route for route, text in replies.items() if "hunter2" in text] == []
    for route in ("runs", "run", "journal", "config", "gallery"):
        assert "https://***@host/a.tar" in replies[f"/page/{route}"]
    assert "https://***@host/a.tar" in replies["diff"]
    assert path.name in statuses(ask)


def test_runs_are_ranked_and_grouped_as_by_compare_and_a_band_is_their_mean(tmp_path):
    def train(name, lr, fold, scale):
        plan, config = Plan(range(3 + fold), batch_size=1, epochs=3), {"lr": lr, "fold": fold}
        with Run(tmp_path / name, plan, {}, config=config, if_exists="restart") as run:
            for step in run:
                if step.ends_epoch:
                    loss = scale * (1 + fold) / (1 + step.epoch)
                    run.log(val_aux_loss=-loss, val_loss=loss, previous_error=loss, odd=1)

    def compared(*options):
        return json.loads(CliRunner().invoke(compare, [str(tmp_path), "--json", *options]).stdout)

    train("0.1-0", 0.1, 0, scale=0.01)  # the best of all, until it is restarted
    for lr in (0.1, 0.2):
        for fold in range(3):
            train(f"{lr}-{fold}", lr, fold, scale=1 / lr)
    ask = client_for(tmp_path)
    for metric in ("", "previous_error"):
        ranked = ask("/page/ranking", name=metric).json()["runs"]
        expected = compared(*["--by", metric] * bool(metric))
        assert [(r["name"], r["best"]) for r in ranked] == [
            (r["name"], r["best"]) for r in expected
        ]
    assert "does not say which is best" in ask("/page/ranking", name="odd").json()["notes"][0]

    groups = ask("/page/ranking", over="fold").json()["groups"]["runs"]
    assert [(g["members"], g["mean"], g["std"]) for g in groups] == [
        (row["runs"], row["mean"], row["std"]) for row in compared("--mean-over", "fold")
    ]

    def band(**query):
        curves = ask("/page/mean_curves", run=groups[0]["members"], **query).json()["curves"]
        return next(curve["regular"] for curve in curves if curve["name"] == "val_loss")

    losses = 5 * np.outer([1, 2, 3], [1, 1 / 2, 1 / 3])  # by fold and epoch
    by_epoch, by_step = band(x="epochs"), band(x="steps")
    assert by_epoch["x"] == [1, 2, 3]
    assert by_epoch["values"] == pytest.approx(losses.mean(0))
    assert by_epoch["stds"] == pytest.approx(losses.std(0, ddof=1))
    assert by_step["steps"] == [4, 5, 7, 8]  # those that all three folds cover
    ends = np.outer([3, 4, 5], [1, 2, 3]) - 1
    lines = [np.interp(by_step["steps"], *line) for line in zip(ends, losses, strict=True)]
    assert by_step["values"] == pytest.approx(np.mean(lines, 0))


def test_a_run_that_a_restart_replaced_does_not_choose_the_metric(tmp_path):
    for name in ("val_loss", "loss"):
        with Run(tmp_path / "a", Plan(range(1), batch_size=1), {}, if_exists="restart") as run:
            for _ in run:
                run.log(**{name: 1})
    assert client_for(tmp_path)("/page/ranking").json()["metric"] == "loss"


def test_only_a_live_run_needs_a_checkpoint_to_skip_a_step(ask, served):
    with Run(served / "b", Plan(range(9), batch_size=1), {}) as run:
        for step in run.take(3):
            run.log(loss=step.index)
        list(run.take(0))
        assert "stop the run first" in ask("/page/step", run="b", number=1).json()["refusal"]
    found = ask("/page/step", run="b", number=1).json()
    assert (found["refusal"], found["checkpoint"]) == (None, 0)


def test_the_list_of_runs_is_sent_again_only_when_it_has_changed(ask, served, record):
    version = ask("/page/runs").json()["version"]
    assert ask("/page/runs", version=version).status_code == 204
    record(served / "b")
    assert len(ask("/page/runs", version=version).json()["runs"]) == 2


def test_only_the_new_entries_of_a_journal_are_sent(ask, served):
    with Run(served / "b", Plan(range(900), batch_size=1), {}) as run:
        for step in run.take(800):
            run.knob("depth", 0)
            run.set(depth=step.index + 1)
        first = ask("/page/journal", run="b").json()
        assert (first["count"], len(first["entries"])) == (801, 500)
        assert sum(mark["count"] for mark in first["marks"]) == 801
        assert len(first["marks"]) <= 152
        run.set(depth=2**60 + 1)
        later = ask("/page/journal", run="b", version=first["revision"], number=801).json()
        assert [entry["values"] for entry in later["entries"]] == [{"depth": str(2**60 + 1)}]


def test_no_image_or_config_is_served_from_outside_the_folder(ask, served):
    with Run(served / "b", Plan(range(1), batch_size=1), {}, config={"lr": 1}) as run:
        for _ in run:
            run.show(picture=torch.ones(4, 4))
    name = ask("/page/gallery", run="b").json()[0]["image"]
    assert ask("/page/image", run="b", name=name).content.startswith(b"\x89PNG")
    assert ask("/page/config", run="b").json() == [["lr", "1"]]
    for file in ("shown", "hyperparameters.json"):
        (served / "b" / file).symlink_to((served / "b" / file).rename(served.with_name(file)))
    for asked in (name, f"../../../shown/{name}", "../run.json"):
        assert ask("/page/image", run="b", name=asked).status_code == 404
    assert ask("/page/config", run="b").json() == []


def test_a_run_that_cannot_be_drawn_hides_no_other(ask, served, record):
    (record(served / "b") / "times.jsonl").write_text("{\n")
    good, corrupt, absent = ask("/page/curves", run=["a", "b", "c"], x="time").json()
    assert (len(good["curves"]), good["notice"]) == (1, "")
    assert "corrupt times.jsonl" in corrupt["notice"]
    assert "no run named 'c'" in absent["notice"]


def test_a_wrong_argument_is_named_in_plain_words(ask):
    assert ask("/page/curves", run="a", width=0).text == (
        "width is '0'; it should be greater than or equal to 1"
    )


def test_the_runs_of_earlier_releases_are_drawn_by_steps_epochs_and_samples(tmp_path):
    for old in (TESTS / "fixtures").glob("format-[12]/"):
        shutil.copytree(old, tmp_path / old.name)
    ask = client_for(tmp_path)
    names = [run["name"] for run in ask("/page/runs").json()["runs"]]
    assert len(names) >= 2
    for name in names:
        assert {ask(path, run=name).status_code for path in READS} == {200}
    for x in ("steps", "epochs", "samples"):
        for drawn in ask("/page/curves", run=names, x=x).json():
            assert drawn["curves"], drawn["notice"]
