"""Each recipe of the docs, applied as it stands there, and trained."""

import json
import re
from contextlib import closing
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from exports import compare
from forking import Forked
from support import (
    ROOT,
    edited,
    events,
    gradient,
    logged,
    loss_of,
    play,
    prepared,
    quantile,
    tiny_flags,
    train,
)

from distppo_tools.saved import export

SECTIONS = dict(
    re.findall(r"^## (.*?)\n(.*?)(?=^## |\Z)", (ROOT / "docs/recipes.md").read_text(), re.M | re.S)
)
# The best return is 5, and guessing earns 2.5.
LEARN = dict(env_id="Toy-v0", total_timesteps=1200, learning_rate=0.01)


def edits(title, sections=SECTIONS):
    return [
        tuple(
            "".join(line[1:] for line in hunk.splitlines(True) if line[0] != sign) for sign in "+-"
        )
        for hunk in re.findall(r"```diff\n(.*?)```", sections[title], re.S)
    ]


def cook(title):
    return edited(quantile, *edits(title))


def test_the_auxiliary_loss_is_learned_and_logged():
    assert train(cook("An auxiliary loss"), **LEARN)["eval"]["mean"] >= 4.5
    errors = logged("train/reward_error")
    assert errors[-1] < 0.1 < errors[0]


def test_the_intrinsic_reward_is_learned_but_not_scored_and_its_counts_are_resumed():
    script = cook("An intrinsic reward")
    summary = train(script, env_id="Toy-v0", env_kwargs={"observe": "discrete", "scale": 0})
    assert (
        summary["eval"]["mean"] == summary["train_return"] == 0 < summary["eval"]["predicted_mean"]
    )
    steps = script.train(script.saved_args("run", resume=True, total_timesteps=400))["global_step"]
    assert sum(script.load_policy("run").agent.kept["visits"].values()) == steps


@pytest.mark.parametrize("core", ["lstm", "none"])
def test_separate_networks_share_no_gradient_and_learn(core):
    script = cook("Separate actor and critic networks")
    agent, batch = prepared(script, core=core, vf_coef=0.0)
    loss, *_ = loss_of(script, agent, batch)
    assert [bool(gradient(loss, part).any()) for part in agent.encoder.parts] == [True, False]
    assert train(script, core=core, **LEARN)["eval"]["mean"] >= 4.5
    assert max(logged("train/replay_error")) < 1e-4


def test_the_set_encoder_learns_and_ignores_order():
    script = cook("Your own encoder")
    assert train(script, env_kwargs={"observe": "matrix"}, **LEARN)["eval"]["mean"] >= 4.5
    encoder, items = (
        script.load_policy("run").agent.observation_encoder.parts[0].encoder,
        torch.randn(1, 2, 3),
    )
    torch.testing.assert_close(encoder(items), encoder(items.flip(1)))


def test_the_risk_measure_recipe():
    """On one bet with a risky share p, the CVaR at 0.4 is 1 - 2.75 p and the blend is 1 - 6.875 p
    (p up to 0.6).
    """
    script = cook("Another risk measure")
    assert script.sample_cvar(np.arange(8.0), 0.5)[0] == pytest.approx((1.5 + 0) / 2)
    settings = dict(
        num_envs=512, num_steps=4, total_timesteps=40_000, eval_episodes=4000, learning_rate=0.01
    )
    result = train(
        script,
        env_id="OneBet-v0",
        native_envs=True,
        core="none",
        cvar_alpha=0.4,
        cvar_limit=-1.0,
        **settings,
    )["eval"]
    assert np.mean(np.array(result["returns"]) != 1) == pytest.approx(2 / 6.875, abs=0.1)


@pytest.mark.parametrize(
    "title", ["A tanh-squashed Gaussian", "A std that depends on the state", "A Beta policy"]
)
def test_one_edit_changes_the_distribution_of_actions_everywhere(title):
    """The task pays its first action, from 0 to 100, five times."""
    script, kwargs = cook(title), {"act": "wide"}
    assert (
        len(edits(title)) == 1
        and train(script, **LEARN | {"total_timesteps": 1600}, env_kwargs=kwargs, eval_episodes=64)[
            "eval"
        ]["mean"]
        > 375
    )
    assert max(logged("train/replay_error")) < 1e-3
    first, second = (script.load_policy("run", seed=3).act(np.zeros(3)) for _ in range(2))
    assert (first == second).all()

    step = export.Step(script.load_policy("run"))
    program = torch.export.export(
        step, ({name: x[:1] for name, x in step.examples().items()},)
    ).module()
    players = [
        lambda inputs: {
            k: x.numpy()
            for k, x in program({k: torch.tensor(x) for k, x in inputs.items()}).items()
        }
    ]
    layout = {"inputs": export.describe(step.examples())}
    compare(script, script.load_policy("run"), gym.make("Toy-v0", **kwargs), players, layout)
    assert any(name.startswith("parameter.") for name in step(step.examples())) == (
        "std" not in title
    )


def test_a_cost_that_is_separate_from_the_reward():
    """A share p of fast trips has a CVaR of -12 p for the cost at 0.1, and earns 1 + 0.8 p."""
    page = (ROOT / "docs/risky-task.md").read_text()
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], {})
    settings = dict(
        env_id="Delivery-v0",
        env_kwargs={"max_episode_steps": 1},
        log_info="cost",
        core="none",
        gamma=1.0,
    )
    settings |= dict(
        num_envs=64, num_steps=8, total_timesteps=24_000, eval_episodes=2000, learning_rate=0.01
    )
    result = train(
        edited(quantile, *edits(0, [page])), **settings, cvar_alpha=0.1, cvar_limit=-6.0
    )["eval"]
    assert set(result["discounted_returns"]) == {0, -12}
    assert 0.25 < np.mean(np.array(result["returns"]) != 1) < 0.55


def test_a_gru_learns_in_windows_that_start_from_their_stored_states(monkeypatch):
    script, shapes = cook("Truncated backpropagation and another core"), set()
    loss = script.ppo_loss
    monkeypatch.setattr(script, "ppo_loss", lambda *x: shapes.add(x[1].valid.shape) or loss(*x))
    settings = dict(
        env_id="DelayedCue-v0", env_kwargs={"delay": 1}, num_envs=16, num_steps=32, eval_episodes=64
    )
    assert train(script, **settings, total_timesteps=5000, learning_rate=0.02)["eval"]["mean"] > 0.8
    assert shapes == {(16, 16)} and max(logged("train/replay_error")) < 1e-4


def test_an_implicit_quantile_network_learns_levels_that_it_was_never_given():
    """One N(0, 1) reward.

    The clip sees no move in the first minibatch, as old and new share their levels.
    """
    script = cook("An implicit quantile network")
    assert loss_of(script, *prepared(script, clip_range_vf=1e-3))[2]["vf_clip_fraction"] == 0
    settings = dict(
        env_id="Noise-v0", env_kwargs={"length": 1}, core="none", num_envs=128, num_steps=4
    )
    train(
        script,
        **settings,
        num_quantiles=8,
        clip_range_vf=0.2,
        total_timesteps=10_000,
        learning_rate=0.01,
    )
    (policy := script.load_policy("run")).act(0)
    policy.agent.critics.even_levels = torch.tensor([0.1587, 0.5, 0.8413])
    assert np.sort(policy.predict().values) == pytest.approx([-1, 0, 1], abs=0.2)


class Throw(gym.Env):
    """The observation names the right choice, which earns 1. The amount earns itself."""

    observation_space = gym.spaces.Discrete(3)
    action_space = gym.spaces.Tuple([gym.spaces.Discrete(3), gym.spaces.Box(0, 2, (1,))])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.wanted = self.np_random.integers(3)
        return self.wanted, {}

    def step(self, action):
        assert action in self.action_space
        return 0, (action[0] == self.wanted) + action[1][0], True, False, {}


gym.register("Throw-v0", Throw)


def test_a_choice_and_an_amount_are_learned_together():
    script = cook("Discrete and continuous actions together")
    settings = dict(
        env_id="Throw-v0", num_envs=16, num_steps=8, total_timesteps=1500, eval_episodes=32
    )
    assert train(script, **settings, learning_rate=0.02)["eval"]["mean"] > 2.8
    assert max(logged("train/replay_error")) < 1e-3
    policy = script.load_policy("run", greedy=True)
    assert policy.act(2)[:3].argmax() == 2
    policy.agent.args.noise_correlation = 0.9  # which must leave the choice one-hot
    assert np.isin(play(script, policy.agent).actions[..., :3], [0, 1]).all()


WATCH = """
import json, os, {name} as script
record = script.Run.record
def watched(run, rollout, episodes, logs):
    state = [x.tolist() for x in run.agent.state_dict().values()]
    with open(f"seen{{os.environ['RANK']}}", "a") as file:
        print(json.dumps([state, logs["train/policy_loss"]]), file=file)
    record(run, rollout, episodes, logs)
script.Run.record = watched
script.main()
"""


def test_two_processes_play_their_own_episodes_and_hold_equal_weights_after_each_update():
    Path("watch.py").write_text(WATCH.format(name=cook("Data-parallel training").__name__))
    torchrun = (
        "python -m torch.distributed.run --standalone --nproc-per-node 2 --start-method "
        "fork --run-path watch.py"
    )
    flags = "--env-id toy_envs:Toy-v0 --total-timesteps 1500 --learning-rate 0.01 --target-kl 0.01"
    with closing(Forked([*torchrun.split(), *tiny_flags(), *flags.split()])) as process:
        assert process.wait(timeout=200) == 0
    first, second = (
        [json.loads(line) for line in Path(f"seen{rank}").read_text().splitlines()] for rank in "01"
    )
    assert len(first) > 10 and all(
        a[0] == b[0] and a[1] != b[1] for a, b in zip(first, second, strict=True)
    )
    assert json.loads(Path("run/rank0/summary.json").read_text())["eval"]["mean"] >= 4.5


def test_a_curriculum_reaches_the_environments_in_their_workers():
    (program,) = re.findall(r"```python\n(.*?)```", SECTIONS["A curriculum"], re.S)
    exec(program, names := {"__name__": "__main__"})
    folder = names["summary"]["args"]["run_dir"]
    points = events(folder).Scalars("curriculum/gravity")
    expected = [2 + 8 * min(point.step / 4096, 1) for point in points]
    assert [point.value for point in points] == pytest.approx(expected) and len(points) > 10


@pytest.mark.parametrize("steps", [100, 1])
def test_a_limit_on_a_cost_that_never_appears_is_refused(steps):
    page = (ROOT / "docs/risky-task.md").read_text()
    script = edited(quantile, *edits(0, [page]))
    settings = dict(env_id="Scored-v0", cvar_limit=-5.0, total_timesteps=steps)
    with pytest.raises(ValueError, match=r"--log-info cots.*'step', 'success'"):
        train(script, **settings, log_info="cots")
    with pytest.raises(ValueError, match="name the cost"):
        train(script, **settings, run_dir="other")
