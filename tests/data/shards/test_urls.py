"""Shards on a web server, and on a file system that is built as that of hf:// is."""

import re
import threading
import traceback
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import fsspec
import pytest
from fsspec.spec import AbstractBufferedFile
from support.shards import numbers, write

from paceline import Plan, Run, Shards
from paceline.data.shards.shard_file import Unreadable

SECRET = "s3cr3t-value"


@pytest.fixture
def web(tmp_path, monkeypatch):
    """It serves tmp_path/data. `statuses` are sent first, and `?id=NAME` picks a file."""
    site = SimpleNamespace(statuses=[], requests=[], has_ranges=True)

    class Handler(SimpleHTTPRequestHandler):
        def send_head(self):
            site.requests.append(self.command)
            if site.statuses:
                return self.send_error(site.statuses.pop())
            if picked := re.search(r"[?&]id=([^&]*)", self.path):
                self.path = f"/{picked[1]}"
            if not (site.has_ranges and (span := re.findall(r"\d+", self.headers["Range"] or ""))):
                return super().send_head()
            data = Path(self.translate_path(self.path)).read_bytes()
            self.send_response(206)
            self.end_headers()
            self.wfile.write(data[int(span[0]) : int(span[1]) + 1])
            return None

        def log_message(self, *_):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = partial(Handler, directory=tmp_path / "data")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        site.host = f"127.0.0.1:{server.server_port}"
        yield site
        server.shutdown()


@pytest.mark.parametrize("name", ["00.jsonl", "*.jsonl", "00.jsonl?sig=1"])
def test_an_outage_is_waited_out_and_a_missing_file_is_not(name, web, tmp_path):
    write(tmp_path / "data", "jsonl", files=1)
    web.statuses += [503] * 3
    shards = Shards(f"http://{web.host}/{name}")
    web.statuses += [503, 429]
    assert len(shards) == 40 and shards[3]["n"] == "3"
    web.requests.clear()
    with pytest.raises(FileNotFoundError, match="no file matches"):
        Shards(f"http://{web.host}/no/{name}")
    assert len(web.requests) <= 2


def test_a_server_without_range_requests_is_read_with_a_warning(web, tmp_path):
    write(tmp_path / "data", "parquet", files=1)
    web.has_ranges = False
    with pytest.warns(UserWarning, match="ignores range requests"):
        assert Shards(f"http://{web.host}/00.parquet?signed=1")[25]["n"] == "25"


def test_a_renewed_signature_resumes_the_run_and_fetches_nothing_again(web, tmp_path):
    write(tmp_path / "data", "tar", files=2)

    def train(secret, steps):
        url = f"http://me:{secret}@{web.host}/get.tar?X-Amz-Signature={secret}{{}}&id=0{{}}.tar"
        shards = Shards([url.format(steps % 2 ^ n, n) for n in range(2)])
        with Run(tmp_path / "run", Plan(shards, batch_size=8), {}, progress=False) as run:
            return numbers(step.batch for step in run.take(steps)), shards

    first, _ = train(SECRET, 3)
    web.requests.clear()
    rest, shards = train(f"new-{SECRET}", 8)
    assert sorted(first + rest) == list(range(80)) and set(web.requests) == {"HEAD"}
    assert SECRET not in repr((shards, shards._checksums(), shards._blocks.catalog.files))
    for path in tmp_path.rglob("*"):
        assert SECRET not in str(path) and (
            path.is_dir() or SECRET.encode() not in path.read_bytes()
        )


@pytest.mark.parametrize(
    ("name", "statuses", "words"),
    [
        ("00.jsonl", [403] * 2, "403"),
        ("00.jsonl", [503] * 8, "503"),
        ("missing.jsonl", [], "no file matches"),
        ("cut.tar", [], "truncated"),
        ("bad.jsonl", [], "line 1"),
        ("notes.txt", [], "format"),
    ],
)
def test_no_error_holds_a_secret(name, statuses, words, web, tmp_path):
    write(tmp_path / "data", "jsonl", files=1)
    for file in ("cut.tar", "bad.jsonl", "notes.txt"):
        (tmp_path / "data" / file).write_text("?\n")
    web.statuses += statuses
    with pytest.raises((OSError, ValueError), match=words) as caught:
        Shards(f"http://me:{SECRET}@{web.host}/{name}?sig={SECRET}")[0]
    error = caught.value
    while error is not None:
        assert SECRET not in "".join([repr(error), *traceback.format_exception(error)])
        error = error.__context__


class Hub(fsspec.AbstractFileSystem):
    """Like HfFileSystem, it leaves cat_file and info to fsspec, and has only ls and ranges."""

    protocol, root_marker, fetched, listed, failures = "hub", "/", [], [], []

    def ls(self, path, detail=True, **_):
        self.listed.append(path)
        if Path(path).name in self.failures:
            self.failures.remove(Path(path).name)
            raise ConnectionResetError
        return [
            {"name": str(each), "size": each.stat().st_size, "blob_id": "1", "type": kind}
            for each in Path(path).iterdir()
            for kind in ["directory" if each.is_dir() else "file"]
        ]

    def _open(self, path, mode="rb", block_size=None, **options):
        return HubFile(self, path, mode, **options)


class HubFile(AbstractBufferedFile):
    def _fetch_range(self, start, end):
        self.fs.fetched.append(data := Path(self.path).read_bytes()[start:end])
        return data


fsspec.register_implementation("hub", Hub, clobber=True)


def test_only_the_bytes_that_are_needed_are_fetched_with_no_listing(tmp_path):
    shards = Shards(f"hub://{write(tmp_path / 'data', 'parquet', size=2000)}", columns=["txt"])
    Hub.fetched.clear(), Hub.listed.clear()
    assert len(shards.__getitems__(range(120))) == 120 and not Hub.listed
    assert sum(map(len, Hub.fetched)) < sum(p.stat().st_size for p in tmp_path.glob("data/*"))


def test_a_folder_that_fails_to_be_listed_is_never_left_out(tmp_path):
    write(tmp_path / "a", "jsonl"), write(tmp_path / "b", "jsonl")
    Hub.failures[:] = ["b"]
    assert len(Shards(f"hub://{tmp_path}/*/*.jsonl")) == 240
    Hub.failures[:] = ["b"] * 4
    with pytest.raises(Unreadable, match="ConnectionResetError"):
        Shards(f"hub://{tmp_path}/*/*.jsonl")
