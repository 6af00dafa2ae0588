"""Secrets are planted wherever a user can type one, and sought in all that is stored or shown."""

import importlib
import json
import re
import shutil
import sys
import threading
import traceback
import warnings
from argparse import Namespace
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import fsspec
import pytest
import torch
from starlette.testclient import TestClient
from support import TESTS
from support.command_line import cli, project  # noqa: F401
from support.reruns import Forked

from paceline import Control, Plan, Run, Shards
from paceline.dashboard.app import create_app
from paceline.dashboard.guard import Address
from paceline.integrations.mlflow import MLflowSink
from paceline.integrations.tensorboard import TensorBoardSink
from paceline.integrations.wandb import WandbSink
from paceline.run import followers

pytestmark = pytest.mark.usefixtures("trackers")


def secret(place):
    return f"S3CRET{place}Z"


class Server(SimpleHTTPRequestHandler):
    """It serves its folder, and refuses MLflow's requests."""

    def do_GET(self):
        self.send_error(403) if "/api/" in self.path else super().do_GET()

    def log_message(self, *_):
        pass


@pytest.fixture
def url(tmp_path):
    """Makes a URL on a server of the test's own, with a password and a signature."""
    (tmp_path / "served").mkdir()
    (tmp_path / "served/a.jsonl").write_text('{"x": 1}\n' * 8)
    (tmp_path / "served/bad.jsonl").write_text('{"x": 1}\n{"x"\n')
    handler = partial(Server, directory=tmp_path / "served")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        host = f"127.0.0.1:{server.server_port}"
        yield (
            lambda place, name="a.jsonl": (
                f"http://me:{secret(place)}@{host}/{name}?sig={secret(f'{place}Sig')}"
            )
        )
        server.shutdown()


class Search:
    """Collects, by where they turn up, the places whose secrets have leaked."""

    def __init__(self, command_line, capsys):
        self.leaks, self._cli, self._capsys = {}, command_line, capsys

    def text(self, where, text):
        if found := re.findall(r"S3CRET(\w+?)Z", str(text)):
            self.leaks[where] = sorted({*found, *self.leaks.get(where, ())})

    @contextmanager
    def output(self, where, *, fails=False):
        """What the block prints and warns of and, if it fails, the traceback."""
        with warnings.catch_warnings(record=True, action="always") as caught:
            if fails:
                with pytest.raises(Exception) as error:
                    yield
                self.text(f"error of {where}", traceback.format_exception(error.value))
            else:
                yield
        self.text(f"output of {where}", [*self._capsys.readouterr(), *map(str, caught)])

    def command(self, *arguments, status=0):
        with self.output(f"paceline {arguments[0]}"):
            result = self._cli(*arguments)
            self.text(f"output of paceline {arguments[0]}", result)
        assert status is None or result.status == status, result.err

    def files(self, *roots):
        for root in map(Path, roots):
            paths = [path for path in [root, *root.rglob("*")] if path.is_file()]
            assert paths, root
            for path in paths:
                self.text(re.sub(r"\d+", "N", str(path)), [path.name, path.read_bytes()])

    def mirrors(self):
        memory = fsspec.filesystem("memory")
        names = memory.find("/")
        assert names
        self.text("the mirror", [memory.cat_file(name) for name in names])

    def views(self, *names):
        """Everything that shows runs that are in runs/."""
        app = create_app(Path("runs"), Address("127.0.0.1"), "token")
        client = TestClient(app, "http://127.0.0.1:8642")
        reads = [route.path for route in app.routes if "GET" in getattr(route, "methods", ())]
        for name in names:
            replies = {
                path: client.get(path, params=dict(token="token", run=name, name="note", last=9))
                for path in reads
            }
            assert sum(reply.status_code == 200 for reply in replies.values()) > 8
            for path, reply in replies.items():
                self.text(f"dashboard {path}", reply.text)
            self.command("status", f"runs/{name}")
            self.command("status", f"runs/{name}", "--json")
            self.command("export", f"runs/{name}")
        self.command("compare", "runs", "--by", "loss")
        for flags in ([], ["--json"]):
            self.command("diff", *(f"runs/{name}" for name in names[:2]), *flags, status=1)


@pytest.fixture
def search(cli, capsys, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(followers, "_is_portable", lambda sink: False)  # which saves seconds
    monkeypatch.setattr(fsspec.get_filesystem_class("memory"), "store", {})
    return Search(cli, capsys)


def test_from_a_script(search, url, database, monkeypatch):
    class Failing:
        def write(self, rows):
            raise ConnectionError(f"cannot reach {url('Sink')}")

    def train(name, version, then, sinks=()):
        Path("settings.py").write_text(f"DATA = {url(f'Source{version}')!r}\n")
        importlib.reload(importlib.import_module("settings"))
        config = Namespace(
            data=url(f"Config{version}"),
            hub={"hf_token": secret(f"ConfigKey{version}")},
            client=partial(dict, password=secret("ConfigPartial")),
            mirror=f"memory://me:{secret('Mirror')}@{name}",
        )
        plan = Plan(Shards(url("Shards")), batch_size=2)
        options = dict(config=config, sinks=sinks, mirror=config.mirror, checkpoint="1 step")
        with Run(f"runs/{name}", plan, {}, **options) as run:
            run.knob("api_key", secret("KnobDefault"))
            run.knob("endpoint", url("KnobDefaultUrl"))
            for step in run:
                run.log(loss=1 / (version + step.index))
                if step.index == 1:
                    then(run)
        print(plan, repr(run), run.status)

    def steer(run):
        with search.output("set", fails=True):  # a resume could not get it back from the journal
            run.set(api_key=secret("Set"), endpoint=url("SetUrl"))
        run.stop(f"{url('Reason')} has moved")

    def fail(run):
        raise OSError(f"no answer from {url('Exception')}")

    monkeypatch.syspath_prepend(".")
    monkeypatch.setattr(sys, "argv", ["train.py", "--token", secret("Option"), url("Argument")])
    sinks = [
        TensorBoardSink("board"),
        MLflowSink(tags={"api_key": secret("Tag")}),
        MLflowSink(url("Tracker", "")),
        WandbSink(config={"password": secret("WandbConfig")}),
        Failing(),
    ]
    with search.output("a run"):
        train("a", 1, steer, sinks)
        train("a", 2, steer)  # with another config and other code
        with pytest.raises(OSError, match="no answer"):
            train("b", 2, fail)
        shutil.rmtree("runs/a")
        train("a", 1, steer)
    del sys.modules["settings"]
    for change in (f"api_key={secret('Command')}", f"endpoint={url('Command')}", url("Bare")):
        search.command("set", "runs/b", change, status=None)
    search.command("fork", "runs/b", "runs/fork", "--step", "1")
    search.views("a", "b", "fork")
    search.files("runs", "cache", "board", "wandb", database.removeprefix("sqlite:///"))
    search.mirrors()
    assert search.leaks == {}


def test_from_a_config(search, url):
    Path("private.py").write_text(
        "import my_code\n\ndef load(url, token, split='train'):\n    return my_code.load(split)\n"
    )
    data = dict(_target_="private.load", url=url("Yaml"), token=secret("YamlKey"))
    run = dict(mirror=f"memory://me:{secret('YamlMirror')}@a", device="cpu")
    config = dict(extends="job.yaml", data=dict(train=data), run=run, plan=dict(epochs=1))
    Path("private.yaml").write_text(json.dumps(config))
    other = [f"data.train.token={secret('Override')}", f"data.train.url={url('OverrideUrl')}"]
    other += [f"run.mirror=memory://me:{secret('OverrideMirror')}@b", "optimizer.lr=0.2"]
    search.command("plan", "private.yaml", *other)
    search.command("train", "private.yaml", "--dir", "runs/a")
    search.command("train", "private.yaml", "--dir", "runs/b", *other)
    search.command("train", "private.yaml", "--dir", "runs/a", *other[:2], status=None)
    for mistake in (
        f"plan.epochs={url('Mistake')}",
        f"run.hf_token={secret('Unknown')}",
        url("Bare"),
    ):
        search.command("train", "private.yaml", "--dir", "runs/c", mistake, status=2)
    Path("broken.yaml").write_text(f"data: {{url: {url('Syntax')}, ]\n")
    search.command("plan", "broken.yaml", status=2)
    del sys.modules["private"]
    search.views("a", "b")
    search.files("runs")
    search.mirrors()
    assert search.leaks == {}


def test_in_a_debug_report(search, url):
    Path("train.py").write_text(
        "import sys, torch, paceline\n"
        "with paceline.Run('runs/a', paceline.Plan(torch.ones(4), batch_size=2), {}) as run:\n"
        "    for step in run:\n"
        "        run.log(loss=1)\n"
        f"        assert not step.index, [{url('Line')!r}, sys.argv]\n"
    )
    script = Forked(words=("train.py", "--token", secret("Option"), url("Argument")))
    assert script.train()
    report = script.debug(run="runs/a")
    assert "http://***@" in report["origin"]["code"] and "--token" in report["command"]
    search.text("the report", report)
    search.files("runs")
    assert search.leaks == {}


def test_in_errors(search, url):
    plan = Plan(torch.arange(2), batch_size=1)
    attempts = {
        "missing shards": lambda: Shards(url("Missing", "none.jsonl")),
        "a corrupt shard": lambda: Shards(url("Corrupt", "bad.jsonl"))[1],
        "an unknown protocol": lambda: Shards(url("Protocol").replace("http", "s4")),
        "a URL as a folder": lambda: Run(url("Folder"), plan, {}),
        "a URL as log_dir": lambda: TensorBoardSink(url("LogDir")),
        "an unknown mirror": lambda: Run("a", plan, {}, mirror=url("Mirror").replace("http", "s4")),
        "a URL as sinks": lambda: Run("a", plan, {}, sinks=[url("Sinks")]),
        "a URL as data": lambda: Plan(url("Data"), batch_size=1),
    }
    for name, attempt in attempts.items():
        with search.output(name, fails=True):
            attempt()
    search.command("status", url("Status"), status=None)
    assert search.leaks == {}


def test_of_an_old_folder_that_holds_them_in_clear(search, url):
    for name in ("a", "b"):
        folder = shutil.copytree(TESTS / "fixtures/experiment-0.2", Path("runs", name))
        config = {"data": url("Config", name), "hub": {"token": secret(f"Key{name}")}}
        (folder / "hyperparameters.json").write_text(json.dumps(config))
        change = {"event": "set", "by": "outside", "values": {"api_key": secret(f"Set{name}")}}
        ending = {"event": "failed", "reason": f"OSError: {url(f'Reason{name}')}"}
        with open(folder / "journal.jsonl", "a") as file:
            file.writelines(json.dumps({"step": 4, "time": 1} | e) + "\n" for e in (change, ending))
        status = dict(status="failed", next_step=4, total_steps=9, epoch=0, reason=ending["reason"])
        status |= dict(settings=change["values"], knobs={"api_key": secret("Knob")})
        (folder / "status.json").write_text(json.dumps(status))
        (folder / "metrics.jsonl").write_text('{"step":0,"epoch":0,"loss":1}\n')
    search.views("a", "b")
    control = Control("runs/a")
    search.text("Control", [control.status(), control.journal(), control.config()])
    assert search.leaks == {}
