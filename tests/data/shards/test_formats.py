import glob
import io
import json
import os
import shutil
import subprocess
import tarfile
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard
from support.shards import ENDINGS, payload, tar_of, write

from paceline import Shards


def everything(shards):
    return shards.__getitems__(range(len(shards)))


@pytest.mark.parametrize("ending", [*ENDINGS, "jsonl.bz2", "jsonl.xz", "jsonl.zip"])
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


@pytest.mark.parametrize("has_nulls", [False, True])
def test_parquet_values_of_every_type_are_those_that_pyarrow_gives(has_nulls, tmp_path):
    image = pa.struct({"bytes": pa.binary(), "path": pa.string(), "size": pa.list_(pa.int16())})
    values = {
        **dict.fromkeys(["int8", "int64", "float32", "float64", "date32"], (-3, 0, 7)),
        **dict.fromkeys(["binary", "large_binary", "string", "large_string"], ("é\0", "", "abc")),
        "uint64": (2**64 - 1, 0, 1),
        "float16": np.array([0.1, 1, 2], np.float16),
        "bool": (True, False, True),
        pa.list_(pa.int32()): ([1, 2], [], [3]),
        pa.large_list(pa.float32()): ([0.1], [None], []),
        pa.list_(pa.list_(pa.string())): ([["a"], []], [], [["b", "c"]]),
        pa.list_(pa.int8(), 2): ([1, 2], [3, 4], [5, 6]),
        pa.list_(pa.null()): ([], [], []),
        pa.map_(pa.string(), pa.int8()): ({"a": 1}, {}, {"b": 2}),
        pa.dictionary(pa.int8(), pa.string()): ("a", "b", "a"),
        image: [{"bytes": b"", "path": path, "size": [1, 2]} for path in ("a", None, "c")],
    }
    columns = {str(t): pa.array([*own, *[None] * has_nulls, *own], t) for t, own in values.items()}
    if has_nulls:  # older releases of pyarrow cannot read them back
        del columns[str(pa.list_(pa.int8(), 2))]
    pq.write_table(pa.table(columns), path := tmp_path / "a.parquet", row_group_size=5)
    assert repr(everything(Shards(path))) == repr(pq.read_table(path).to_pylist())


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_tar_members_are_found_under_any_kind_of_header(format, tmp_path):
    keys = ["a", "b" * 96, "deep/" * 25 + "c", "é", "d e", "\udcff", "f"]
    with tarfile.open(path := tmp_path / "a.tar", "w", format=format) as archive:
        for number, key in enumerate(keys):
            for extension, size, time in [("bin", 511 + number, 1), ("cls", number % 2, 1.5)]:
                header = tarfile.TarInfo(f"{key}.{extension}")
                header.size, header.mtime = size, time
                archive.addfile(header, io.BytesIO(bytes([number]) * size))
    assert everything(Shards(path)) == [
        {"__key__": key, "bin": bytes([n]) * (511 + n), "cls": bytes([n]) * (n % 2)}
        for n, key in enumerate(keys)
    ]


@pytest.mark.parametrize("ending", [*ENDINGS, "jsonl.bz2", "jsonl.xz"])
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


@pytest.mark.parametrize("kept", [1024 * 5, 1024 * 9 - 100])
def test_a_tar_whose_download_stopped_in_a_file_of_full_size_is_refused(kept, tmp_path):
    data = tar_of({f"{n}.txt": b"x" * 500 for n in range(10)})
    (tmp_path / "a.tar").write_bytes(data[:kept].ljust(len(data), b"\0"))
    with pytest.raises(ValueError, match="zeros, as after an unfinished download"):
        Shards(tmp_path / "a.tar")


@pytest.mark.skipif(not shutil.which("tar"), reason="needs tar")
@pytest.mark.parametrize("blocking", ["1", "20", "128"])
def test_a_label_that_tar_appends_replaces_the_old_one(blocking, tmp_path):
    def tar(mode, members):
        for member, text in members.items():
            (tmp_path / member).write_text(text)
        subprocess.run(["tar", "-b", blocking, mode, "a.tar", *members], cwd=tmp_path, check=True)

    tar("-cf", {"0.cls": "cat", "0.jpg": "a", "1.cls": "cat", "1.jpg": "b"})
    tar("-rf", {"./0.cls": "dog"})
    assert everything(Shards(tmp_path / "a.tar")) == [
        {"__key__": "0", "cls": b"dog", "jpg": b"a"},
        {"__key__": "1", "cls": b"cat", "jpg": b"b"},
    ]
    tar("-rf", {"0.jpg": "c"})
    with pytest.raises(ValueError, match="every member of 0 twice"):
        Shards(tmp_path / "a.tar")


def test_a_dot_within_a_key_is_refused_unless_the_extensions_are_named(tmp_path):
    members = {f"{kind}.{n}.jpg": b"x" for kind in ("cat", "dog") for n in range(3)}
    (tmp_path / "a.tar").write_bytes(tar_of(members))
    with pytest.raises(ValueError, match=r"cat.0.jpg and cat.1.jpg would be one.*first dot"):
        Shards(tmp_path / "a.tar")
    assert len(Shards(tmp_path / "a.tar", columns=["0.jpg", "1.jpg"])) == 2
    (tmp_path / "b.tar").write_bytes(tar_of(members | {"cat.txt": b"", "dog.txt": b""}))
    assert len(Shards(tmp_path / "b.tar")) == 2


@pytest.mark.parametrize(
    "pattern",
    ["*/*.jsonl", "**/*.jsonl", "**", "*/deep/*", "[al]*/?.jsonl", "**/.*.jsonl", "**/deep/**/*"],
)
@pytest.mark.parametrize("is_remote", [False, True])
def test_a_glob_matches_what_pythons_does(pattern, is_remote, tmp_path):
    names = ["a/1", "a/._1", "a/_2", "a/deep/3", "_b/4", "a/.ipynb_checkpoints/1", "5", "../far/6"]
    root = tmp_path / "run[1]"
    root.mkdir()
    for name in names:
        (path := root / f"{name}.jsonl").parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"name": name}))
    (root / "linked").symlink_to(tmp_path / "far")
    paths = sorted(root / name for name in glob.glob(pattern, root_dir=root, recursive=True))
    expected = [json.loads(path.read_text()) for path in paths if path.is_file()]
    url = f"{root}/{pattern}"
    if is_remote:
        shutil.copytree(root, tmp_path / "copy")
        url = f"zip://{pattern}::{shutil.make_archive(tmp_path / 'all', 'zip', tmp_path / 'copy')}"
    assert expected and everything(Shards(url)) == expected


@pytest.mark.parametrize("columns", [None, ["x", "label"], ["city"]])
def test_a_partitioned_dataset_is_read_as_by_pyarrow(columns, tmp_path):
    import pandas as pd

    frame = pd.DataFrame({"x": range(6), "label": [0, 1, 10] * 2, "city": ["a/b c", "7"] * 3})
    frame.to_parquet(root := tmp_path / "seed=1" / "data", partition_cols=["label", "city"])
    shutil.copytree(root / "label=0", root / "_temporary/0/label=0")
    (root / "_SUCCESS").touch()
    expected = pq.read_table(root, columns=columns).to_pylist()
    for pattern in ("**/*.parquet", "**"):
        found = everything(Shards(root / pattern, columns=columns))
        assert len(found) == 6 and all(found.count(row) == expected.count(row) for row in expected)
    before = Shards(root / "**")._identity()
    (root / "label=10").rename(root / "label=11")
    assert Shards(root / "**")._identity() != before


def test_types_that_a_writer_chose_by_the_values_are_read_together(tmp_path):
    import pandas as pd

    for name, count, tags in [("a", 2, []), ("b", 300, ["x"])]:
        kinds = pd.Categorical(map(str, range(count)))
        frame = pd.DataFrame({"kind": kinds, "tags": [tags] * count, "n": kinds.codes})
        frame.to_parquet(tmp_path / f"{name}.parquet")
    tables = [pq.read_table(tmp_path / f"{name}.parquet") for name in "ab"]
    assert all(a.type != b.type for a, b in zip(*(t.schema for t in tables), strict=True))
    assert everything(Shards(tmp_path / "*.parquet")) == [r for t in tables for r in t.to_pylist()]


ROWS = [{"text": f"é, ] {n}" * 300, "n": [n, {"x": None}]} for n in range(30)]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS).encode()


def long_zstd(data):
    parameters = zstandard.ZstdCompressionParameters(window_log=31, hash_log=6, chain_log=6)
    stream = zstandard.ZstdCompressor(compression_params=parameters).compressobj()
    return stream.compress(data) + stream.flush()


JSON_FILES = {
    "bom.jsonl": lambda: b"\xef\xbb\xbf\r\n" + LINES,
    "array.json": lambda: json.dumps(ROWS).encode(),
    "indented.json": lambda: json.dumps(ROWS, indent=2, ensure_ascii=False).encode("utf-8-sig"),
    "long.jsonl.zst": lambda: long_zstd(LINES),
    "frames.jsonl.zstd": lambda: zstandard.compress(LINES[:99]) + zstandard.compress(LINES[99:]),
    "a.jsonl.lz4": lambda: pa.compress(LINES, "lz4", asbytes=True),
}


@pytest.mark.parametrize("name", JSON_FILES)
def test_json_is_read_as_people_save_it_and_not_if_it_is_cut(name, tmp_path):
    (path := tmp_path / name).write_bytes(data := JSON_FILES[name]())
    assert everything(Shards(path)) == ROWS
    path.write_bytes(data[:-5])
    with pytest.raises(ValueError, match="truncated"):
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
        ("array.json", {}, "starts as a JSON array, but is truncated.*line 2"),
        ("wide.jsonl", {}, "is UTF-16"),
        ("empty.jsonl.gz", {}, "has 0 bytes"),
        ("two.jsonl.zip", {}, r"holds 2 files; name them as in zip://\*\*/\*.jsonl::/"),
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
    texts = {"notes.txt": "", "array.json": "[\n{},", "empty.jsonl": "\n", "empty.jsonl.gz": ""}
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "wide.jsonl").write_text("{}\n", "utf-16")
    with zipfile.ZipFile("two.jsonl.zip", "w") as archive:
        archive.writestr("a.jsonl", "{}\n"), archive.writestr("b.jsonl", "{}\n")
    with pytest.raises((OSError, TypeError, ValueError), match=words):
        Shards(paths, **options)
