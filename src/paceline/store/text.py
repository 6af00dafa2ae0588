"""Users' names and values, made safe to print."""


def printable(text: str) -> str:
    """The text with its control characters spelt out, so that a terminal does not obey them."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
