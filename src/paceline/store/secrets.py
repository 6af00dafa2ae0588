"""Keeping passwords and tokens out of all text that is stored, sent or shown."""

import re

MASK = "***"

_USER = re.compile(r"(?<=://)[^/\s]*@")
_QUERY = re.compile(r"(://[^\s?]*\?)[^\s'\"]*=[^\s'\"]*")


def masked(text: str) -> str:
    """The text without the credentials of any URL in it.

    >>> masked("https://me:hunter2@host/a.tar?sig=abc")
    'https://***@host/a.tar?***'
    """
    return _QUERY.sub(rf"\1{MASK}", _USER.sub(f"{MASK}@", text))
