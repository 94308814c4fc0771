"""The command line."""

import importlib.util
import sys
from pathlib import Path
from typing import Annotated, Literal

import tyro
from tyro.conf import Positional

from .experiments.sweep import Sweep, sweep
from .saved.runs import ToolError, find_runs


def require(*packages: str) -> None:
    missing = " and ".join(name for name in packages if not importlib.util.find_spec(name))
    if missing:
        raise ToolError(f'this needs {missing}: pip install ".[tools]" in a clone of distppo')


def export(
    run: Positional[Path], cvar_limit: float | None = None, script: Path | None = None
) -> None:
    """Write one step of the run's policy into its folder: policy.pt2, policy.onnx and policy.json.

    Args:
        run: a run's folder
        cvar_limit: export the best policy for this limit, from a run with a CVaR frontier or limit
        script: your changed copy of the script; it is executed
    """
    require("onnx", "onnxscript")
    from .saved import export
    from .saved.scripts import load_policy, script_for

    run = run.expanduser()
    module = script_for(run, script)
    if cvar_limit is not None and not hasattr(module.Args, "cvar_limit"):
        raise ToolError(f"--cvar-limit: {module.SCRIPT} knows no CVaR")
    print("Wrote", *export.export(load_policy(run, module, cvar_limit), run))


def report(
    runs: Positional[list[Path]],
    output: Path | None = None,
    episodes: int = 500,
    script: Path | None = None,
) -> None:
    """Write one HTML page about these runs.

    Args:
        runs: run folders, or folders of them
        output: by default report.html: in the folder of a single run, else in the working one
        episodes: played for each run's calibration check; 0 leaves it out
        script: your changed copy, for the calibration of its runs; it is executed
    """
    require("matplotlib", "scipy")
    from .saved import report

    if not runs or not 0 <= episodes <= 100_000:
        raise ToolError("give at least one run's folder, and --episodes from 0 to 100,000")
    folders = find_runs(runs)
    page = report.page(folders, script, episodes)
    output = (
        output.expanduser()
        if output
        else (folders[0] if len(folders) == 1 else Path()) / "report.html"
    )
    output.write_text(page, encoding="utf-8")
    print("Wrote", output)


def compare(
    folders: Positional[list[Path]],
    output: Path = Path("comparison"),
    metric: str = "mean",
    baseline: str | None = None,
    x_axis: Literal["steps", "time"] = "steps",
    smoothing: float = 0.05,
) -> None:
    """Write learning curves and tables, with 95% intervals over seeds. Executes nothing.

    Args:
        folders: run folders, or folders of them
        output: the folder for the figures and tables
        metric: a key of the summary, such as cvar; a logged tag; auc; or auc:TAG
        baseline: a group's name or part of it; the table gives each group's difference from it
        x_axis: of the curves; time is that of training alone
        smoothing: the share of a run over which its curve is averaged; 0 is none
    """
    require("matplotlib", "scipy")
    from .experiments import compare

    if not folders:
        raise ToolError("give at least one folder of runs")
    options = compare.Options(metric, baseline, x_axis, smoothing)
    print(compare.compare(find_runs(folders), output.expanduser(), options), f"\nWrote {output}")


def run_sweep(options: Annotated[Sweep, tyro.conf.arg(name="")]) -> None:
    """Run every command on every task and seed. It skips finished runs, and resumes the others."""
    if failed := sweep(options):
        sys.exit(f"{len(failed)} of the runs failed; the same command tries them again")


def main() -> None:
    try:
        tyro.extras.subcommand_cli_from_dict(
            {"sweep": run_sweep, "compare": compare, "report": report, "export": export}
        )
    except (ToolError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
