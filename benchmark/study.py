"""The plan of the study in docs/ablations.md: its tasks, budgets and arms.

Every comparison is between arms that share all other settings and their seeds. The measures:
    learning      the training return, averaged along the run
    final         the return of the final evaluation
    mean error    the distance from the predicted mean at the first step to the evaluation's, in std
    of the return
    tail error    the same for the CVaR at 0.05
    seconds       of training
"""

from itertools import product
from typing import NamedTuple

SEEDS = 10
MODE_SEEDS = 5
SMALL = (
    "--core none --num-envs 32 --num-steps 16 --num-minibatches 2 --gae-lambda 0.95 "
    "--total-timesteps 2e4"
)
# These episodes end by themselves, so an evaluation measures the truth.
SUMS = "--gamma 1 --eval-episodes 1000"


class Task(NamedTuple):
    flags: str
    random: float  # about what a random policy earns, which scores 0
    good: float  # about the best mean, which scores 1


class Arm(NamedTuple):
    script: str
    flags: str = ""
    edit: str = ""  # from benchmark.edits


# Of these, only CartPole had a part in tuning the defaults that apply without a CVaR limit.
TASKS = {
    "CartPole": Task("--env-id CartPole-v1", 22, 500),
    "FrozenLake": Task("--env-id FrozenLake-v1 --eval-episodes 128", 0.015, 0.74),
    "Portfolio": Task(f"--env-id benchmark.envs:Portfolio-v0 {SUMS}", 3.15, 6.3),
    "Machine": Task(f"--env-id benchmark.envs:Machine-v0 {SUMS}", 11.1, 24.5),
    "Betting": Task(f"--env-id benchmark.envs:Betting-v0 {SUMS}", 58, 101.4),
    "Newsvendor": Task(f"--env-id benchmark.envs:Newsvendor-v0 {SUMS}", -29.9, 18.9),
}
KNOWN = [name for name, task in TASKS.items() if SUMS in task.flags]

CLIP = "--clip-range-vf 0.2"
KINDS = {"scalar": "modes", "quantile": "quantile", "categorical": "categorical"}
COUNTS = {"one": "--no-twin-critics", "two": "--twin-critics"}
CLIPS = {"unclipped": "", "clipped": CLIP}
CRITICS = {
    f"{kind} {count} {clip}": Arm(KINDS[kind], f"{COUNTS[count]} {CLIPS[clip]}")
    for kind, count, clip in product(KINDS, COUNTS, CLIPS)
}


def noisy_cartpole(noise: int) -> str:
    return (
        f"""--env-id benchmark.envs:NoisyCartPole-v0 --env-kwargs '{{"noise": {noise}}}' """
        """--eval-env-kwargs '{"noise": 0}'"""
    )


# The clip's own ground: noisy rewards, small rollouts and many epochs.
OVERFITTING = (
    f"{noisy_cartpole(5)} --core none --num-envs 16 --num-steps 16 --num-minibatches "
    "1 --update-epochs 20 "
    "--total-timesteps 12000"
)
CLIPPING = {
    "no clip": Arm("quantile"),
    "no clip, critics at a fifth of the rate": Arm("quantile", edit="slow-critics"),
    "no clip, Huber loss": Arm("quantile", edit="huber"),
    "per_quantile": Arm("quantile", CLIP),
    "per_quantile, joint": Arm("quantile", f"{CLIP} --vf-clip-reduction joint"),
    "mean_only": Arm("quantile", f"{CLIP} --vf-clip-mode mean_only"),
    "mean_and_variance": Arm("quantile", f"{CLIP} --vf-clip-mode mean_and_variance"),
}

# The twins' ground: FrozenLake, where values are known exactly.
TWINS = {
    "one critic": Arm("modes", "--no-twin-critics"),
    "the mean of two": Arm("modes", edit="mean-of-twins"),
    "the lower of two": Arm("modes"),
}

# A distribution's ground: noisy rewards, and a loss of 200 once in 100 episodes that otherwise earn
# 1.
NOISES = (5, 15)
RARE = """--env-id benchmark.envs:RareOutcome-v0 --env-kwargs '{"delay": 2}' --gamma 1"""
RARE_MEAN, RARE_CVAR = 0.99 - 0.01 * 200, (0.04 - 0.01 * 200) / 0.05
DISTRIBUTIONS = {kind: Arm(script) for kind, script in KINDS.items()}
LOSSES = DISTRIBUTIONS | {"quantile, Huber loss": Arm("quantile", edit="huber")}

RECALL = "--num-envs 32 --gae-lambda 0.8 --total-timesteps 1e5"
MEMORY_TASKS = {
    "FirstSign": "--env-id benchmark.envs:FirstSign-v0 --eval-episodes 1000",
    "RepeatFirst": "--env-id popgym:popgym-RepeatFirstEasy-v0 --eval-episodes 128",
    "NoisyPositionOnlyCartPole": (
        "--env-id popgym:popgym-NoisyPositionOnlyCartPoleEasy-v0 --eval-episodes 64"
    ),
}
TRUNCATED = "--recurrent-mode truncated --bptt-steps 8"
MODES = {
    "cached": Arm("modes", "--recurrent-mode cached"),
    "truncated": Arm("modes", TRUNCATED),
    "burn-in": Arm("modes", f"{TRUNCATED} --burn-in-steps 8"),
    "adaptive": Arm("modes", f"{TRUNCATED} --adaptive-bptt"),
    "full": Arm("modes"),
}
