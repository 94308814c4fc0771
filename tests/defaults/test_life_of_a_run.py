"""No later command spoils a run."""

import json
import random
from contextlib import suppress
from pathlib import Path

import pytest
from support import (
    TINY,
    checkpoint,
    command_line,
    events,
    folder_content,
    modes,
    quantile,
    tiny_flags,
    train,
)

TOY = dict(env_id="Toy-v0", env_kwargs={"length": 3})


def interrupt(*_):
    raise KeyboardInterrupt


def summary_of(folder="run"):
    path = Path(folder, "summary.json")
    return json.loads(path.read_text()) if path.exists() else None


def test_a_finished_run_can_be_had_back_after_an_interrupted_extension(script):
    finished = train(script, **TOY)
    with pytest.raises(KeyboardInterrupt):
        script.train(script.saved_args("run", resume=True, total_timesteps=999), interrupt)
    kept = f"run/finished_{finished['global_step']}"
    assert summary_of() is None and summary_of(kept) == finished
    assert script.train(script.saved_args(kept, eval_only=True))["eval"] == finished["eval"]


@pytest.mark.parametrize(
    "flags",
    ["--eval-episodes 0", "--learning-rate 1 --seed 9", "--total-timesteps 1 --eval-every 5"],
)
def test_resuming_a_finished_run_changes_no_file(script, flags):
    train(script, **TOY)
    before = folder_content()
    assert command_line(script, "--resume", "--run-dir", "run", *flags.split()) == 0
    assert folder_content() == before


def test_a_resume_that_fails_changes_no_file(script):
    train(script, **TOY, eval_every=64)
    before = folder_content()
    with pytest.raises(ValueError, match="the user's own bug"):
        script.train(
            script.saved_args(
                "run", resume=True, total_timesteps=999, env_kwargs={"quirk": "broken_step"}
            )
        )
    assert folder_content() == before


def test_a_resume_from_python_keeps_the_saved_settings_unless_they_are_named(script):
    first = train(script, **TOY, seed=5, learning_rate=0.01)["args"]
    then = script.train(script.Args(resume=True, run_dir="run", total_timesteps=300, seed=1))[
        "args"
    ]
    assert then == first | {"resume": True, "total_timesteps": 300, "seed": 1}


@pytest.mark.parametrize(
    ("change", "aside"), [({"env_kwargs": {"offset": -9}}, True), ({"learning_rate": 0.01}, False)]
)
def test_a_best_checkpoint_from_another_task_is_set_aside(script, change, aside):
    steps = train(script, **TOY, eval_every=64)["global_step"]
    script.train(script.saved_args("run", resume=True, total_timesteps=300, **change))
    assert Path(f"run/best_until_{steps}/checkpoint.pt").exists() == aside
    assert (summary_of("run/best")["eval"]["mean"] < 0) == aside


def test_a_new_run_refuses_a_folder_with_other_files(script, capsys):
    Path("run").mkdir()
    Path("run/settings.json").write_text("mine")
    assert command_line(script, *tiny_flags()) == 2
    assert "not an empty folder" in capsys.readouterr().err
    assert {path.name: path.read_text() for path in Path("run").iterdir()} == {
        "settings.json": "mine"
    }


def test_an_evaluation_on_another_task_changes_no_selection(distributional):
    train(distributional, env_id="Toy-v0", env_kwargs={"length": 1}, cvar_limit=0.0, cvar_alpha=0.5)
    before = folder_content()
    distributional.train(
        distributional.saved_args(
            "run", eval_only=True, eval_episodes=600, env_kwargs={"offset": 5}
        )
    )
    assert folder_content() == before


@pytest.mark.parametrize(("script", "seed"), [(quantile, 1), (modes, 2)])
@pytest.mark.usefixtures("brief_selection")
def test_any_order_of_commands_leaves_a_whole_folder_and_every_finished_result(
    script, seed, monkeypatch
):
    rng, results, total = random.Random(f"{script.__name__}{seed}"), [], 100
    risk = {"cvar_limit": 0.0, "cvar_alpha": 0.5} if script is not modes and seed % 2 else {}

    def resume(callback=None, **changes):
        script.train(
            script.Args(resume=True, run_dir="run", total_timesteps=total, **changes), callback
        )

    def interrupt_the_evaluation():
        with monkeypatch.context() as patch:
            patch.setattr(script, "describe_episodes", interrupt)
            resume()

    commands = {
        "resume": resume,
        "interrupt": lambda: resume(interrupt),
        "interrupt the evaluation": interrupt_the_evaluation,
        "resume without evaluation": lambda: resume(eval_episodes=0, eval_every=None),
        "resume on another task": lambda: resume(env_kwargs={"offset": rng.randrange(9)}),
        "evaluate": lambda: script.train(
            script.Args(eval_only=True, run_dir="run", eval_episodes=3)
        ),
        "refused network": lambda: resume(hidden_size=8),
        "refused task": lambda: resume(env_kwargs={"observe": "wide"}),
        "refused new run": lambda: train(script),
    }
    with suppress(KeyboardInterrupt):
        args = script.Args(
            **TINY,
            **TOY,
            **risk,
            total_timesteps=total,
            eval_episodes=4,
            eval_every=64,
            run_dir="run",
        )
        script.train(args, rng.choice([None, interrupt]))
    for _ in range(12):
        results += filter(None, [summary_of()])
        events()  # which renames the event files
        before, steps = folder_content(), checkpoint()["counters"]["global_step"]
        total = max(total, steps) + rng.choice([0, 0, 100])  # an extension
        name = rng.choice(list(commands))
        if name.startswith("refused"):
            with pytest.raises(script.SettingError):
                commands[name]()
        else:
            with suppress(KeyboardInterrupt):
                commands[name]()

        saved, summary = checkpoint(), summary_of()
        now = saved["counters"]["global_step"]
        assert script.load_policy("run").agent.global_step == now >= steps
        assert json.loads(Path("run/settings.json").read_text())["args"] == json.loads(
            json.dumps(saved["args"])
        )
        assert (logged_steps := [x.step for x in events().Scalars("charts/SPS")]) == sorted(
            set(logged_steps)
        )
        assert logged_steps[-1] == now
        if summary:
            assert (summary["global_step"], summary["args"]) == (
                now,
                json.loads(json.dumps(saved["args"])),
            )
            assert script.train(script.saved_args("run", eval_only=True))["eval"] == summary["eval"]
        if now == steps and (
            Path("run/summary.json") in before or name.startswith(("refused", "evaluate"))
        ):
            assert folder_content() == before, name
        for result in results:
            folder = "run" if result == summary else f"run/finished_{result['global_step']}"
            assert (
                summary_of(folder) == result
                and checkpoint(folder)["counters"]["global_step"] == result["global_step"]
            )
