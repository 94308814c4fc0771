"""The command line."""

import importlib.util
import sys
from pathlib import Path

import tyro
from tyro.conf import Positional

from distppo_tools.runs import ToolError, load_policy, script_for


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
    from distppo_tools import export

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
        script: your changed copy of the script; it is executed
    """
    require("matplotlib", "scipy")
    from distppo_tools import report

    if not runs or not 0 <= episodes <= 100_000:
        raise ToolError("give at least one run's folder, and --episodes from 0 to 100,000")
    folders = []
    for run in map(Path.expanduser, runs):
        inside = [] if (run / "checkpoint.pt").exists() else sorted(path.parent for path in run.glob("*/checkpoint.pt"))
        folders += inside or [run]
    page = report.page(list(dict.fromkeys(folders)), script, episodes)
    output = output.expanduser() if output else (folders[0] if len(folders) == 1 else Path()) / "report.html"
    output.write_text(page, encoding="utf-8")
    print("Wrote", output)


def main() -> None:
    try:
        tyro.extras.subcommand_cli_from_dict({"export": export, "report": report})
    except (ToolError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
