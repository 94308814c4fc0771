"""Reading the numbers that a run has logged."""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.tensorflow_stub import errors
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import PyRecordReader_New


class Logged(NamedTuple):
    curves: dict[str, Array]  # for each tag, rows of (step, value)
    is_damaged: bool  # then the curves lack what follows the damage in that file


def read_events(path: Path, tags: tuple[str, ...]) -> tuple[list[Event], bool]:
    """TensorBoard's higher readers would decode every record, and pass over damage in silence."""
    wanted = [tag.encode() for tag in tags]
    reader = PyRecordReader_New(str(path))
    events = []
    try:
        while True:
            reader.GetNext()
            record = reader.record()
            if not wanted or any(tag in record for tag in wanted):
                events.append(Event.FromString(record))
    except (errors.OutOfRangeError, errors.DataLossError) as error:
        return events, isinstance(error, errors.DataLossError)


def read_logs(run: Path, *tags: str) -> Logged:
    """These tags, or without any, all of them."""
    files = [read_events(path, tags) for path in run.glob("events.out.tfevents.*")]
    in_order = sorted((events for events, _ in files if events), key=lambda x: x[0].wall_time)
    rows: dict[str, list[tuple[int, float]]] = defaultdict(list)
    for event in (event for events in in_order for event in events):
        for value in event.summary.value:
            if value.HasField("simple_value") and (value.tag in tags or not tags):
                points = rows[value.tag]
                while points and points[-1][0] >= event.step:  # a resumed run has done these again
                    points.pop()
                points.append((event.step, value.simple_value))
    curves = {tag: np.array(points) for tag, points in rows.items()}
    return Logged(curves, any(is_damaged for _, is_damaged in files))


def read_curves(run: Path, *tags: str) -> dict[str, Array]:
    return read_logs(run, *tags).curves
