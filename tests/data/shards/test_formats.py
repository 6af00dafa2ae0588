import os
import shutil
import subprocess

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.shards import ENDINGS, payload, write

from paceline import Shards


def everything(shards):
    return shards.__getitems__(range(len(shards)))


@pytest.mark.parametrize("ending", [*ENDINGS, "jsonl.bz2", "jsonl.xz"])
def test_samples_come_as_they_were_written_with_files_in_sorted_order(ending, tmp_path):
    write(tmp_path, ending, size=1000)
    paths = sorted(tmp_path.glob(f"*.{ending}"), reverse=True)
    rows = [{"n": str(n), "txt": payload(n, 1000)} for n in range(120)]
    if ending.startswith("tar"):
        rows = [{"__key__": r["n"]} | {k: v.encode() for k, v in r.items()} for r in rows]
    shards = Shards(paths)
    assert everything(shards) == rows
    assert (shards[-1], shards[np.int64(3)]) == (rows[-1], rows[3])
    assert Shards(paths, columns=["n"])[50] == {k: v for k, v in rows[50].items() if k != "txt"}
    with pytest.raises(IndexError, match="no index 120 in 120 samples"):
        shards[120]


@pytest.mark.skipif(not shutil.which("tar"), reason="needs tar")
@pytest.mark.parametrize("name", ["a.tar", "a.tgz"])
def test_tar_may_hold_folders_long_names_hard_links_and_members_out_of_order(name, tmp_path):
    (tmp_path / "v1.0").mkdir()
    long = "v1.0/" + "é" * 90
    members = {f"{long}.JPG": b"1" * 30_000, "b.jpg": b"2", f"{long}.seg.png": b"", "README": b"x"}
    for member, content in members.items():
        (tmp_path / member).write_bytes(content)
    os.link(tmp_path / "b.jpg", tmp_path / "c.jpg")
    command = ["tar", "caf", name, "--no-recursion", "v1.0", *members, "c.jpg"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert everything(Shards(tmp_path / name)) == [
        {"__key__": long, "jpg": b"1" * 30_000, "seg.png": b""},
        {"__key__": "b", "jpg": b"2"},
        {"__key__": "c", "jpg": b"2"},
    ]


def test_parquet_from_pandas_and_hugging_face_is_read_together(tmp_path):
    import datasets
    import pandas as pd

    rows = [
        {"text": "a", "ids": [1, 2], "image": {"bytes": b"\0", "path": "p"}, "score": 0.5},
        {"text": None, "ids": [], "image": {"bytes": b"", "path": "q"}, "score": 2.0},
    ]
    pd.DataFrame(rows, index=["x", "y"]).to_parquet(tmp_path / "a.parquet")
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "b.parquet")
    table = pa.Table.from_pylist(rows).select([3, 2, 1, 0])
    pq.write_table(table, tmp_path / "c.parquet", row_group_size=1, compression="zstd")
    pq.write_table(table[:0], tmp_path / "d.parquet")
    assert everything(Shards(tmp_path / "*.parquet")) == rows * 3


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("kept", [0.3, 0.77])
def test_a_truncated_file_is_named(ending, kept, tmp_path):
    pattern = write(tmp_path, ending)
    os.truncate(path := tmp_path / f"01.{ending}", int(path.stat().st_size * kept) - 9)
    with pytest.raises(ValueError, match=rf"01.{ending} (is|seems) truncated.*\d"):
        Shards(pattern)


@pytest.mark.parametrize("damage", ["cut", "overwritten", "joined"])
def test_a_tar_that_only_seems_to_end_is_refused(damage, tmp_path):
    write(tmp_path, "tar", files=1)
    data, at = (path := tmp_path / "00.tar").read_bytes(), 10 * 2048
    rest = {"cut": b"", "overwritten": b"?" * 512 + data[at + 512 :], "joined": data[at:] + data}
    path.write_bytes(data[:at] + rest[damage])
    with pytest.raises(ValueError, match=r"00.tar is truncated or corrupt after the header of \d"):
        Shards(path)


def test_a_bad_line_fails_alone_and_is_named_by_its_number(tmp_path):
    lines = b'\xef\xbb\xbf{"a": 1}\r\n\n{"a": \n[2]\n{"b": 3}\n"\xff"\n{"a": 4}'
    (tmp_path / "a.jsonl").write_bytes(lines)
    shards = Shards(tmp_path / "a.jsonl", columns=["a"])
    assert shards.__getitems__([0, 5]) == [{"a": 1}, {"a": 4}]
    for index, cause in enumerate(["not valid JSON", "a list", "no field 'a'", "not valid"], 1):
        with pytest.raises(ValueError, match=rf"a.jsonl, line {index + 2}, .*{cause}"):
            shards[index]


def test_a_corrupt_row_group_is_named_and_the_others_are_read(tmp_path):
    write(tmp_path, "parquet", files=1)
    with open(tmp_path / "00.parquet", "r+b") as file:
        file.seek(4)
        file.write(b"\xff" * 40)
    shards = Shards(tmp_path / "00.parquet")
    assert shards[10]["n"] == "10"
    with pytest.raises(ValueError, match=r"row group 0 of .*00.parquet is corrupt"):
        shards[0]


@pytest.mark.parametrize(
    ("other", "words"),
    [({"a": ["1"], "b": [1]}, "int64 in .*0.parquet and string in"), ({"b": [1]}, "missing in")],
)
def test_a_schema_that_differs_is_refused_unless_the_column_is_left_out(other, words, tmp_path):
    pq.write_table(pa.table({"a": [1], "b": [1]}), tmp_path / "0.parquet")
    pq.write_table(pa.table(other), tmp_path / "1.parquet")
    with pytest.raises(ValueError, match=f"column 'a' is .*{words} .*1.parquet"):
        Shards(tmp_path / "*.parquet")
    assert everything(Shards(tmp_path / "*.parquet", columns=["b"])) == [{"b": 1}] * 2


@pytest.mark.parametrize(
    ("paths", "options", "words"),
    [
        ("*.tgz", {}, r"no file matches /.*\*.tgz"),
        (["00.tar", "01.tar"], {}, "no file matches .*01.tar"),
        ("{00..01}.tar", {}, "in place of the braces"),
        (".", {}, "it is a folder"),
        ([], {}, "paths is empty"),
        (3, {}, "paths holds 3"),
        (["*.tar", "00.tar"], {}, "00.tar twice"),
        ("00.*", {}, "several formats"),
        ("notes.txt", {}, "format of .*notes.txt is unknown"),
        ("array.json", {}, "starts with a JSON array"),
        ("empty.jsonl", {}, "there are no samples"),
        ("00.tar", {"columns": ["jpg"]}, r"no column 'jpg'; it has \['n', 'txt'\]"),
        ("00.parquet", {"columns": ["jpg"]}, "no column 'jpg'"),
        ("00.tar", {"window": 0}, "window is 0"),
        ("00.tar", {"cache_size": "1GB"}, "cache_size is '1GB'"),
        ("00.tar", {"cache": "s3://bucket"}, "must be a folder on a file system"),
        ("00.tar", {"cache": "notes.txt"}, "the cache .* cannot be used"),
    ],
)
def test_wrong_arguments_are_refused_with_the_cause(paths, options, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path, "tar", files=1, each=4), write(tmp_path, "parquet", files=1, each=4)
    for name, text in {"notes.txt": "", "array.json": "[\n{}]", "empty.jsonl": "\n"}.items():
        (tmp_path / name).write_text(text)
    with pytest.raises((OSError, TypeError, ValueError), match=words):
        Shards(paths, **options)
