"""Fill every `<!-- report: name -->` block in the README and the docs, and redraw the plots."""

import re
from pathlib import Path

import tyro

from benchmark.report import ablations, cores, learning, limits, patches, plots, timing
from benchmark.storage import ROOT

BLOCK = re.compile(r"(<!-- report: (\w+)\.([\w -]+) -->\n).*?(<!-- end -->)", re.DOTALL)
MODULES = {
    module.__name__.split(".")[-1]: module
    for module in (ablations, cores, learning, limits, patches, timing)
}


def content(module: str, call: str) -> str:
    """A block named `timing.speed` gets what benchmark.report.timing.speed() returns.

    Further words are arguments.
    """
    function, *arguments = call.split()
    return getattr(MODULES[module], function)(*arguments)


def fill(page: str) -> str:
    return BLOCK.sub(lambda block: f"{block[1]}{content(block[2], block[3])}\n{block[4]}", page)


def main(root: Path = ROOT) -> None:
    """Rebuild the tables and plots.

    Args:
        root: the folder that holds README.md and docs/
    """
    for path in [root / "README.md", *sorted(root.glob("docs/*.md"))]:
        path.write_text(fill(path.read_text(encoding="utf-8")), encoding="utf-8")
    plots.draw_all(root / "docs" / "plots")


if __name__ == "__main__":
    tyro.cli(main)
