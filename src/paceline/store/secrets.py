"""Keeping passwords and tokens out of everything that is stored, sent or shown.

A secret is known by where it stands: in a URL, before the `@` or after the `?`; or under a name
that ends in a word such as "password", "token" or "api_key". A few services' keys are also known by
their prefix, wherever they stand.
"""

import re
from collections.abc import Mapping
from typing import Any, TypeVar, cast
from urllib.parse import unquote

T = TypeVar("T")

MASK = "***"

_ENDINGS = (
    r"password|passwd|passphrase|pwd|secrets?|credentials?|token|authorization|(?<![a-z])auth"
    r"|cookie|connection[_-]?string|webhook(?:[_-]?url)?"
    r"|(?:api|access|secret|private|account|auth|license|client|wandb|openai|comet)[_-]?keys?"
)
_SECRET_NAME = re.compile(rf"(?:{_ENDINGS})$", re.IGNORECASE)
_VOCABULARY_NAME = re.compile(
    r"(?<![a-z])(?:pad|padding|bos|eos|eot|sos|unk|oov|sep|cls|class|mask|blank|start|end|stop|first"
    r"|last|next|per|special|image|audio|video|delimiter|placeholder|register)[_-]?token$",
    re.IGNORECASE,
)
_VOCABULARY_VALUE = re.compile(r"<.*>|\[.*\]|[-+.\d]{1,9}")
# Nothing, or a reference to where the secret is kept.
_NO_SECRET = re.compile(r"|none|null|true|false|\?\?\?|\$\{[^,{}]*\}", re.IGNORECASE)

# pathlib turns "://" into ":/". A password may hold a slash, but ":8080/" is a port.
_USER = re.compile(
    r"""(?<![\w+])(?P<scheme>\w[\w+]++://?)
    (?P<user>[^\s/"?\[]+ | [^\s/"?\[:@]*:(?!:|\d*/)(?:(?!://)[^\s"@])+)@""",
    re.VERBOSE,
)
_NO_USER = ("file:", "abfs", "wasb")  # Azure names a container before the @
# In a glob, "?" stands for one character.
_QUERY = re.compile(
    r"""(?<=[^\s?])\?(?!(?:download|raw|dl)=(?:true|1)(?![&\w]))
    (?P<query>[\w.%-]+=[^\s'"]*[^\s'",.:;)\]] | [\w.%-]+= | [\w%-]{12,}+(?![./*?\[]\S))""",
    re.VERBOSE,
)
_VALUE = (
    r"""(?P<value>"(?:[^"\\\n]|\\.)*"|'[^'\n]*'|\$\{[^\s}]*\}|(?:Bearer |Basic )?[^\s,'")}]+)"""
)
_NAME = rf"(?<![\w.-])(?P<name>[\w.-]{{0,80}}(?:{_ENDINGS}))"
_NAMED = [
    re.compile(pattern, re.IGNORECASE | re.MULTILINE)
    for pattern in (
        rf"""{_NAME}(?: ?= ?|["']: ?){_VALUE}""",  # an override, a repr, JSON
        rf"(?:^[ \t-]*|[{{,] ?){_NAME}: +{_VALUE}",  # YAML, a header
        rf"""(?=--){_NAME}(?:["'],)? +(?!["']?-){_VALUE}""",  # an option, also in a list's repr
    )
]
_PREFIXED = re.compile(
    r"\b(?:(?:hf|gh[pousr])_[A-Za-z0-9]{30,}|(?:sk-|github_pat_|glpat-|xox[bp]-|wandb_v1_)[\w-]{30,}"
    r"|(?<=Bearer )[\w.~+/=-]{16,})"
)


def masked(value: T, *, url: str = "") -> T:
    """A copy with `***` in place of every secret.

    Args:
        value: Text, a command line as a list, or dicts, lists and tuples at any depth. Other
            objects are left as they are, so turn them into text first.
        url: The URL that a library's error is about. Its credentials are also masked where the
            text has them without the rest of the URL.

    >>> masked("cannot read https://me:hunter2@host/a.tar?sig=abc")
    'cannot read https://***@host/a.tar?***'
    >>> masked({"hub": {"token": "abc"}, "max_tokens": 512, "pad_token": "<pad>"})
    {'hub': {'token': '***'}, 'max_tokens': 512, 'pad_token': '<pad>'}
    >>> masked(["train.py", "--api-key", "abc", "db.password=abc", "--tokenizer", "gpt2"])
    ['train.py', '--api-key', '***', 'db.password=***', '--tokenizer', 'gpt2']
    """
    if isinstance(value, str):
        return cast(T, _masked_text(value, url))
    if isinstance(value, Mapping):
        return cast(T, {masked(name): _under(name, each, url) for name, each in value.items()})
    if isinstance(value, list | tuple):
        items = [_argument(value[at - 1] if at else "", each, url) for at, each in enumerate(value)]
        return cast(T, items if isinstance(value, list) else tuple(items))
    return value


def _is_secret(name: Any, value: Any) -> bool:
    if not (isinstance(name, str) and _SECRET_NAME.search(name)):
        return False
    if name.lower().endswith("token") and (
        _VOCABULARY_NAME.search(name) or _VOCABULARY_VALUE.fullmatch(str(value))
    ):
        return False
    return not _NO_SECRET.fullmatch(str(value))


def _under(name: Any, value: Any, url: str) -> Any:
    """A value that stands under this name."""
    if isinstance(value, Mapping | list | tuple) and _is_secret(name, MASK):
        if isinstance(value, Mapping):
            return {key: _under(name, each, url) for key, each in value.items()}
        return [_under(name, each, url) for each in value]
    return MASK if _is_secret(name, value) else masked(value, url=url)


def _argument(before: Any, item: Any, url: str) -> Any:
    """An item of a list, which may be a command line. There, a value can hold spaces."""
    if isinstance(item, str):
        name, is_assigned, value = item.partition("=")
        if is_assigned and re.fullmatch(r"[+\w.-]+", name) and _is_secret(name, value):
            return f"{name}={MASK}"
        if re.fullmatch(r"--?[\w.-]+", str(before)) and not item.startswith("--"):
            return _under(before, item, url)
    return masked(item, url=url)


def _masked_text(text: str, url: str) -> str:
    def user(found: re.Match[str]) -> str:
        is_safe = found["scheme"].startswith(_NO_USER) and ":" not in found["user"]
        is_safe |= bool(re.fullmatch(r"([^:$]*:|\$\{[^,}]*\}:)?\$\{[^,}]*\}", found["user"]))
        return found[0] if is_safe else f"{found['scheme']}{MASK}@"

    def word(found: re.Match[str]) -> str:
        start, _, rest = found[0].partition(":/")
        return f"{start}:/{_QUERY.sub(f'?{MASK}', rest)}" if rest else found[0]

    def named(found: re.Match[str]) -> str:
        value = found["value"]
        quote = value[0] if value[0] in "'\"" else ""
        if not _is_secret(found["name"], value.strip(quote)):
            return found[0]
        return f"{found[0].removesuffix(value)}{quote}{MASK}{quote}"

    if ":/" in text:
        text = re.sub(r"\S+", word, _USER.sub(user, text))
    for pattern in _NAMED:
        text = pattern.sub(named, text)
    for secret in _secrets_of(url):
        text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", MASK, text)
    return _PREFIXED.sub(MASK, text)


def _secrets_of(url: str) -> list[str]:
    """The password and the longer values of the query, as typed and as decoded, longest first."""
    found = [each["user"].split(":", 1)[-1] for each in _USER.finditer(url)]
    for each in _QUERY.finditer(url):
        found += [each["query"], *re.findall(r"=([^&]{6,})", each["query"])]
    return sorted({*found, *map(unquote, found)} - {""}, key=len, reverse=True)
