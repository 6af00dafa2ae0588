"""Small shards, by the writers that people use, and a server that counts what is fetched."""

import io
import json
import logging
import tarfile
import threading
from contextlib import contextmanager

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from support.s3 import environment_for

ENDINGS = ["tar", "tar.gz", "parquet", "jsonl", "jsonl.gz"]


def payload(number, size):
    return np.random.default_rng(number).bytes(size // 2).hex()


def write(folder, ending, files=3, each=40, size=100):
    """Samples numbered from 0, with a field `n` and a field `txt`. It gives their glob."""
    import webdataset

    folder.mkdir(exist_ok=True)
    for file in range(files):
        path = str(folder / f"{file:02}.{ending}")
        numbers = range(file * each, (file + 1) * each)
        rows = [{"n": str(n), "txt": payload(n, size)} for n in numbers]
        if ending == "parquet":
            pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=each // 4)
        elif ending.startswith("tar"):
            with webdataset.TarWriter(path, encoder=False) as tar:
                for row in rows:
                    tar.write({"__key__": row["n"]} | {k: v.encode() for k, v in row.items()})
        else:
            with fsspec.open(path, "wt", compression="infer") as out:
                out.writelines(json.dumps(row) + "\n" for row in rows)
    return f"{folder}/*.{ending}"


def tar_of(members, **options):
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w", **options) as archive:
        for name, data in members.items():
            (header := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(header, io.BytesIO(data))
    return out.getvalue()


def numbers(batches):
    return [int(n) for batch in batches for n in batch["n"]]


class Traffic:
    """What a server has sent of objects, and how many requests it is to cut short or refuse."""

    sent = failures = refusals = 0


@contextmanager
def counting_s3():
    """moto's S3 on loopback with a bucket named data: the environment for it, and its traffic."""
    from moto.server import create_backend_app
    from werkzeug.serving import make_server

    s3, traffic, turn = create_backend_app("s3"), Traffic(), threading.Lock()

    def app(environ, respond):
        with turn:
            if "HTTP_RANGE" in environ and traffic.failures:
                traffic.failures -= 1
                respond("206 Partial Content", [("Content-Length", "1")])
                return [b"?"]
            if traffic.refusals:
                traffic.refusals -= 1
                respond("503 Service Unavailable", [("Content-Length", "0")])
                return [b""]
            body = b"".join(s3(environ, respond))
            if environ["REQUEST_METHOD"] == "GET" and environ["PATH_INFO"].count("/") > 1:
                traffic.sent += len(body)
            return [body]

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, app, threaded=True)
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    try:
        yield environment_for(f"http://127.0.0.1:{server.port}"), traffic
    finally:
        server.shutdown()
