import re
import subprocess


def blocks(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)


def commands(script, *arguments):
    """The arguments of each `paceline` command in a shell script, with its loops expanded."""
    listing = 'paceline() { printf "%s\\t" "$@"; echo; }\n' + script
    lines = subprocess.check_output(["sh", "-c", listing, *arguments], text=True).splitlines()
    return [line.split("\t")[:-1] for line in lines]
