"""The number and the curve by which a run is compared."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy import ndarray as Array

from ..saved.curves import read_logs
from ..saved.runs import SavedRun

RETURN = "charts/episodic_return"
SPEED = "charts/SPS"
LAST_SHARE = 0.1  # of a run's steps, over which a logged tag is averaged
POINTS = 200  # of a curve, at most
Axis = Literal["steps", "time"]


def summary_numbers(run: SavedRun) -> dict[str, float]:
    """The summary's numbers. Those of the evaluation go by `eval.KEY`, and by KEY alone."""
    result = run.summary.get("eval") or {}
    found = run.summary | result | {f"eval.{key}": x for key, x in result.items()}
    return {key: float(x) for key, x in found.items() if isinstance(x, int | float)}


def area(curve: Array) -> float:
    """The mean height of the curve over its steps."""
    steps, values = curve.T
    return float(np.trapezoid(values, steps) / np.ptp(steps) if len(curve) > 1 else values[0])


def smoothed(curve: Array, share: float) -> Array:
    """A centred moving average over this share of the steps.

    It narrows at the ends, to stay fair.
    """
    steps, values = curve.T
    reach = np.minimum(steps - steps[0], steps[-1] - steps).clip(max=share * np.ptp(steps) / 2)
    first = np.searchsorted(steps, steps - reach)
    last = np.searchsorted(steps, steps + reach, side="right")
    sums = np.concatenate([[0], values.cumsum()])
    return np.column_stack([steps, (sums[last] - sums[first]) / (last - first)])


@dataclass
class Measurement:
    value: float  # NaN if the run lacks the metric
    curve: Array | None
    tag: str  # that the curve shows
    is_damaged: bool


def measure(run: SavedRun, metric: str, axis: Axis, smoothing: float) -> Measurement:
    """A key of the summary comes with the curve of the training return, and a tag with its own."""
    tag = RETURN if metric == "auc" else metric.removeprefix("auc:")
    logged, is_damaged = read_logs(run.folder, tag, RETURN, SPEED)
    curves = {name: x[np.isfinite(x[:, 1])] for name, x in logged.items()}
    curves = {name: x for name, x in curves.items() if len(x)}
    value = summary_numbers(run).get(metric, math.nan)
    if math.isnan(value) and tag in curves and not is_damaged:
        steps, values = curves[tag].T
        at_end = values[steps >= (1 - LAST_SHARE) * steps[-1]].mean()
        value = float(at_end) if tag == metric else area(curves[tag])

    tag = tag if tag in curves else RETURN
    if tag not in curves or (axis == "time" and SPEED not in curves):
        return Measurement(value, None, tag, is_damaged)
    curve = smoothed(curves[tag], smoothing)
    curve = curve[np.unique(np.linspace(0, len(curve) - 1, POINTS).round().astype(int))]
    if axis == "time":  # the speed is the mean so far, so this is training's time, across resumes
        steps, speeds = curves[SPEED].T
        curve[:, 0] = np.interp(curve[:, 0], steps, steps / speeds)
    return Measurement(value, curve, tag, is_damaged)


def available(run: SavedRun) -> str:
    keys = [key for key in summary_numbers(run) if not key.startswith("eval.")]
    return ", ".join([*keys, "auc", "auc:TAG", *read_logs(run.folder).curves])


def describe(metric: str, is_tag: bool) -> str:
    if metric == "auc" or metric.startswith("auc:"):
        return f"{metric.partition(':')[2] or RETURN}, averaged along the run"
    if is_tag:
        return f"{metric}, averaged over the last tenth of the run"
    return "the final evaluation's return" if metric == "mean" else metric
