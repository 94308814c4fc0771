"""Numbers over seeds, as cells of Markdown tables."""

from collections.abc import Sequence

from benchmark.storage import RESULTS
from benchmark.suites import SUITES, results

NOT_RUN = "not run"


def values(suite: str, case: str, script: str, key: str = "mean") -> list:
    if not (RESULTS / f"{suite}.jsonl").exists():
        raise SystemExit(
            f"The suite {suite} has no results yet; python -m benchmark.run {suite} makes them."
        )
    return [result[key] for result in results(suite, case, script)]


def each(samples: Sequence[float], digits: int = 0) -> str:
    return ", ".join(f"{sample:z.{digits}f}" for sample in samples) or NOT_RUN


def commands(suite: str, *cases: str, script: str = "quantile") -> str:
    chosen = {
        job.case: job.command for job in SUITES[suite] if job.script == script and job.seed == 1
    }
    return "\n".join(["```sh", *(chosen[case] for case in cases), "```"])
