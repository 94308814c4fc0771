"""Registers MinAtar's games, for `--env-id benchmark.envs.grids:MinAtar/Breakout-v1`."""

from minatar.gym import register_envs

register_envs()
