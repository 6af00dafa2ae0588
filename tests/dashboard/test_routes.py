import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from starlette.testclient import TestClient
from support import TESTS

from paceline import Plan, Run
from paceline.dashboard.guard import Address
from paceline.dashboard.routes import create_app
from paceline.store.branch import fork

READS = ["/", "/api/runs", "/api/run", "/api/curves", "/api/csv"]
READS += ["/page/run", "/page/story", "/page/config", "/page/row", "/page/gallery"]


def client_for(root):
    client = TestClient(create_app(root, Address("127.0.0.1"), "secret"), "http://127.0.0.1:8642")

    def ask(path, *, method="GET", token="secret", headers=None, json=None, **query):
        params = {"token": token, "last": 100} | query
        return client.request(method, path, params=params, headers=headers, json=json)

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
    return {run["name"]: run["status"] for run in ask("/api/runs").json()["runs"]}


@pytest.mark.parametrize("token", ["", "wrong", "secre", "sécret"])
def test_nothing_of_a_run_is_given_or_done_without_the_token(ask, token):
    assert {ask(path, run="a", token=token).status_code for path in READS} == {401}
    assert ask("/api/command", method="POST", run="a", token=token).status_code == 401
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
        ("http://127.0.0.1:8642", 409),
    ],
)
def test_only_its_own_page_may_send_commands(ask, origin, code):
    sent = {"headers": {"origin": origin}, "json": {"command": "stop"}}
    assert ask("/api/command", method="POST", run="a", **sent).status_code == code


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
        assert {ask(path, run=name).status_code for path in READS[2:]} == {404}
        assert ask("/api/command", method="POST", run=name, json={"command": "stop"}).is_error
    assert ask("/static/%2e%2e/routes.py").status_code == 404
    assert statuses(ask) == {"a": "finished"}


@pytest.mark.parametrize("file", ["run.json", "status.json", "journal.jsonl", "metrics.jsonl"])
def test_a_run_whose_file_is_a_link_to_the_outside_is_refused(ask, served, file):
    assert ask("/api/curves", run="a").status_code == 200
    (served / "a" / file).unlink()
    (served / "a" / file).symlink_to(served.with_name("private") / file)
    assert {ask(path, run="a").status_code for path in READS[2:]} == {403}
    assert statuses(ask) == {"a": "unreadable"}


def test_checkpoints_on_another_disk_are_left_out_and_the_rest_is_shown(ask, served):
    shutil.rmtree(served / "a" / "checkpoints")
    (served / "a" / "checkpoints").symlink_to(served.with_name("private") / "checkpoints")
    assert ask("/api/run", run="a").json()["checkpoints"] == []


def test_runs_are_found_at_depth_and_a_corrupt_one_hides_no_other(ask, served, record):
    record(served / "sweep" / "seed 1")
    record(served / ".hidden")
    (record(served / "broken") / "run.json").write_text("{")
    assert statuses(ask) == {"a": "finished", "broken": "unreadable", "sweep/seed 1": "finished"}
    assert "corrupt" in ask("/api/run", run="broken").text


def test_a_single_run_is_served_from_its_own_folder(served):
    ask = client_for(served / "a")
    assert statuses(ask) == {".": "finished"}
    run = ask("/api/run", run=".").json()
    assert [(row["steps"], row["batch_size"]) for row in run["epochs"]] == [(10, 2), (5, 4)]
    assert [saved["step"] for saved in run["checkpoints"]] == [15, 10]


def test_a_fork_names_its_parent_only_if_that_is_served_too(ask, served):
    fork(served / "a", served / "forks" / "b", 10)
    fork(served.with_name("private"), served / "c", 10)
    assert ask("/api/run", run="forks/b").json()["parent"] == "a"
    assert ask("/api/run", run="c").json()["parent"] is None


def test_values_that_json_lacks_travel_as_strings(ask, served, record):
    record(served / "b", lambda step: {"loss": float("nan"), "norm": float("-inf")})
    metrics = ask("/api/run", run="b").json()["status"]["metrics"]
    assert metrics == {"loss": "NaN", "norm": "-Infinity"}
    assert ask("/api/curves", run="b").json()[0]["latest"] == {"step": 14, "value": "NaN"}


def test_the_download_is_the_runs_own_csv(ask, served, record):
    path = record(served / 'a "b" é')
    response = ask("/api/csv", run=path.name)
    assert response.content == (path / "metrics.csv").read_bytes()
    assert response.headers["content-disposition"].endswith("''a%20%22b%22%20%C3%A9.csv")


@pytest.mark.parametrize("query", [{"width": 0}, {"smooth": 0}, {"first": "x"}, {"last": 2**70}])
def test_a_senseless_view_is_refused(ask, query):
    assert ask("/api/curves", run="a", **query).status_code == 400


@pytest.mark.parametrize("body", [None, [], {"command": "export"}, {"command": "set", "values": 1}])
def test_a_malformed_command_is_refused(ask, body):
    assert ask("/api/command", method="POST", run="a", json=body).status_code == 400


def test_a_command_to_an_ended_run_says_how_it_ended(ask):
    response = ask("/api/command", method="POST", run="a", json={"command": "pause"})
    assert response.status_code == 409
    assert "finished at step 15" in response.text


def test_a_script_gets_the_step_of_its_command_or_why_it_was_refused(ask, served):
    def carried_out(**values):
        body = {"command": "set", "values": values}
        sent = pool.submit(ask, "/api/command", method="POST", run="b", json=body)
        while not sent.done():
            list(run.take(0))
        return sent.result()

    with Run(served / "b", Plan(range(9), batch_size=1), {}) as run, ThreadPoolExecutor() as pool:
        for _ in run.take(2):
            run.knob("depth", 1)
        assert carried_out(depth=4).json() == {"step": 2}
        assert carried_out(depth="4").status_code == 400
        assert ask("/api/run", run="b").json()["journal"][-1]["values"] == {"depth": 4}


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
        first = ask("/page/story", run="b").json()
        assert (first["count"], len(first["entries"])) == (801, 500)
        assert sum(mark["count"] for mark in first["marks"]) == 801
        assert len(first["marks"]) <= 152
        run.set(depth=2**60 + 1)
        later = ask("/page/story", run="b", version=first["revision"], number=801).json()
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
    for old in (TESTS / "fixtures").glob("format-*/"):
        shutil.copytree(old, tmp_path / old.name)
    ask = client_for(tmp_path)
    names = [run["name"] for run in ask("/page/runs").json()["runs"]]
    assert len(names) >= 2
    for name in names:
        assert {ask(path, run=name).status_code for path in READS} == {200}
    for x in ("steps", "epochs", "samples"):
        for drawn in ask("/page/curves", run=names, x=x).json():
            assert drawn["curves"], drawn["notice"]
