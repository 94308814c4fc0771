"""Tables of what the modes and cores remember."""

from benchmark.report.cells import commands, each, values
from benchmark.suites import CORES, EASY
from distppo_tools.experiments.tables import layout

# The best of thirteen models after 15M steps, in Morad et al. 2023.
PAPER = {"Autoencode": -0.28, "RepeatPrevious": 1, "NoisyPositionOnlyCartPole": 0.995}


def popgym() -> str:
    rows = [
        (
            task,
            *(each(values("popgym", f"{task} {core}", "modes"), 2) for core in CORES),
            PAPER[task],
        )
        for task in EASY
    ]
    example = commands("popgym", "Autoencode lstm", script="modes")
    return layout(["Easy task", *CORES, "POPGym's best"], rows) + "\n\n" + example
