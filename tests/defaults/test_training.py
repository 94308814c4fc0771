"""Inputs that invite a wrong result, with the right one."""

import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import rare_envs  # noqa: F401
import torch
import tricky_envs  # noqa: F401
from support import (
    ALL,
    FIXTURES,
    TINY,
    categorical,
    command_line,
    events,
    make_agent,
    modes,
    quantile,
    rollouts,
    tiny_flags,
    train,
    weights,
)

from distppo_tools.policy import Distribution

QUICK = dict(
    core="none", num_envs=64, num_steps=8, num_minibatches=1, update_epochs=4, learning_rate=0.01
)


def test_at_gamma_1_a_time_limit_is_the_end(script):
    """Working four days and selling on the fifth earns 6."""
    sizes = QUICK | dict(num_envs=32, total_timesteps=10_000)
    result = train(script, env_id="Shop-v0", gamma=1.0, **sizes, eval_greedy=True)["eval"]
    assert result["mean"] == 6 and result["predicted_mean"] == pytest.approx(6, abs=0.2)


@pytest.mark.parametrize("wrapper", ["NormalizeObservation", "NormalizeReward"])
def test_a_normalising_wrapper_is_refused_with_the_cure(script, wrapper, capsys):
    assert (
        command_line(
            script,
            *tiny_flags(),
            "--env-wrappers",
            f"gymnasium.wrappers:{wrapper}",
            "toy_envs:doubled",
        )
        == 2
    )
    assert f"{wrapper} would start blank" in capsys.readouterr().err and not Path("run").exists()


def test_a_normalising_wrapper_with_frozen_statistics_is_not(script):
    assert (
        train(script, env_wrappers="tricky_envs:frozen_normalizer", total_timesteps=1)["eval"][
            "mean"
        ]
        > 5
    )


def test_clip_action_changes_nothing(script):
    settings = dict(env_id="Toy-v0", env_kwargs={"act": "wide"})
    plain = train(script, **settings)["eval"]
    assert (
        train(script, **settings, env_wrappers="gymnasium.wrappers:ClipAction", run_dir="clipped")[
            "eval"
        ]
        == plain
    )


@pytest.mark.parametrize(("folder", "is_soft"), [("format_1", False), ("format_6", True)])
def test_an_old_checkpoint_keeps_its_clip_of_the_inputs(folder, is_soft):
    shutil.copytree(FIXTURES / folder / quantile.__name__, "run")
    quantile.train(quantile.saved_args("run", resume=True))
    part = quantile.load_policy("run").agent.observation_encoder.parts[0]
    largest = part(torch.full((1, *part.shape), 1e9)).max().item()
    assert largest == pytest.approx(5 * np.arcsinh(200) if is_soft else 10)


def test_one_outlier_does_not_flatten_an_input(script):
    agent = make_agent(script, env_id="Toy-v0", env_kwargs={"length": 999}, num_envs=64)
    (first, _), (second, _) = rollouts(script, agent, 2)
    second.observation[0][0, 0] = 1e9
    for rollout in (first, second):
        agent.observation_encoder.update(rollout)
    expected = (1 + 100**2 / 2048) / 3  # a uniform input has a variance of a third
    assert agent.observation_encoder.parts[0].stats.variance.tolist() == pytest.approx(
        [expected] * 3, rel=0.15
    )


def test_a_settled_input_widens_but_does_not_narrow(script):
    """In the last four fifths of a run.

    Of two inputs with a std of 1, one then stands still and one swings by 3.
    """
    agent = make_agent(script, env_id="Toy-v0", env_kwargs={"length": 999}, total_timesteps=1000)
    ((rollout, _),), stats = rollouts(script, agent), agent.observation_encoder.parts[0].stats
    signs = np.resize([1.0, -1], (16, 4, 1))
    for progress, observation in (0.2, signs), (0.21, [0.5, 3, 1] * signs ** [0, 1, 1]):
        agent.progress, rollout.observation[0][:] = progress, torch.tensor(observation)
        agent.after_update(rollout, None)
    assert stats.mean.tolist() == [0, 0, 0] and stats.variance.tolist() == [1, 5, 1]
    agent.progress = 0.2
    agent.after_update(rollout, None)
    assert stats.mean[0] == pytest.approx(0.5 / 3) and stats.variance[0] < 1


def test_the_prediction_forgets_an_arm_that_is_no_longer_pulled(monkeypatch):
    """N(0, 1) has a CVaR of -2.06 at 0.05.

    The other arm is forbidden early, as one pull in 20,000 would add -1.
    """
    policy = categorical.Agent.policy

    def cautious(agent, features, masks):
        return policy(agent, features, masks & torch.tensor([True, agent.progress < 0.05]))

    monkeypatch.setattr(categorical.Agent, "policy", cautious)
    sizes = QUICK | dict(num_envs=128, num_steps=2, update_epochs=2, total_timesteps=128 * 280)
    result = train(categorical, env_id="Arms-v0", native_envs=True, **sizes)["eval"]
    assert result["predicted_cvar"] == pytest.approx(-2.06, abs=0.3)


@pytest.mark.parametrize(
    ("distributional", "seed"), [(quantile, 1), *((categorical, seed) for seed in (1, 2, 3))]
)
def test_a_rare_late_loss_is_predicted(distributional, seed):
    """Of the worst 5%, a tenth loses 300. The deck has exactly that rate, so luck plays no part."""
    settings = dict(
        env_id="Deck-v0",
        native_envs=True,
        env_kwargs={"payout": -300, "odds": 200, "delay": 2},
        gamma=1.0,
        seed=seed,
    )
    sizes = dict(
        core="none",
        num_envs=1024,
        num_steps=4,
        num_minibatches=1,
        learning_rate=0.01,
        total_timesteps=2e5,
    )
    assert train(distributional, **settings, **sizes)["eval"]["predicted_cvar"] == pytest.approx(
        -30, rel=0.15
    )


def test_a_start_from_a_run_with_far_larger_rewards_predicts_the_new_ones(script):
    settings = dict(env_id="Toy-v0", **QUICK, total_timesteps=3000)
    train(script, **settings, env_kwargs={"length": 1, "scale": 1000})
    result = train(script, **settings, env_kwargs={"length": 1}, init_from="run", run_dir="next")[
        "eval"
    ]
    assert (
        result["predicted_mean"] == pytest.approx(1, abs=0.1)
        and result.get("predicted_std", 0) < 0.2
    )


def std_of(script, run_dir="run"):
    (policy := script.load_policy(run_dir)).act(np.zeros(3))
    return policy.probabilities()[1]


def test_a_start_from_another_run_explores_again(script):
    settings = dict(env_id="Toy-v0", env_kwargs={"act": "box"})
    train(script, **settings, total_timesteps=1000, learning_rate=0.02)
    train(
        script, **settings, init_from="run", run_dir="next", total_timesteps=1, learning_rate=1e-9
    )
    assert std_of(script).max() < 0.3 and std_of(script, "next").min() >= 0.6 - 1e-6


@pytest.mark.parametrize(
    ("script", "limit", "act"),  # discrete actions have a schedule only under a limit
    [
        (modes, {}, "box"),
        (quantile, {"cvar_limit": 0.0}, "box"),
        (categorical, {"cvar_limit": 0.0}, "discrete"),
    ],
)
@pytest.mark.usefixtures("brief_selection")
def test_a_run_extended_three_times_ends_with_the_noise_of_one_go(script, limit, act):
    settings = dict(
        env_id="Toy-v0",
        env_kwargs={"act": act, "length": 999},
        learning_rate=1e-12,
        eval_episodes=0,
        **limit,
    )
    train(script, **settings, total_timesteps=640, num_steps=8, run_dir="whole")
    train(script, **settings, total_timesteps=160, num_steps=8)
    for total in (320, 480, 640):
        script.train(script.saved_args("run", resume=True, total_timesteps=total))
    extended, whole = (script.load_policy(name).agent for name in ("run", "whole"))
    features, masks = torch.randn(5, 16), torch.tensor(True)
    torch.testing.assert_close(extended.policy(features, masks), whole.policy(features, masks))
    if act == "box":
        assert (
            std_of(script) == pytest.approx(std_of(script, "whole")) and std_of(script).max() < 0.3
        )


def test_a_policy_trained_with_masks_refuses_to_act_without(script):
    train(script, env_id="Masked-v0", total_timesteps=1)
    with pytest.raises(ValueError, match="trained with an action_mask"):
        script.load_policy("run").act(0)


@pytest.mark.parametrize(
    ("script", "setting"),
    [*((x, {"observe_reward": True}) for x in ALL), (quantile, {"cvar_limit": 0.0})],
)
def test_a_policy_that_acts_on_its_rewards_refuses_to_act_without(script, setting):
    train(script, total_timesteps=1, **setting)
    (policy := script.load_policy("run")).act(np.zeros(4))
    with pytest.raises(ValueError, match="acts on its rewards"):
        policy.act(np.zeros(4))


@pytest.mark.parametrize(("length", "stopped"), [(55, 4), (50, 0)])
def test_episodes_that_our_step_limit_cuts_off_are_counted(
    script, length, stopped, monkeypatch, capsys
):
    monkeypatch.setattr(script, "EVAL_STEP_LIMIT", 50)
    assert (
        train(script, env_id="Toy-v0", env_kwargs={"length": length})["eval"]["stopped_episodes"]
        == stopped
    )
    assert ("4 episodes were cut off" in capsys.readouterr().err) == bool(stopped)


def test_no_limit_is_met_by_episodes_that_were_cut_off(distributional, monkeypatch):
    monkeypatch.setattr(distributional, "EVAL_STEP_LIMIT", 10)
    settings = dict(
        env_id="Toy-v0",
        env_kwargs={"length": 15},
        cvar_limit=-5.0,
        cvar_alpha=1.0,
        eval_episodes=20,
    )
    result = train(distributional, **settings)["eval"]
    assert result["cvar"] > 0 and result["cvar_verdict"] != "met" and not result["cvar_limit_met"]


@pytest.mark.parametrize("workers", [False, True])
def test_an_environment_that_samples_its_spaces_repeats_with_the_seed(script, workers):
    first, second = (
        train(script, env_id="Sampling-v0", async_envs=workers, run_dir=name)["eval"]
        for name in "ab"
    )
    assert (
        first == second
        and len(set(first["returns"])) == 4
        and torch.equal(weights("a"), weights("b"))
    )


def test_the_time_limit_of_a_vector_only_environment_cannot_be_lifted(script):
    with pytest.raises(ValueError, match="give a large one"):
        train(script, env_id="VectorOnly-v0", env_kwargs={"max_episode_steps": None})


def clipped_distribution(critics, new, old):
    """The clipped loss of a target at one atom is minus the log of that atom's
    clipped probability.
    """
    _, losses, _ = critics.losses(new.log().expand(51, 1, 51), old.expand(51, 1, 51), torch.eye(51))
    return Distribution(critics.atoms.numpy(), (-losses[:, 0]).exp().numpy())


def test_the_variance_clip_holds_when_probability_moves_to_far_atoms():
    critics = categorical.Critics(
        categorical.Args(clip_range_vf=0.2, vf_clip_mode="mean_and_variance")
    )
    critics.stretch(critics.atoms, torch.tensor([-60.0, 60]))
    old = (-0.5 * torch.linspace(-5, 5, 51) ** 2).softmax(-1)
    new = 0.98 * old + 0.01 * (torch.eye(51)[0] + torch.eye(51)[-1])
    bound = 2 * Distribution(critics.atoms.numpy(), old.numpy()).std()
    assert clipped_distribution(critics, new, old).std() == pytest.approx(bound, rel=1e-3)


@pytest.mark.parametrize("mode", ["mean_only", "mean_and_variance"])
def test_a_critic_whose_mean_is_held_does_not_widen_to_reach_its_target(distributional, mode):
    """A bell of std 0.3 is fitted, within one update, to a like one whose mean is 1 higher."""
    critics = distributional.Critics(
        distributional.Args(clip_range_vf=0.2, vf_clip_mode=mode, vf_clip_std_factor=9.0)
    )
    bell = 0.3 * torch.special.ndtri((torch.arange(32) + 0.5) / 32)
    if distributional is categorical:
        # Its mean, and the log of its std.
        shape = torch.tensor([0.0, np.log(0.3)], requires_grad=True)
        target = critics.target(bell + 1)

        def output():
            return -0.5 * ((critics.atoms - shape[0]) / shape[1].exp()) ** 2

        old = output().detach().softmax(-1)
    else:
        shape, target, old = torch.tensor([0.0, np.log(0.3)], requires_grad=True), bell + 1, bell

        def output():
            return shape[0] + shape[1].exp() * bell / 0.3

    optimizer = torch.optim.Adam([shape], 0.01)
    for _ in range(300):
        optimizer.zero_grad()
        distributional.value_loss(
            *critics.losses(output()[None], old[None], target)[:2], "per_critic"
        ).backward()
        optimizer.step()
    assert 0.2 <= shape[0] < 0.35 and shape[1].exp() < 0.45


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("{'g': 9.8}", {"g": 9.8}),
        (' {"fast": False, "name": "True"}', {"fast": False, "name": "True"}),
        ('{"fast": false, "name": "it\'s None"}', {"fast": False, "name": "it's None"}),
        ('{"max_episode_steps": 1e3}', {"max_episode_steps": 1000}),
        ("{'max_episode_steps': None}", {"max_episode_steps": -1}),
    ],
)
def test_keywords_as_people_type_them(script, text, expected):
    assert repr(script.env_kwargs(script.Args(env_kwargs=text).env_kwargs)) == repr(expected)


def test_settings_stay_text_in_tensorboard(script):
    from tensorboard.plugin_util import markdown_to_safe_html

    train(script, exp_name="a`b\n# c | *d*", total_timesteps=1)
    text = events().Tensors("hyperparameters/text_summary")[0].tensor_proto.string_val[0]
    html = markdown_to_safe_html(text)
    assert html.startswith("<pre><code>") and html.count("<") == 4 and r"a`b\n# c | *d*" in html


def test_an_evaluation_keeps_no_observation_of_its_episodes(script):
    agent = make_agent(script, env_id="Wide-v0", eval_episodes=8)
    assert sum(x.nbytes for x in vars(script.play_episodes(agent)).values()) / 8 < 200


def test_a_million_actions_are_refused_at_once(script, monkeypatch):
    monkeypatch.setattr("os.sysconf", {"SC_PHYS_PAGES": 2**23, "SC_PAGE_SIZE": 4096}.get)  # 32 GiB
    monkeypatch.setattr(
        script,
        "wrap_env",
        lambda env, _: gym.wrappers.TransformAction(env, int, gym.spaces.Discrete(10**6)),
    )
    with pytest.raises(ValueError, match="GiB of memory"):
        script.train(script.Args())


def test_tracking_leaves_the_callers_run_open_and_ends_quietly_on_ctrl_c(offline_wandb, capfd):
    def interrupt(*_):
        raise KeyboardInterrupt

    with offline_wandb.init(project="mine") as mine:
        for script in ALL:
            with pytest.raises(KeyboardInterrupt):
                script.train(script.Args(**TINY, track=True, run_dir=script.__name__), interrupt)
            assert offline_wandb.run is mine and list(
                Path(script.__name__, "wandb").glob("offline-run-*")
            )
        mine.log({"x": 1})  # which a finished run would refuse
    assert "Traceback" not in capfd.readouterr().err


def test_a_limit_concerns_the_plain_sum_unless_a_discount_is_given(distributional):
    settings = dict(
        env_id="Toy-v0", env_kwargs={"length": 50, "offset": -2, "scale": 0}, cvar_limit=-90.0
    )
    assert train(distributional, **settings)["eval"]["cvar"] == pytest.approx(-100)
    for flag in ("--resume", "--eval-only"):
        assert command_line(distributional, flag, "--run-dir", "run", "--gamma", 0.9) == 2


def test_a_limit_on_a_task_with_lost_lives_is_refused(distributional):
    settings = dict(env_id="Scored-v0", env_wrappers=["toy_envs:clipped", "toy_envs:Lives"])
    with pytest.raises(ValueError, match="whole games"):
        train(distributional, **settings, cvar_limit=0.0, run_dir="limited")
    train(distributional, **settings)
    with pytest.raises(ValueError, match="another score"):
        distributional.train(distributional.saved_args("run", eval_only=True, cvar_limit=0.0))


def test_a_limit_that_nothing_measured_meets_is_refused_with_what_can_be_reached(distributional):
    train(
        distributional,
        env_id="Toy-v0",
        env_kwargs={"length": 1, "scale": 0, "offset": 3},
        cvar_frontier=True,
        cvar_alpha=0.5,
    )
    with pytest.raises(ValueError, match="the safest reaches 3"):
        distributional.load_policy("run", cvar_limit=100)
