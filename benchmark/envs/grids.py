"""Importing this registers MinAtar's games, as in `--env-id
benchmark.envs.grids:MinAtar/Breakout-v1`.
"""

from minatar.gym import register_envs

register_envs()
