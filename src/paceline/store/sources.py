"""sources.json: the text of the user's files, by checksum. It never leaves the run's folder."""

import hashlib
import re
from collections.abc import Iterable
from functools import cache

from paceline.store.files import read_json, write_json
from paceline.store.folder import Folder
from paceline.store.secrets import masked

LIMIT = 2_000_000  # bytes of one start's files, smallest first. The rest have only a checksum

# Masking every string would take too long. These lines have a URL, a long key, or a telling name.
_SUSPECT = re.compile(
    r"""://|["'][\w-]{32}|(?:pass|pwd|secret|token|key|auth|cred|cookie)\w*["'\] ]*[=:] *f?["']"""
)
_LOGIN = re.compile(r"\b\w+://[^\s\"'{]+@")  # in a comment too
_LITERAL = re.compile(
    r"""(?:["']?\b(?P<name>[\w-]+)["'\]]*\s*[=:]\s*)?[a-z]?(?P<end>["'])(?P<text>[^"']*)(?P=end)"""
)


@cache
def checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


def read(folder: Folder) -> dict[str, str]:
    """Each text that the folder has, by the checksum of its file."""
    return read_json(folder.sources)


def add(folder: Folder, contents: Iterable[bytes]) -> None:
    """Keep these files' texts beside those of earlier starts."""
    texts, room = read(folder), LIMIT
    known = len(texts)
    for content in sorted(contents, key=len):
        if (room := room - len(content)) >= 0 and (key := checksum(content)) not in texts:
            texts[key] = as_text(content)
    if len(texts) > known:
        write_json(folder.sources, texts)


@cache
def as_text(content: bytes) -> str:
    """With the secrets masked that stand in its strings. `as_bytes` gives all else back."""
    lines = content.decode("utf-8", "surrogateescape").split("\n")
    for number, line in enumerate(lines):
        if ('"' in line or "'" in line or "@" in line) and _SUSPECT.search(line.lower()):
            lines[number] = _LITERAL.sub(_masked, _LOGIN.sub(lambda url: masked(url[0]), line))
    return "\n".join(lines)


def as_bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def _masked(literal: re.Match[str]) -> str:
    (text,) = masked({literal["name"] or "": literal["text"]}).values()
    if text.count("{") != literal["text"].count("{"):  # a blank that the code fills in
        return literal[0]
    return literal.string[literal.start() : literal.start("text")] + text + literal["end"]
