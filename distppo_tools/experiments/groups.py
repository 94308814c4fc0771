"""Which runs are on the same task, and which of those differ only in their seed."""

import json
from collections import defaultdict
from collections.abc import Sequence
from typing import TypeVar

from ..saved.runs import SavedRun

Run = TypeVar("Run", bound=SavedRun)
Tasks = dict[str, dict[str, list[Run]]]  # by task, and then by group

TASK_SETTINGS = ("env_kwargs", "env_wrappers", "eval_env_kwargs")  # besides env_id
PERSONAL = (  # these do not change what is learned
    *("seed", "run_dir", "resume", "eval_only", "device", "threads", "async_envs", "image_memory"),
    *("capture_video", "track", "wandb_project_name", "wandb_entity", "exp_name"),
)


def as_text(value: object) -> str:
    """200000 and 200000.0 are one setting."""
    if isinstance(value, float):
        return str(int(value)) if value.is_integer() else f"{value:.12g}"
    return str(value)


def task_settings(run: SavedRun) -> dict[str, str]:
    """Keywords count in any order and spelling."""
    found = {"env_wrappers": " ".join(run.args.get("env_wrappers") or ())}
    for name in ("env_kwargs", "eval_env_kwargs"):
        kwargs = json.loads(
            run.args.get(name, "{}"), parse_float=lambda x: json.loads(as_text(float(x)))
        )
        found[name] = json.dumps(kwargs, sort_keys=True) if kwargs else ""
    return found


def task_names(runs: Sequence[SavedRun]) -> list[str]:
    """The environment's id, and the keywords and wrappers in which runs on that id differ."""
    settings = [task_settings(run) for run in runs]
    values = defaultdict(set)
    for run, own in zip(runs, settings, strict=True):
        for name, value in own.items():
            values[run.env_id, name].add(value)
    names = []
    for run, own in zip(runs, settings, strict=True):
        parts = [
            f"{name}={x}" for name, x in own.items() if x and len(values[run.env_id, name]) > 1
        ]
        names.append(" ".join([run.env_id, *parts]))
    return names


def method_settings(run: SavedRun) -> dict[str, str]:
    """All that may set a run apart from another on the same task."""
    skipped = {"env_id", *TASK_SETTINGS, *PERSONAL}
    settings = {name: as_text(x) for name, x in run.args.items() if name not in skipped}
    changes = [
        text.removeprefix("--").replace("-", "_", name.count("_"))
        for changed in run.resumes.values()
        for name, text in changed.items()
        if name not in PERSONAL and not name.startswith("eval_")
    ]
    steps = [f"{int(step):,}" for step in run.resumes] if changes else []
    resumed = f"at {', '.join(steps)} ({'; '.join(changes)})" if changes else ""
    return settings | {"code": run.code, "resumed": resumed}


def group_names(runs: Sequence[SavedRun], tasks: Sequence[str]) -> list[str]:
    """The experiment, and every setting in which its runs differ on some task."""
    settings = [method_settings(run) for run in runs]
    values: dict[tuple, set] = defaultdict(set)
    for run, task, own in zip(runs, tasks, settings, strict=True):
        values[task, "task_code"].add(run.task_code)
        for name, value in own.items():
            values[task, name, run.exp_name].add(value)
    differing = {key[1:] for key, seen in values.items() if len(seen) > 1}
    shown = [
        {name: x for name, x in own.items() if (name, run.exp_name) in differing and x}
        for run, own in zip(runs, settings, strict=True)
    ]
    merge_fitted(runs, tasks, shown)

    is_one_experiment = len({run.exp_name for run in runs}) == 1
    names = []
    for run, task, own in zip(runs, tasks, shown, strict=True):
        parts = [f"{name}={value}" for name, value in own.items()]
        if len(values[task, "task_code"]) > 1:
            parts.append(f"task_code={run.task_code or 'unknown'}")
        names.append(" ".join(parts if is_one_experiment and parts else [run.exp_name, *parts]))
    return names


def merge_fitted(
    runs: Sequence[SavedRun], tasks: Sequence[str], shown: list[dict[str, str]]
) -> None:
    """A value that each task has fitted otherwise becomes `default`, so that groups span tasks."""
    fitted = defaultdict(list)
    for run, task, own in zip(runs, tasks, shown, strict=True):
        names = own.keys() & set(run.summary.get("fitted", ()))
        given = tuple(item for item in own.items() if item[0] not in names)
        for name in names:
            fitted[run.exp_name, given, name].append((task, own))
    for (*_, name), members in fitted.items():
        pairs = {(task, own[name]) for task, own in members}
        one_for_each_task = len(pairs) == len(dict(pairs))
        if one_for_each_task and len({value for _, value in pairs}) > 1:
            for _, own in members:
                own[name] = "default"


def grouped(runs: Sequence[Run]) -> Tasks[Run]:
    tasks: Tasks[Run] = defaultdict(lambda: defaultdict(list))
    names = task_names(runs)
    for run, task, group in zip(runs, names, group_names(runs, names), strict=True):
        tasks[task][group].append(run)
    return tasks


def settings_table(tasks: Tasks) -> list[dict]:
    """A row for each setting, and a column for each group. Values that vary name their tasks."""
    values: dict = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for task, groups in tasks.items():
        for group, runs in groups.items():
            own = method_settings(runs[0]) | task_settings(runs[0])
            own["seeds"] = ", ".join(str(run.args.get("seed")) for run in runs)
            for name, value in own.items():
                values[name][group][value].append(task)

    def cell(variants: dict[str, list[str]]) -> str:
        if len(variants) == 1:
            return next(iter(variants))
        return "; ".join(
            f"{value or 'none'} ({', '.join(where)})" for value, where in variants.items()
        )

    names = dict.fromkeys(group for groups in tasks.values() for group in groups)
    rows = [
        {"setting": name} | {x: cell(found[x]) for x in names} for name, found in values.items()
    ]
    return [row for row in rows if any(row[name] for name in names)]
