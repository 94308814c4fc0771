"""Numbers over seeds, as cells of Markdown tables."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from benchmark.suites import SUITES, results
from distppo_tools.plots import half_width

NOT_RUN = "not run"


def values(suite: str, case: str, script: str, key: str = "mean") -> list[Any]:
    return [result[key] for result in results(suite, case, script)]


def interval(samples: Sequence[float], digits: int = 0) -> str:
    if len(samples) < 2:
        return f"{samples[0]:z,.{digits}f} (one seed)" if samples else NOT_RUN
    return f"{np.mean(samples):z,.{digits}f} ± {half_width(samples):,.{digits}f}"


def each(samples: Sequence[float], digits: int = 0) -> str:
    return ", ".join(f"{sample:z.{digits}f}" for sample in samples) or NOT_RUN


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in [header, ["---"] * len(header), *rows])


def commands(suite: str, *cases: str, script: str = "quantile") -> str:
    chosen = {job.case: job.command for job in SUITES[suite] if job.script == script and job.seed == 1}
    return "\n".join(["```sh", *(chosen[case] for case in cases), "```"])
