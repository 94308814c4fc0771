"""Tables of what the scripts learn on standard tasks."""

from collections import defaultdict
from statistics import mean

from benchmark import basket, departures
from benchmark.report.cells import each, values
from benchmark.storage import RESULTS, read_suite
from benchmark.suites import SUITES, results
from distppo_tools.experiments import statistics
from distppo_tools.experiments.tables import layout

# The training return after 1M steps, on v4.
CLEANRL = {"HalfCheetah": 1443, "Hopper": 2383, "Walker2d": 2288}
# The best test score along 1M steps, on v3.
TIANSHOU = {"HalfCheetah": 5784, "Hopper": 2609, "Walker2d": 3588}
JUDGED = {
    "defaults": "quantile",
    "categorical": "categorical",
    "modes": "scalar",
    "textbook": "textbook",
}
GAIN = "{:+z.0f} ({:+z.0f} to {:+z.0f})"


def short(env_id: str) -> str:
    return env_id.split(":")[-1].removeprefix("popgym-").rsplit("-", 1)[0]


def best_test_score(env: str) -> float:
    tests = [run["evaluations"] for run in results("mujoco", env, "quantile")]
    return max(map(mean, zip(*tests, strict=True)))


def headline() -> str:
    trained = {env: mean(values("mujoco", env, "quantile", "train_return")) for env in CLEANRL}
    above = sum(trained[env] > theirs for env, theirs in CLEANRL.items())
    ahead = [env for env, theirs in TIANSHOU.items() if theirs > best_test_score(env)]
    return (
        "- **MuJoCo,** with default flags: above CleanRL's published return on "
        f"{above} of 3 tasks. "
        f"Tianshou's is above ours on {' and '.join(ahead) or 'none'}. Their tasks are older "
        "versions, and HalfCheetah and Hopper had a part in our tuning."
    )


def basics() -> str:
    cases = dict.fromkeys((job.case, job.script) for job in SUITES["basics"])
    rows = []
    for case, script in cases:
        steps = values("basics", case, script, "global_step")[0]
        returns = sorted(values("basics", case, script), reverse=True)
        rows.append((case, script, f"{round(steps, -4):,}", each(returns)))
    return layout(["task", "script", "steps", "return of each seed, sorted"], rows)


def gains() -> str:
    """Of each departure: over all of its tasks, and on the one where it is largest."""
    rows = []
    for name, (off, tasks) in departures.DEPARTURES.items():
        words = [f"--{key.replace('_', '-')} {value:g}" for key, value in off.items()]
        flags = " ".join(words).replace("--anneal-ent 0", "--no-anneal-ent")
        best = max(tasks, key=lambda task: departures.gain(name, (task,)).value)
        overall, most = (GAIN.format(*departures.gain(name, x)) for x in (tasks, (best,)))
        rows.append((name, f"`{flags}`", len(tasks), overall, f"{best}: {most}"))
    return layout(["departure", "off", "tasks", "gain on all", "where it is largest"], rows)


def mujoco() -> str:
    rows = []
    for env in CLEANRL:
        trained = values("mujoco", env, "quantile", "train_return")
        best = best_test_score(env)
        rows.append(
            (env, each(trained), each([mean(trained)]), CLEANRL[env], each([best]), TIANSHOU[env])
        )
    return layout(
        ["task", "training return of each seed", "mean", "CleanRL", "best test score", "Tianshou"],
        rows,
    )


def judged() -> str:
    tasks = basket.JUDGING
    found = {label: basket.returns(label, tasks) for label in JUDGED}
    rows = [
        [short(name), *(f"{x[i].mean():.2f}" for x in found.values()), task.random, task.good]
        for i, (name, task) in enumerate(tasks.items())
    ]
    scores = ["{:.2f} ({:.2f} to {:.2f})".format(*basket.score(x, tasks)) for x in found.values()]
    means = {label: 100 * basket.normalised(x, tasks).mean(0) for label, x in found.items()}
    gaps = [GAIN.format(*statistics.mean(x - means["modes"])) for x in means.values()]
    gaps[list(JUDGED).index("modes")] = ""
    rows += [["score", *scores, 0, 1], ["mean points above scalar", *gaps, "", ""]]
    return layout(["task", *JUDGED.values(), "random", "good"], rows)


def minatar() -> str:
    found: dict = defaultdict(lambda: defaultdict(list))
    for name, run in sorted(read_suite(RESULTS / "minatar.jsonl").items()):
        learner, game, _ = name.replace(":", "").split()
        found[game][learner].append(run["mean"])
    rows = [
        [game, *(f"{mean(x[side]):.1f} ({each(x[side], 1)})" for side in ("ours", "peer"))]
        for game, x in found.items()
    ]
    return layout(["mean (each seed)", "quantile script", "Stable-Baselines3"], rows)
