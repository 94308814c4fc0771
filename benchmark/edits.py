"""Run a script with one edit, for the study: python -m benchmark.edits huber [FLAGS]"""

import sys
from types import ModuleType

from benchmark.storage import ROOT, SCRIPTS

# The text as it is, which occurs once in the script, and what takes its place.
Patch = tuple[str, str]

CRITIC_LOSS = "    losses = pinball_loss(quantiles, returns)\n"
# The quantile Huber loss of Dabney et al. 2018, arxiv.org/abs/1710.10044, at kappa = 1.
HUBER = """\
    errors = returns[..., None, None, :] - quantiles[..., None]
    tau = (torch.arange(count, device=errors.device)[:, None] + 0.5) / count
    huber = F.huber_loss(errors, torch.zeros_like(errors), reduction="none")
    return ((tau - (errors < 0).float()).abs() * huber).mean((-2, -1))
"""
ADAM = "    return optim.Adam(agent.parameters(), "
SLOW_CRITICS = """\
    others = [p for name, p in agent.named_parameters() if not name.startswith("critics.")]
    critics = dict(params=agent.critics.parameters(), lr=agent.args.learning_rate / 5)
    return optim.Adam([dict(params=others), critics], """

EDITS: dict[str, tuple[str, Patch]] = {
    "huber": ("quantile", (CRITIC_LOSS, HUBER + CRITIC_LOSS)),
    "slow-critics": ("quantile", (ADAM, SLOW_CRITICS)),
    "mean-of-twins": (
        "modes",
        ("        return self(features).amin(-1)", "        return self(features).mean(-1)"),
    ),
}


def patched(script: str, *patches: Patch) -> ModuleType:
    path = ROOT / f"{SCRIPTS[script]}.py"
    source = path.read_text("utf-8")
    for old, new in patches:
        if source.count(old) != 1:
            raise ValueError(f"{path.name} no longer has this once: {old}")
        source = source.replace(old, new)
    module = sys.modules["edited"] = ModuleType("edited")
    module.__file__ = str(path)
    exec(compile(source, path, "exec"), vars(module))
    return module


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] not in EDITS:
        print(
            f"error: give one of {', '.join(EDITS)}, and then the script's flags", file=sys.stderr
        )
        sys.exit(2)
    patched(*EDITS[sys.argv.pop(1)]).main()


if __name__ == "__main__":
    main()
