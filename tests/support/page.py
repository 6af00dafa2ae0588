"""Serving the dashboard, and finding and pressing things in its page."""

import re
import subprocess
import sys
from contextlib import contextmanager

from playwright.sync_api import expect

_SERVE = """import sys
sys.modules["torch"] = None
from paceline.dashboard.server import serve
serve(sys.argv[1], port=0)
"""


def serving(root):
    """A server that cannot import torch. The first line of its output ends with the link."""
    return subprocess.Popen([sys.executable, "-c", _SERVE, root], stdout=subprocess.PIPE, text=True)


def chart(page, name):
    return page.get_by_role("figure", name=name, exact=True)


def press(scope, name):
    scope.get_by_role("button", name=name, exact=True).click()


@contextmanager
def agreeing(page, meanwhile=None):
    """Agree to the question that the block raises. Gives its text, and what `meanwhile()` gave."""
    asked = []

    def agree(dialog):
        asked.extend([dialog.message, *([meanwhile()] if meanwhile else [])])
        dialog.accept()

    page.once("dialog", agree)
    with page.expect_event("dialog"):
        yield asked


def step_in(output, words):
    """Wait for `words` and a step to be shown, and return the step."""
    expect(output).to_have_text(re.compile(rf"^{re.escape(words)} step [\d,]+$"))
    return int(output.inner_text().split()[-1].replace(",", ""))


def field(page, label):
    return page.get_by_role("form", name=label, exact=True)


def enter(page, label, text):
    field(page, label).get_by_role("textbox").fill(text)
    press(field(page, label), "Set")
    return field(page, label).locator("output")


def along(plot, share):
    """A position at this share of a plot's width, halfway up."""
    box = plot.bounding_box()
    return {"x": share * box["width"], "y": box["height"] / 2}
