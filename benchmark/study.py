"""The plan of the study in docs/ablations.md: its tasks, budgets and arms.

Every comparison is between arms that share all other settings and their seeds.
"""

from typing import NamedTuple

SEEDS = 5

SMALL = "--core none --num-envs 32 --num-steps 16 --num-minibatches 2 --update-epochs 4"
SMALL += " --gae-lambda 0.95 --total-timesteps 2e4"


class Task(NamedTuple):
    env_id: str
    steps: str
    random: float  # about what a random policy earns, which scores 0
    good: float  # about the best mean, which scores 1
    gae_lambda: float = 0.95  # the main job's default on this task

    @property
    def flags(self) -> str:
        return f"--env-id {self.env_id} --total-timesteps {self.steps} --eval-episodes 128"


class Arm(NamedTuple):
    script: str
    flags: str = ""
    edit: str = ""  # from benchmark.edits


# One classic task, one with random outcomes, two that need memory, and two of MuJoCo.
TASKS = {
    "Acrobot": Task("Acrobot-v1", "2e5", -500, -80),
    "FrozenLake": Task("FrozenLake-v1", "2e5", 0.015, 0.74),
    "RepeatPrevious": Task("popgym:popgym-RepeatPreviousEasy-v0", "2e5", -0.5, 1),
    "NoisyCartPole": Task("popgym:popgym-NoisyPositionOnlyCartPoleEasy-v0", "2e5", 0.11, 1),
    "DoublePendulum": Task("InvertedDoublePendulum-v5", "1.5e5", 50, 9350, 0.975),
    "Reacher": Task("Reacher-v5", "1e5", -43, -4, 0.875),
}

# The main job, and one change at a time.
CLIP = "--clip-range-vf 0.2"
MAIN = "main job"
CRITICS = {
    MAIN: Arm("quantile", f"{CLIP} --twin-critics"),
    "one critic": Arm("quantile", f"{CLIP} --no-twin-critics"),
    "no clip": Arm("quantile", "--twin-critics"),
    "scalar": Arm("modes", f"{CLIP} --twin-critics"),
    "categorical": Arm("categorical", f"{CLIP} --twin-critics"),
    "plain quantile regression": Arm("quantile", f"{CLIP} --twin-critics --tail-coef 0"),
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

# A distribution's ground: a loss of 200 once in 100 episodes that otherwise earn 1.
RARE = """--env-id benchmark.envs:RareOutcome-v0 --env-kwargs '{"delay": 2}' --gamma 1"""
RARE_MEAN, RARE_CVAR = 0.99 - 0.01 * 200, (0.04 - 0.01 * 200) / 0.05
LOSSES = {
    "scalar": Arm("modes"),
    "quantile": Arm("quantile"),
    "categorical": Arm("categorical"),
    "plain quantile regression": Arm("quantile", "--tail-coef 0"),
    "quantile Huber loss": Arm("quantile", edit="huber"),
}

RECALL = "--num-envs 32 --update-epochs 4 --gae-lambda 0.8 --total-timesteps 1e5"
MEMORY_TASKS = {
    "FirstSign": "--env-id benchmark.envs:FirstSign-v0 --native-envs --eval-episodes 1000",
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
