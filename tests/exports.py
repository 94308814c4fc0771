"""Holds an export against the loaded policy."""

from functools import reduce
from operator import getitem

import gymnasium as gym
import numpy as np
import pytest
from support import modes


def compare(script, policy, env, players, layout):
    """Drive each exported form with the loaded policy's actions, over 80 steps."""
    agent, done = policy.agent, True
    blank = {
        name: np.zeros([1, *x["shape"][1:]], x["dtype"]) for name, x in layout["inputs"].items()
    }
    for step in range(80):
        if done:
            policy.reset()
            (observation, info), reward = env.reset(seed=step), 0.0
            given, memories = dict(blank), [blank["memory"]] * len(players)
            if "lot" in given:
                given["lot"] = np.float32(
                    [np.cumsum(agent.selection.shares)[int(policy.collector.risk[0, 2])] - 1e-4]
                )
        for path in agent.task.parts:
            given[".".join(map(str, ("observation", *path)))] = reduce(getitem, path, observation)
        given |= {"reward": reward, "action_mask": info.get("action_mask")}
        action = policy.act(observation, reward, info)
        predicted, expected = policy.predict(), np.hstack(policy.probabilities())
        for i, player in enumerate(players):
            inputs = {
                name: np.asarray(given[name], x.dtype).reshape(x.shape) for name, x in blank.items()
            }
            outputs = player(inputs | {"memory": memories[i]})
            memories[i] = outputs["new_memory"]
            found = [
                outputs[name][0] for name in ("probabilities", "mean", "std") if name in outputs
            ]
            np.testing.assert_allclose(np.hstack(found), expected, atol=1e-4, rtol=1e-5)
            assert outputs["value"][0] == pytest.approx(
                predicted if script is modes else predicted.mean(), abs=1e-4, rel=1e-5
            )
        if isinstance(env.action_space, gym.spaces.Box):
            given["last_action"] = (
                agent.actions.center + agent.actions.radius * policy.collector.last_action.numpy()
            )
        else:
            given["last_action"] = np.ravel(action) - agent.actions.starts
        observation, reward, terminated, truncated, info = env.step(action)
        done = terminated or truncated
