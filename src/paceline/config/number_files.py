"""The numbers in a text file, as people save them: a column, a row, a list or a table."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path

Line = tuple[int, str]  # its number, from 1, and its text

HEADERS = {
    "indices": ("index", "indices", "idx"),
    "weights": ("weight", "weights"),
    "lengths": ("length", "lengths"),
    "labels": ("label", "labels"),
}

_MAX_BYTES = 100 * 2**20
_COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?]).*")  # but not a spreadsheet's #N/A or #DIV/0!
_EMPTY = re.compile(r"""[\s,;"']*""")
# A line that starts with a word, unless that word is a value or a mistyped one, like NaN or O.5.
_TITLE = re.compile(
    rf"{_EMPTY.pattern}(?!(nan?|n/a|null|none|inf|infinity|true|false)\b|.\.?\d)[^\W\d]",
    re.IGNORECASE,
)


def read(path: Path, kind: str) -> list[Line]:
    """Each cell that should hold a number, with its line."""
    if path.stat().st_size > _MAX_BYTES:
        raise ValueError(f"{path} is larger than 100 MiB; save it with numpy.save, as .npy")
    try:
        texts = _COMMENT.sub("", path.read_text(encoding="utf-8-sig")).splitlines()
    except (OSError, UnicodeError) as error:
        raise ValueError(f"{path} cannot be read as UTF-8 text: {error}") from None
    lines = [line for line in enumerate(texts, 1) if not _EMPTY.fullmatch(line[1])]
    start = next((n for n, (_, text) in enumerate(lines) if not _TITLE.match(text)), len(lines))
    for at in reversed(range(start)):
        header, rows = lines[at][1], lines[at + 1 :]
        separator = _separator(header) or ","
        names = [name.lower() for name in _split(header, separator)]
        if _column(names, kind) is not None and rows:
            if len(names) > 1 and separator in rows[0][1]:
                return list(_of_table(path, kind, names, separator, rows))
            return list(_of_list(path, lines[start:] if len(names) > 1 else rows))
    return list(_of_list(path, lines[start:]))


def _of_list(path: Path, lines: list[Line]) -> Iterator[Line]:
    bracketed = bool(lines) and lines[0][1].lstrip().startswith("[")
    for number, text in lines:
        text = text.strip().strip("[]" if bracketed else "")
        cells = [cell for cell in _split(text, _separator(text)) if cell]
        if len(cells) > 1 and len(lines) > 1 and not bracketed:
            raise ValueError(
                f"line {number} of {path} is {text[:40]!r}, which could be a table's row or a "
                "number with a comma or space in it; keep one number on each line, written like "
                "0.5 or 10000, or name a table's column index, weight, length or label"
            )
        yield from ((number, cell) for cell in cells)


def _of_table(
    path: Path, kind: str, names: list[str], separator: str, rows: list[Line]
) -> Iterator[Line]:
    own = _column(names, kind) or 0
    order = None if kind == "indices" else _column(names, "indices")
    for place, (number, text) in enumerate(rows):
        if len(cells := _split(text, separator)) != len(names):
            raise ValueError(
                f"line {number} of {path} has {len(cells)} cells under {len(names)} headers; "
                "write each number like 0.5 or 10000"
            )
        if order is not None and cells[order] != str(place):
            raise ValueError(
                f"line {number} of {path} has index {cells[order]}, but {kind} go by row, and "
                f"this is row {place}; sort the table by index, or remove that column"
            )
        yield number, cells[own]


def _column(names: list[str], kind: str) -> int | None:
    return next((place for place, name in enumerate(names) if name in HEADERS[kind]), None)


def _separator(text: str) -> str | None:
    return next((each for each in ";\t," if each in text), None)


def _split(text: str, separator: str | None) -> list[str]:
    quoted = separator and '"' in text
    cells = (
        next(csv.reader([text], delimiter=separator or ",")) if quoted else text.split(separator)
    )
    return [cell.strip().strip("\"'") for cell in cells]
