"""Ways to a "met" that is not true, or no longer true."""

import json
from pathlib import Path

import odd_envs  # noqa: F401
import pytest
from support import command_line, folder_content, train

from distppo_tools import __main__ as tools
from distppo_tools.cvar import verdict
from distppo_tools.saved import export

pytestmark = pytest.mark.usefixtures("brief_selection")
BET = dict(env_id="OneBet-v0", native_envs=True, core="none", cvar_alpha=0.1, num_envs=64)


def judged(script, **settings):
    return script.train(script.saved_args("run", eval_only=True, **settings))["eval"]


@pytest.mark.parametrize(("seeded", "expected"), [(True, "met"), (False, verdict.OPEN)])
def test_copies_of_the_same_episodes_meet_no_limit(distributional, seeded, expected, capsys):
    settings = dict(env_id="OwnLuck-v0", env_kwargs={"seeded": seeded}, num_envs=32)
    result = train(distributional, **settings, cvar_limit=-9.0, eval_episodes=640)["eval"]
    assert result["cvar_verdict"] == expected
    assert ("self.np_random" in capsys.readouterr().err) != seeded


def test_a_run_without_a_limit_remembers_its_worst(distributional):
    """Each environment of the evaluation plays ten steps, and so does not get to the loss."""
    train(distributional, env_id="Scarred-v0", total_timesteps=700)
    result = judged(distributional, cvar_limit=-50.0, num_envs=40, eval_episodes=400)
    assert (result["cvar"], result["cvar_verdict"]) == (0, verdict.OPEN)
    train(distributional, env_id="Scarred-v0", total_timesteps=1, run_dir="short")
    settings = dict(run_dir="short", eval_only=True, cvar_limit=-50.0, num_envs=40)
    args = distributional.Args(**settings, eval_episodes=400)
    assert distributional.train(args)["eval"]["cvar_verdict"] == "met"


def test_a_limit_is_refused_where_the_reported_score_is_not_the_sum_of_rewards(distributional):
    task = dict(env_id="Toy-v0", env_kwargs={"offset": -20, "scale": 0})
    with pytest.raises(ValueError, match="reports another score"):
        train(
            distributional, **task, env_wrappers="toy_envs:clipped", cvar_limit=-50.0, run_dir="a"
        )
    train(distributional, **task, env_wrappers="toy_envs:clipped")
    with pytest.raises(ValueError, match="reports another score"):
        judged(distributional, cvar_limit=-50.0)
    recorded = dict(env_wrappers="gymnasium.wrappers:RecordEpisodeStatistics", run_dir="b")
    result = train(distributional, **task, **recorded, cvar_limit=-50.0)["eval"]
    assert result["cvar_verdict"] == "not met"


def test_an_evaluation_under_another_limit_changes_nothing(distributional):
    brief = dict(total_timesteps=512, cvar_options={"selection_episodes": 1000})
    train(distributional, **BET, **brief, cvar_limit=-4.0)
    before = folder_content()
    assert len(judged(distributional, cvar_limit=-8.0, eval_episodes=3000)["returns"]) == 3000
    assert folder_content() == before


def test_an_export_has_the_verdict_of_the_policy_that_it_exports(distributional):
    brief = dict(total_timesteps=512, cvar_options={"selection_episodes": 1000})
    first = train(distributional, **BET, **brief, cvar_limit=-4.0)["eval"]
    agent = distributional.load_policy("run").agent
    assert export.own_verdict(agent, Path("run"))["cvar"] == first["cvar"]
    second = judged(distributional, eval_episodes=3000)
    assert command_line(tools, "export", "run") == 0
    layout = json.loads(Path("run/policy.json").read_text())
    assert [layout[key] for key in verdict.KEYS] == [second[key] for key in verdict.KEYS]
    assert second["cvar_stderr"] != first["cvar_stderr"]
