"""A damaged file gives what another reader makes of it, or an error that names it."""

import io
import json
import random
import resource
import signal
import tarfile

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.processes import started
from support.shards import tar_of

from paceline import Shards

TRIES = 150
SECONDS, BYTES = 30, 2**30  # of the processor's time and of memory, for all tries together
ROWS = [{"n": n, "text": "é" * n, "ids": [n] * (n % 3)} for n in range(12)]
MEMBERS = {f"{'long' * 30 * (n == 2)}{n}.{e}": bytes([n]) * 300 * n for n in range(4) for e in "ab"}
SIZES = [-512, -1024, -1, 0, 511, 2**20, 2**33, 2**60, 2**70]


def noise(rng, data, low, high):
    at, count = rng.randrange(low, high), rng.choice([1, 1, 1, 2, 9])
    new = rng.choice([rng.randbytes(count), b"\xff" * count, bytes(count), bytes([data[at] ^ 2])])
    data[at : at + len(new)] = new


def mutated_tar(rng):
    data = bytearray(tar_of(MEMBERS, format=rng.choice([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])))
    at = rng.choice(
        [at for at in range(0, len(data), 512) if data[at + 257 : at + 262] == b"ustar"]
    )
    kind = rng.randrange(4)
    if kind == 0:
        data[at + 124 : at + 136] = tarfile.itn(rng.choice(SIZES), 12, tarfile.GNU_FORMAT)
    elif kind == 1:
        data[at + 156] = rng.choice(b"0125LKSxg?")
    else:
        noise(rng, data, at + 100, at + 345)
    if kind < 3:  # the header's checksum is made right
        data[at + 148 : at + 156] = b"%06o\0 " % tarfile.calc_chksums(data[at : at + 512])[0]
    return bytes(data)


def read_tar(data):
    samples = {}
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        for member in archive:
            key, dot, extension = member.name.partition(".")
            if member.isfile() and key and dot:
                own = samples.setdefault(key, {"__key__": key})
                own[extension.lower()] = archive.extractfile(member).read()
    return list(samples.values())


def mutated_json(rng):
    lines = [json.dumps(row, ensure_ascii=False) for row in ROWS]
    data = bytearray(rng.choice(["\n".join(lines), "[" + ",\n".join(lines) + "]"]).encode())
    at = rng.randrange(len(data))
    if rng.randrange(2):
        noise(rng, data, 0, len(data))
    else:
        pieces = [b"", b"\n", b"\r", b'"', b"]", b"[" * 10**5, b"9" * 10**4, b"\xef\xbb\xbf"]
        data[at : at + rng.choice([0, 1, 999])] = rng.choice(pieces)
    return bytes(data)


def read_json(data):
    if data.startswith(b"["):
        return json.loads(data)
    return [json.loads(line) for line in data.split(b"\n") if line.strip()]


def mutated_parquet(rng):
    pq.write_table(pa.Table.from_pylist(ROWS), out := io.BytesIO(), 5, store_schema=False)
    data = bytearray(out.getvalue())
    noise(rng, data, len(data) - 8 - int.from_bytes(data[-8:-4], "little"), len(data))
    return bytes(data)


def read_parquet(data):
    return pq.ParquetFile(io.BytesIO(data)).read(use_threads=False).to_pylist()


@pytest.mark.parametrize(
    ("ending", "mutated", "reference"),
    [
        ("tar", mutated_tar, read_tar),
        ("jsonl", mutated_json, read_json),
        ("parquet", mutated_parquet, read_parquet),
    ],
)
def test_a_mutated_file_gives_the_right_data_or_a_clear_error(ending, mutated, reference, tmp_path):
    def read_all():
        signal.setitimer(signal.ITIMER_PROF, SECONDS)  # which ends the process
        limit = psutil.Process().memory_info().data + BYTES
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
        refused, intact = 0, (ROWS, read_tar(tar_of(MEMBERS)))
        for seed in range(TRIES):
            (path := tmp_path / f"{seed}.{ending}").write_bytes(
                data := mutated(random.Random(seed))
            )
            try:
                shards = Shards(path, cache=tmp_path / "cache")
                samples = shards.__getitems__(range(len(shards)))
            except ValueError as error:
                assert path.name in str(error), (seed, error)
                refused += 1
            else:
                assert samples in intact or samples == reference(data), seed
        return refused

    with started(read_all) as child:
        assert TRIES // 10 < child.result() < TRIES
