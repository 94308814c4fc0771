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
    ratios = [
        rows[name]["ratio"]
        for rows in load("speed.json")["microseconds"].values()
        for name in SCRIPTS
    ]
    shares = [median(map(share, pairs)) for pairs in load("race.json")["runs"].values()]
    return (
        f"- On the same work, the scripts run {min(ratios):.1f} to {max(ratios):.1f} "
        "times as fast as "
        "sb3-contrib's `RecurrentPPO`. Against the peers' tuned settings, our "
        "defaults reach a fixed return first on "
        f"{sum(x < 1 for x in shares)} of {len(shares)} tasks."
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


def devices() -> str:
    result = load("devices.json")
    rows = [
        (name, f"{x['cpu']:,.0f}", f"{x['cuda']:,.0f}", f"{x['cuda'] / x['cpu']:.1f}")
        for name, x in result["steps_per_second"].items()
    ]
    return (
        layout(["steps a second", "CPU", "GPU", "ratio"], rows)
        + f"\n\nMachine: {result['gpu']}, {result['machine']}."
    )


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
