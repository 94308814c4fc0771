"""The command line."""

import importlib.util
import sys
from pathlib import Path
from typing import Annotated

import tyro
from tyro.conf import Positional

from .runs import ToolError, find_runs
from .sweep import Sweep, sweep


def require(*packages: str) -> None:
    if missing := [name for name in packages if not importlib.util.find_spec(name)]:
        raise ToolError(f'this needs {" and ".join(missing)}: pip install ".[tools]" in a clone of distppo')


def export(run: Positional[Path], cvar_limit: float | None = None, script: Path | None = None) -> None:
    """Write one step of the run's policy into its folder, as policy.pt2 and policy.onnx, described in policy.json.

    Args:
        run: a run's folder
        cvar_limit: export the best policy for this limit, from a run with a CVaR frontier or limit
        script: your changed copy of the script; it is executed
    """
    require("onnx", "onnxscript")
    from . import export
    from .scripts import load_policy, script_for

    run = run.expanduser()
    module = script_for(run, script)
    if cvar_limit is not None and not hasattr(module.Args, "cvar_limit"):
        raise ToolError(f"--cvar-limit: {module.SCRIPT} knows no CVaR")
    policy = load_policy(run, module, **{} if cvar_limit is None else {"cvar_limit": cvar_limit})
    print("Wrote", *export.export(module, policy, run))


def report(
    runs: Positional[list[Path]], output: Path | None = None, episodes: int = 500, script: Path | None = None
) -> None:
    """Write one HTML page about these runs.

    Args:
        runs: run folders, or folders of them
        output: by default report.html, in the run's folder if there is one run, else in the working folder
        episodes: played for each run's calibration check; 0 leaves it out
        script: your changed copy of the script, for the calibration of its runs; it is executed
    """
    require("matplotlib", "scipy")
    from . import report

    if not runs or not 0 <= episodes <= 100_000:
        raise ToolError("give at least one run's folder, and --episodes from 0 to 100,000")
    folders = find_runs(runs)
    page = report.page(folders, script, episodes)
    output = output.expanduser() if output else (folders[0] if len(folders) == 1 else Path()) / "report.html"
    output.write_text(page, encoding="utf-8")
    print("Wrote", output)


def compare(folders: Positional[list[Path]], output: Path = Path("comparison")) -> None:
    """Write learning curves and a table of final scores, with 95% intervals over seeds. Executes nothing.

    Args:
        folders: run folders, or folders of them
        output: the folder for the figures and tables
    """
    require("matplotlib", "scipy")
    from . import compare

    if not folders:
        raise ToolError("give at least one folder of runs")
    print(compare.compare(find_runs(folders), output.expanduser()), f"\nWrote {output}")


def run_sweep(options: Annotated[Sweep, tyro.conf.arg(name="")]) -> None:
    """Run every command on every task and seed. Finished runs are skipped, and interrupted ones resumed."""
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
