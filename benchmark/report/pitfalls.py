"""Each pitfall's patch, and what it does."""

from benchmark.pitfalls import PITFALLS, table
from benchmark.results import RESULTS, read_suite


def show(name: str) -> str:
    pitfall = PITFALLS[name]
    lines = [sign + line.strip() for sign, text in zip("-+", pitfall.wrong, strict=True) for line in text.splitlines()]
    figures = table(read_suite(RESULTS / "pitfalls.jsonl")[name]["runs"])
    return "\n".join(["```diff", *lines, "```", "", figures])
