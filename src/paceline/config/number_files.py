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
_QUOTED_CELL = r'(?<![^\n,;\t])"(?:[^"]|"")*+"(?= *(?:[\n,;\t]|\Z))'
_COMMENT = r"#(?!N/A|[A-Z/0]+[!?]).*"  # but not a spreadsheet's #N/A or #DIV/0!
_QUOTED_OR_COMMENT = re.compile(f"({_QUOTED_CELL})|{_COMMENT}")
_DECIMAL_COMMA = re.compile(r"[+-]?\d*,\d+([eE][+-]?\d+)?")
_GROUPED = re.compile(r"[1-9]\d{0,2}([,.\s])\d{3}(\1\d{3})*(?!\1)[.,]\d+")  # 1,250.5 or 1.250,5
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[,.]\d{3}")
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
        content = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ValueError(f"{path} cannot be read as UTF-8 text: {error}") from None
    lines = [line for line in _rows(content) if not _EMPTY.fullmatch(line[1])]
    start = next((n for n, (_, text) in enumerate(lines) if not _TITLE.match(text)), len(lines))
    for at in reversed(range(start)):
        header, rows = lines[at][1], lines[at + 1 :]
        separator = _separator(header) or ","
        names = [name.lower() for name in _split(header, separator)]
        if _column(names, kind) is not None and rows:
            if len(names) > 1 and separator in rows[0][1]:
                return _decimal_points(path, list(_of_table(path, kind, names, separator, rows)))
            return list(_of_list(path, lines[start:] if len(names) > 1 else rows))
    return list(_of_list(path, lines[start:]))


def _rows(content: str) -> Iterator[Line]:
    """The lines without comments. A line break in a quoted cell becomes a space."""
    # Reading as text has turned every \r into \n, so \r is free to mark these breaks.
    content = _QUOTED_OR_COMMENT.sub(lambda found: (found[1] or "").replace("\n", "\r"), content)
    number = 1
    for row in content.split("\n"):
        yield number, row.replace("\r", " ")
        number += 1 + row.count("\r")


def _decimal_points(path: Path, cells: list[Line]) -> list[Line]:
    """Turn a column's decimal commas into points, unless a number could be read two ways."""
    cells = [(n, t.replace(m[1], "") if (m := _GROUPED.fullmatch(t)) else t) for n, t in cells]
    commas = [text for _, text in cells if _DECIMAL_COMMA.fullmatch(text)]
    if not commas:
        return cells
    is_decimal = not all(map(_THOUSANDS.fullmatch, commas))
    has_points = any("." in text for _, text in cells)
    for number, text in cells:
        if _THOUSANDS.fullmatch(text) and (has_points or not is_decimal):
            raise ValueError(
                f"line {number} of {path} has {text!r}, which could have a decimal or a thousands "
                "separator; write each number like 0.5 or 10000"
            )
    return [(n, t.replace(",", ".") if _DECIMAL_COMMA.fullmatch(t) else t) for n, t in cells]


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
        if order is not None and re.sub(r"[.,]0+$", "", cells[order]) != str(place):
            if not cells[order][:1].isdigit():
                raise ValueError(
                    f"line {number} of {path} has {cells[order][:40]!r} for an index; "
                    "remove rows of totals or units"
                )
            raise ValueError(
                f"line {number} of {path} has index {cells[order]}, but {kind} go by row, and "
                f"this is row {place}; sort the table by index, or remove that column"
            )
        yield number, cells[own]


def _column(names: list[str], kind: str) -> int | None:
    return next((place for place, name in enumerate(names) if name in HEADERS[kind]), None)


def _separator(text: str) -> str | None:
    unquoted = re.sub(_QUOTED_CELL, "", text) if '"' in text else text
    return next((each for each in ";\t," if each in unquoted), None)


def _split(text: str, separator: str | None) -> list[str]:
    quoted = separator and '"' in text
    cells = (
        next(csv.reader([text], delimiter=separator or ",")) if quoted else text.split(separator)
    )
    return [cell.strip().strip("\"'") for cell in cells]
