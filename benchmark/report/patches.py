"""Each pitfall's patch, and what it does."""

import difflib
import textwrap

from benchmark.pitfalls import PITFALLS, table
from benchmark.storage import RESULTS, read_suite


def show(name: str) -> str:
    pitfall = PITFALLS[name]
    right, wrong = (textwrap.dedent(text).splitlines() for text in pitfall.wrong)
    lines = [line[0] + line[2:] for line in difflib.ndiff(right, wrong) if line[0] != "?"]
    figures = table(read_suite(RESULTS / "pitfalls.jsonl")[name]["runs"])
    return "\n".join(["```diff", *lines, "```", "", figures])
