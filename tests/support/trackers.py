"""The real clients of MLflow and W&B, kept to this machine, and a stand-in for W&B's server."""

import gzip
import json
import os
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

# These must be set before the clients are imported. W&B's system monitor is off too, since it
# looks for a cloud's metadata service.
QUIET = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_MODE": "offline",
    "WANDB_SILENT": "true",
    "WANDB_CONSOLE": "off",
    "WANDB__DISABLE_STATS": "true",
    "WANDB__DISABLE_META": "true",
    "WANDB__DISABLE_MACHINE_INFO": "true",
}


def keep_local(folder=None):
    """Forget the accounts and servers of whoever runs the tests, and keep all files in `folder`."""
    for name in [name for name in os.environ if name.startswith(("MLFLOW_", "WANDB_"))]:
        del os.environ[name]
    os.environ.update(QUIET)
    for name in ("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR") if folder else ():
        os.environ[f"WANDB_{name}"] = str(folder)


class WandbServer(ThreadingHTTPServer):
    """As much of W&B's API as one run needs. It keeps every line of history that it is sent."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs = {}  # by id, its rows
        self.answers = threading.Event()
        self.answers.set()

    def graphql(self, query, variables):
        name = variables.get("name")
        if "upsertBucket" in query:
            rows = self.runs.setdefault(name, [])
            project = {"name": "project", "entity": {"name": "entity"}}
            bucket = {"id": name, "name": name, "project": project, "historyLineCount": len(rows)}
            return {"upsertBucket": {"bucket": bucket}}
        if "RunResumeStatus" in query and (rows := self.runs.get(name)) is not None:
            bucket = {
                "id": name,
                "name": name,
                "config": "{}",
                "wandbConfig": '{"t": 1}',
                "summaryMetrics": json.dumps(rows[-1] if rows else {}),
                "historyTail": json.dumps([json.dumps(row) for row in rows[-1:]]),
                "eventsTail": "[]",
                "historyLineCount": len(rows),
                "eventsLineCount": 0,
                "logLineCount": 0,
            }
            return {"model": {"bucket": bucket}}
        if "createRunFiles" in query:
            return {"createRunFiles": {"runID": "", "uploadHeaders": [], "files": []}}
        return {"viewer": {"id": "", "entity": "entity", "username": "user", "flags": "{}"}}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.answers.wait()
        body = json.loads(gzip.decompress(body) if body[:2] == b"\x1f\x8b" else body)
        answer = {}
        if self.path.endswith("graphql"):
            answer = {"data": self.server.graphql(body["query"], body.get("variables") or {})}
        elif history := (body.get("files") or {}).get("wandb-history.jsonl"):
            self.server.runs[self.path.split("/")[-2]] += map(json.loads, history["content"])
        with suppress(ConnectionError):  # the client has given up
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *_):
        pass


@contextmanager
def wandb_server():
    with WandbServer() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.answers.set()
            server.shutdown()
