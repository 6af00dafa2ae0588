"""A real S3 server on loopback, in a process of its own, with a switch for outages."""

import subprocess
import sys
import urllib.request
from contextlib import contextmanager

BUCKET = "runs"

_SERVER = """
import contextlib, logging, os, sys, time
from moto.server import create_backend_app
from werkzeug.serving import make_server

s3 = create_backend_app("s3")

def app(environ, respond):
    with contextlib.suppress(FileNotFoundError):
        os.rename(sys.argv[1] + "-once", f"{sys.argv[1]}-refused-{time.monotonic()}")
        environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
        respond("503 Slow Down", [("Content-Type", "application/xml")])
        return [b"<Error><Code>SlowDown</Code><Message>later</Message></Error>"]
    if not os.path.exists(sys.argv[1]):
        return s3(environ, respond)
    environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
    respond("403 Forbidden", [("Content-Type", "application/xml")])  # which no client retries
    return [b"<Error><Code>AccessDenied</Code><Message>switched off</Message></Error>"]

logging.getLogger("werkzeug").setLevel(logging.ERROR)
server = make_server("127.0.0.1", 0, app, threaded=True)
print(server.port, flush=True)
server.serve_forever()
"""


def environment_for(endpoint):
    """What sends a client to this server, and to no other address."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }


class Server:
    def __init__(self, port, switch):
        self._switch = switch
        self.endpoint = f"http://127.0.0.1:{port}"
        self.environment = environment_for(self.endpoint)

    def switch(self, *, on):
        self._switch.unlink(missing_ok=True) if on else self._switch.touch()

    def refuse_once(self):
        """The next request gets a 503."""
        self._switch.with_name("off-once").touch()

    def refusals(self):
        return len(list(self._switch.parent.glob("off-refused-*")))


@contextmanager
def serving(directory):
    switch = directory / "off"
    command = [sys.executable, "-c", _SERVER, switch]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            server = Server(int(process.stdout.readline()), switch)
            request = urllib.request.Request(f"{server.endpoint}/{BUCKET}", method="PUT")
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).close()
            yield server
        finally:
            process.kill()
