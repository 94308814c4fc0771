"""--capture-video: one episode of the final policy."""

import importlib.util
import itertools
import json
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import gymnasium as gym

from ..interface import Agent, Args, Callback, Run, Script

VIDEO_STEPS = 1000  # at most, since every frame is kept in memory
VIDEO_STREAM = 3


class Film(Callback):
    def __init__(self, script: Script, args: Args) -> None:
        super().__init__(script)
        check_video(script, args)

    def on_end(self, run: Run) -> None:
        run.save()
        record_video(self.script, run.agent, run.folder)


def rendering_env(script: Script, args: Args) -> gym.Env:
    kwargs = script.env_kwargs(args.env_kwargs, args.eval_env_kwargs) | {"render_mode": "rgb_array"}
    return script.make_env(replace(args, env_kwargs=json.dumps(kwargs)))


def check_video(script: Script, args: Args) -> None:
    """Refuse now what would otherwise fail only after training."""
    cure = 'pip install moviepy "gymnasium[classic-control]"'
    script.require(importlib.util.find_spec("moviepy"), f"--capture-video needs moviepy: {cure}")
    with script.isolated(args):
        if args.native_envs:
            single = script.read_task(replace(args, native_envs=False))
            alike = single.outline() == script.read_task(args).outline()
            script.require(alike, "--capture-video films the single form, whose spaces differ")
        with script.make_env(args) as env:
            modes = env.metadata.get("render_modes", ())
        problem = f"{args.env_id} has no rgb_array render mode"
        script.require("rgb_array" in modes, f"--capture-video: {problem}")
        with rendering_env(script, args) as env:
            env.reset()
            try:
                env.render()
            except Exception as error:  # each renderer fails in its own way
                cure = "Without a display, try xvfb-run, or set MUJOCO_GL=egl or osmesa for MuJoCo."
                raise script.SettingError(f"--capture-video: {error}\n{cure}") from error


def record_video(script: Script, agent: Agent, run_dir: Path) -> None:
    folders = (run_dir / "videos" / str(number) for number in itertools.count(1))
    folder = next(folder for folder in folders if not folder.exists())

    def camera() -> gym.Env:
        env = rendering_env(script, agent.args)
        return gym.wrappers.RecordVideo(env, str(folder), name_prefix="policy")

    with (
        script.isolated(agent.args, VIDEO_STREAM) as seed,
        closing(gym.vector.SyncVectorEnv([camera])) as envs,
    ):
        collector = agent.Collector(agent, 1, seed, evaluating=True)
        collector.reset(envs)
        for _ in range(VIDEO_STEPS):
            if collector.step(envs).done.all():
                break
    script.say(f"Video saved in {folder}")
