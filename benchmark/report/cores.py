"""Tables of what the modes and cores remember."""

from benchmark.report.cells import commands, each, values
from benchmark.suites import CORES, EASY, LOOKUPS
from distppo_tools.experiments.tables import layout

# The best of thirteen models after 15M steps, in Morad et al. 2023.
PAPER = {
    "AutoencodeEasy": -0.28,
    "AutoencodeMedium": -0.42,
    "CountRecallEasy": 0.51,
    "HigherLowerEasy": 0.53,
    "MultiarmedBanditEasy": 0.63,
    "NoisyPositionOnlyCartPoleEasy": 0.995,
    "PositionOnlyCartPoleEasy": 1,
    "RepeatFirstEasy": 1,
    "RepeatPreviousEasy": 1,
    "RepeatPreviousMedium": 0.79,
}


def attention() -> str:
    rows = [
        (
            case,
            f"{steps / 1e6:g}M",
            each(values("attention", case, "modes"), 0 if case == "CartPole" else 2),
            PAPER.get(case, ""),
        )
        for case, (_, steps, _) in LOOKUPS.items()
        if values("attention", case, "modes")
    ]
    example = commands("attention", "AutoencodeEasy", script="modes")
    return (
        layout(["task", "steps", "return of each seed", "POPGym's best"], rows) + "\n\n" + example
    )


def popgym() -> str:
    rows = [
        (
            task,
            *(each(values("popgym", f"{task} {core}", "modes"), 2) for core in CORES),
            PAPER.get(f"{task}Easy", ""),
        )
        for task in EASY
    ]
    example = commands("popgym", "Autoencode lstm", script="modes")
    return layout(["Easy task", *CORES, "POPGym's best"], rows) + "\n\n" + example
