"""Tables of speed."""

import math
from statistics import median

from benchmark.report.learning import short
from benchmark.storage import SCRIPTS, load
from distppo_tools.experiments.tables import layout

PEERS = {
    "peer fastest": "RecurrentPPO, fastest",
    "peer default": "RecurrentPPO, default",
    "feed-forward": "feed-forward PPO",
}


def machine() -> str:
    return f"Machine: {load('speed.json')['machine']}."


def headline() -> str:
    tables = load("speed.json")["microseconds"].values()

    def span(peer: str) -> str:
        ratios = [x[name]["ratio"] / x[peer]["ratio"] for x in tables for name in SCRIPTS]
        return f"{min(ratios):.1f} to {max(ratios):.1f}"

    return (
        f"- **Speed,** on the same work and one CPU thread: {span('peer fastest')} times that of "
        f"sb3-contrib's `RecurrentPPO`, and {span('feed-forward')} times that of "
        "Stable-Baselines3's "
        "feed-forward PPO, which has no memory to train."
    )


def speed() -> str:
    by_env = load("speed.json")["microseconds"]
    rows = [
        (
            PEERS.get(name, name),
            *(
                f"{1e6 / row[name]['total']:,.0f} ({row[name]['ratio']:.1f})"
                for row in by_env.values()
            ),
        )
        for name in (*SCRIPTS, *PEERS)
    ]
    return layout(["steps a second (ratio)", *by_env], rows)


def images() -> str:
    rows = [
        [task, *(f"{x:,.0f} ({x / speeds['peer']:.1f})" for x in speeds.values())]
        for task, speeds in load("images_on_cpu.json")["steps_per_second"].items()
    ]
    return layout(["steps a second (ratio)", "ours", "with `--bfloat16-images`", "peer"], rows)


def many_runs() -> str:
    found = "{runs:,} runs of the main job are compared in {seconds:.0f} s and {megabytes:.0f} MB."
    return found.format(**load("many_runs.json"))


def share(pair: dict[str, dict[str, float]]) -> float:
    """Our time over the peer's; at most that, if the peer did not get there."""
    return pair["ours"]["seconds"] / pair["peer"]["seconds"] if pair["ours"]["solved"] else math.inf


def race() -> str:
    result, rows = load("race.json"), []
    for env_id, pairs in result["runs"].items():
        stopped = sum(not pair["peer"]["solved"] for pair in pairs)
        ratio = f"{'under ' * (2 * stopped > len(pairs))}{median(map(share, pairs)):.2f}"
        rows.append((short(env_id), result["goals"][env_id], ratio))
    return layout(["task", "goal", "our time / the peer's, median"], rows)
