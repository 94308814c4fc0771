"""--capture-video: one episode of the final policy."""

import importlib.util
import itertools
import json
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium as gym

from .interface import Base, Json, Script

VIDEO_STEPS = 1000  # at most, since every frame is kept in memory


class Filming(Base):
    script: Script

    def __init__(self, args: Any, cleanup: ExitStack) -> None:
        super().__init__(args, cleanup)
        if self.agent.args.capture_video:
            check_video(self.script, self.agent.args)

    def finish(self) -> Json:
        summary = super().finish()
        if self.agent.args.capture_video and self.is_open:
            record_video(self.script, self.agent, self.folder)
        return summary


def rendering_env(script: Script, args: Any) -> gym.Env:
    kwargs = script.env_kwargs(args.env_kwargs, args.eval_env_kwargs) | {"render_mode": "rgb_array"}
    return script.make_env(replace(args, env_kwargs=json.dumps(kwargs)))


def check_video(script: Script, args: Any) -> None:
    """Refuse now what would otherwise fail only after training."""
    cure = 'pip install moviepy "gymnasium[classic-control]"'
    script.require(importlib.util.find_spec("moviepy"), f"--capture-video needs moviepy: {cure}")
    modes = script.inspect_env(args).metadata.get("render_modes", ())
    script.require("rgb_array" in modes, f"--capture-video: {args.env_id} has no rgb_array render mode")
    with rendering_env(script, args) as env:
        env.reset()
        try:
            env.render()
        except Exception as error:  # each renderer fails in its own way
            cure = "Without a display, try xvfb-run, or set MUJOCO_GL=egl or osmesa for MuJoCo."
            raise script.SettingError(f"--capture-video: {error}\n{cure}") from error


def record_video(script: Script, agent: Any, run_dir: Path) -> None:
    folder = next(path for n in itertools.count(1) if not (path := run_dir / "videos" / str(n)).exists())
    camera: gym.Env = gym.wrappers.RecordVideo(rendering_env(script, agent.args), str(folder), name_prefix="policy")
    with script.isolated(agent.args, 3) as seed, closing(gym.vector.SyncVectorEnv([lambda: camera])) as envs:
        collector = agent.Collector(agent, 1, seed, evaluating=True)
        collector.observe(*envs.reset(seed=seed))
        for _ in range(VIDEO_STEPS):
            if collector.step(envs).done.all():
                break
    script.say(f"Video saved in {folder}")
