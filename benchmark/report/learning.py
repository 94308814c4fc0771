"""Tables of what the scripts learn on standard tasks."""

from collections.abc import Callable
from statistics import mean

import numpy as np
from scipy import stats

from benchmark.report.markdown import NOT_RUN, commands, each, interval, judged, table, values
from benchmark.results import RESULTS, SCRIPTS
from benchmark.suites import ABLATION_ENVS, CLIP_MODES, DEFAULT_CLIP_MODE, DISTRIBUTIONAL, SUITES, results

# Suite, steps, CleanRL's published training return, and our goal.
PUBLISHED = {
    "CartPole": ("classic", 500_000, 490.0, 495),
    "Acrobot": ("classic", 500_000, -86.4, -85),
    "HalfCheetah": ("mujoco", 1_000_000, 1443, 2000),
    "Hopper": ("mujoco", 1_000_000, 2383, 2400),
    "Walker2d": ("mujoco", 1_000_000, 2288, 2400),
}


def solved(script: str) -> str:
    returns = values("basics", "CartPole", script)
    return judged(f"{sum(x >= 475 for x in returns)} of {len(returns)}", min(returns) >= 475)


def seconds(script: str) -> float:
    return float(np.median(values("basics", "CartPole", script, "train_seconds")))


def headline() -> str:
    returns = values("basics", "CartPole", "quantile")
    return (
        f"- The first command evaluates at 475 or more on CartPole-v1 for {sum(x >= 475 for x in returns)} of "
        f"{len(returns)} seeds, after about {seconds('quantile'):.0f} s on one CPU core."
    )


def span(case: str, key: str, digits: int, low: float = -np.inf, high: float = np.inf) -> Callable[[str], str]:
    """The lowest and highest value over seeds, all of which should lie between `low` and `high`."""

    def cell(script: str) -> str:
        found = values("basics", case, script, key)
        return judged(f"{min(found):.{digits}f} to {max(found):.{digits}f}", low <= min(found) and max(found) <= high)

    return cell


def average(case: str, goal: float) -> Callable[[str], str]:
    return lambda script: judged(interval(found := values("basics", case, script), 1), mean(found) >= goal)


def basics() -> str:
    rows = [
        ("CartPole-v1: seeds at 475 or more", "all", solved),
        ("CartPole-v1: return", "475", span("CartPole", "mean", 0, 475)),
        ("CartPole-v1: median training seconds", "under 60", lambda s: judged(f"{seconds(s):.0f}", seconds(s) < 60)),
        ("CartPole-v1: predicted return", "99.3 ± 15%", span("CartPole", "predicted_mean", 1, 84.4, 114.2)),
        ("CartPole-v1: predicted std", "under 10", span("CartPole", "predicted_std", 1, high=10)),
        ("Acrobot-v1: return after 300,000 steps", "-90", average("Acrobot", -90)),
        ("Pendulum-v1: return after 300,000 steps", "-180", average("Pendulum", -180)),
        ("Noise: predicted std", "6.32 ± 10%", span("Noise", "predicted_std", 2, 5.69, 6.95)),
        ("Noise: predicted CVaR at 0.1", "-11.1 ± 10%", span("Noise", "predicted_cvar", 2, -12.21, -9.99)),
        ("Endless: predicted value", "10 ± 3%", span("Endless", "predicted_mean", 2, 9.7, 10.3)),
    ]
    return table(["", "goal", *DISTRIBUTIONAL], [(name, goal, *map(cell, DISTRIBUTIONAL)) for name, goal, cell in rows])


def clip_modes() -> str:
    def cell(mode: str, script: str) -> str:
        returns = values("basics", "CartPole" if mode == DEFAULT_CLIP_MODE[script] else mode, script)[:3]
        return judged(each(returns), all(x >= 475 for x in returns))

    rows = [(f"`{mode}`", *(cell(mode, script) for script in DISTRIBUTIONAL)) for mode in CLIP_MODES]
    return table(["`--vf-clip-mode`", *DISTRIBUTIONAL], rows)


def reward_scale() -> str:
    def cells(scale: float, script: str) -> tuple[str, str]:
        returns, clipped = (values("basics", f"{scale:g}", script, key) for key in ("mean", "train/vf_clip_fraction"))
        return each([x / scale for x in returns]), each(clipped, 3)

    header = [f"{script}: {what}" for script in DISTRIBUTIONAL for what in ("return / scale", "clip fraction")]
    rows = [(f"{x:g}", *(cell for script in DISTRIBUTIONAL for cell in cells(x, script))) for x in (1e-6, 1, 1e6)]
    return table(["rewards times", *header], rows)


def published() -> str:
    rows = []
    for env, (suite, steps, theirs, goal) in PUBLISHED.items():
        returns = [values(suite, env, script, "train_return") for script in DISTRIBUTIONAL]
        cells = [judged(interval(found, int(suite == "classic")), found and mean(found) >= goal) for found in returns]
        rows.append((env, f"{steps:,}", f"{theirs:,}", f"{goal:,}", *cells))
    return table(["environment", "steps", "CleanRL PPO", "goal", *DISTRIBUTIONAL], rows)


def published_headline() -> str:
    def above(script: str) -> int:
        return sum(
            mean(values(suite, env, script, "train_return")) > theirs
            for env, (suite, _, theirs, _) in PUBLISHED.items()
        )

    return (
        f"- The mean of three seeds is above CleanRL's published PPO return on {above('quantile')} of these "
        f"{len(PUBLISHED)} tasks with quantile critics, and on {above('categorical')} with categorical ones. "
        "[Settings and versions differ](docs/results.md#beside-cleanrl)."
    )


def published_commands() -> str:
    return commands("classic", "Acrobot") + "\n" + commands("mujoco", "Hopper")


def ablations() -> str:
    rows, marks = [], []
    for script in SCRIPTS:
        for variant in ("twin", "single", *(CLIP_MODES if script in DISTRIBUTIONAL else ["clipped"])):
            cells = []
            for env in ABLATION_ENVS:
                found, base = (np.array(values("ablations", f"{env} {name}", script)) for name in (variant, "twin"))
                compared = variant != "twin" and min(len(found), len(base)) > 1
                if compared:
                    summaries = [part for x in (found, base) for part in (x.mean(), x.std(ddof=1), len(x))]
                    marks.append(stats.ttest_ind_from_stats(*summaries, equal_var=False).pvalue < 0.05)
                cells.append(interval(found.tolist()) + (" \\*" if compared and marks[-1] else ""))
            name = {"twin": "twin, no clip", "single": "single, no clip"}.get(variant, f"twin, {variant}")
            rows.append(("scalar" if script == "modes" else script, name, *cells))
    return (
        table(["critic", "variant", *ABLATION_ENVS], rows)
        + f"\n\n\\* Differs from twin, no clip at p < 0.05 (Welch): {sum(marks)} of {len(marks)} comparisons. "
        f"Chance alone would mark {0.05 * len(marks):.1f}."
    )


def pessimism() -> str:
    def gap(suite: str, case: str, script: str) -> str:
        return interval([run["predicted_mean"] - run["discounted_mean"] for run in results(suite, case, script)], 1)

    cases = [("basics", env, f"{env}, trained, twin") for env in ("CartPole", "Acrobot")]
    cases += [("ablations", f"{e} {v}", f"{e}, ablation, {v}") for e in ABLATION_ENVS for v in ("twin", "single")]
    rows = [
        (name, *(gap(suite, case, script).replace(NOT_RUN, "") for script in SCRIPTS)) for suite, case, name in cases
    ]
    return table(["predicted minus realised", *DISTRIBUTIONAL, "scalar"], rows)


def zoo() -> str:
    runs = [job.result(RESULTS / "zoo") for job in SUITES["zoo"]]
    clean = sum(run is not None and not run["skipped_minibatches"] for run in runs)
    return f"{clean} of these {len(runs)} short runs train and evaluate without a skipped minibatch."
