"""Tables of what the scripts learn on standard tasks."""

from statistics import mean, median

from benchmark import basket
from benchmark.report.cells import each, values
from benchmark.storage import SCRIPTS
from benchmark.suites import CONTROL, SUITES, results
from distppo_tools.experiments.tables import layout

# The training return after 1M steps, on v4.
CLEANRL = {"HalfCheetah": 1443, "Hopper": 2383, "Walker2d": 2288}
# The best test score along 1M steps, on v3.
TIANSHOU = {"HalfCheetah": 5784, "Hopper": 2609, "Walker2d": 3588}


def short(env_id: str) -> str:
    return env_id.split(":")[-1].removeprefix("popgym-").rsplit("-", 1)[0]


def headline() -> str:
    returns = values("basics", "CartPole-v1", "quantile")
    seconds = median(values("basics", "CartPole-v1", "quantile", "train_seconds"))
    above = sum(
        mean(values("mujoco", env, "quantile", "train_return")) > theirs
        for env, theirs in CLEANRL.items()
    )
    return (
        "- With default flags, CartPole reaches 475 on "
        f"{sum(x >= 475 for x in returns)} of {len(returns)} "
        f"seeds, in about {seconds:.0f} s a run. On {above} of {len(CLEANRL)} MuJoCo "
        "tasks, the mean of three seeds "
        "beats CleanRL's published return. Our tasks are v5 where CleanRL's are v4, "
        "and two of the three were used in "
        "tuning."
    )


def basics() -> str:
    cartpole = values("basics", "CartPole-v1", "quantile")
    rows = [("CartPole", "0.2M", f"at least {min(cartpole):.0f} on {len(cartpole)} seeds")]
    for env_id, steps in CONTROL.items():
        found = values("basics", env_id, "quantile")
        rows.append(
            (
                short(env_id),
                f"{float(steps) / 1e6:g}M",
                each(found, 2 if abs(mean(found)) < 10 else 0),
            )
        )
    main_job = ", ".join(
        f"{each(values('basics', 'main', script))} ({script})" for script in SCRIPTS
    )
    return (
        layout(["task", "steps", "return of each seed"], rows)
        + f"\n\nWith `--clip-range-vf 0.2`, CartPole: {main_job}."
    )


def mujoco() -> str:
    rows = []
    for env in CLEANRL:
        trained = values("mujoco", env, "quantile", "train_return")
        tests = [run["evaluations"] for run in results("mujoco", env, "quantile")]
        best = max(map(mean, zip(*tests, strict=True)))
        rows.append(
            (env, each(trained), each([mean(trained)]), CLEANRL[env], each([best]), TIANSHOU[env])
        )
    return layout(
        ["task", "training return of each seed", "mean", "CleanRL", "best test score", "Tianshou"],
        rows,
    )


def judged() -> str:
    found = basket.returns("defaults", basket.JUDGING)
    rows = [
        (short(name), f"{returns.mean():.2f}", f"{task.random:g}", f"{task.good:g}")
        for (name, task), returns in zip(basket.JUDGING.items(), found, strict=True)
    ]
    score = "{:.2f} ({:.2f} to {:.2f})".format(*basket.score(found, basket.JUDGING))
    return layout(
        ["task", "mean return", "a random policy", "a good one"], [*rows, ("score", score, 0, 1)]
    )


def pixels() -> str:
    """The cases that have been run."""
    rows = []
    for case in dict.fromkeys(job.case for job in SUITES["pixels"]):
        if steps := values("pixels", case, "quantile", "global_step"):
            returns = each(values("pixels", case, "quantile"), 1)
            rows.append((case, f"{steps[0] / 1e6:.1f}M", returns))
    return layout(["task", "steps", "return of each seed"], rows)
