"""Whole runs on a stand-in for a GPU, which is as strict as a real one about
where a tensor lives.
"""

import weakref

import pytest
import torch
from support import VARIED_RUNS, edited, train
from torch.overrides import TorchFunctionMode

FAR = torch.device("cpu", 1)
PICKING = "self.device = torch.device(args.device)"


def tensors(x):
    if isinstance(x, dict):
        x = list(x.values())
    if isinstance(x, list | tuple):
        return [tensor for part in x for tensor in tensors(part)]
    return [x] if isinstance(x, torch.Tensor) else []


class SecondDevice(TorchFunctionMode):
    """Marks the storages that were sent to FAR or computed there.

    They mix with no others, and not with NumPy.
    """

    def __init__(self):
        super().__init__()
        self.far = weakref.WeakSet()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, function.__name__
        given = tensors([args, kwargs])
        far = [x.untyped_storage() in self.far for x in given]
        if function == torch.Tensor.device.__get__ and far[0]:
            return FAR
        if name in ("numpy", "__array__") and far[0] and not kwargs.get("force"):
            raise TypeError("a tensor on the second device cannot become an array")
        crosses = name in (
            "to",
            "copy_",
            "__set__",
            "__setitem__",
            "_has_compatible_shallow_copy_type",
            "new_tensor",
        )
        crosses |= name == "__deepcopy__"  # whose memo holds all tensors copied so far
        near = [x for x, there in zip(given, far, strict=True) if not there and x.dim()]
        # CPU indices are allowed
        if any(far) and near and not crosses and not (name == "__getitem__" and far[0]):
            raise RuntimeError(f"{name} got tensors on two devices")

        result = function(*args, **kwargs)
        devices = [x for x in (*args, kwargs.get("device")) if isinstance(x, torch.device)]
        goes_far = (
            devices[0] == FAR
            if devices
            else name != "cpu" and any(far[-1:] if name == "to" else far)
        )
        if (
            isinstance(result, torch.Tensor)
            and name in ("to", "cpu", "as_tensor")
            and goes_far != any(far[:1])
        ):
            result = result.clone()
        if goes_far and name != "copy_":
            self.far.update(x.untyped_storage() for x in tensors(result))
        return result


def on_second_device(script, monkeypatch, *edits, **settings):
    script = edited(script, (PICKING, 'self.device = torch.device("cpu", 1)'), *edits)
    monkeypatch.setattr(
        script, "make_optimizer", lambda agent: torch.optim.SGD(agent.parameters(), 0.01)
    )
    with SecondDevice():
        return train(script, total_timesteps=70, update_epochs=1, clip_range_vf=0.2, **settings)


@pytest.mark.parametrize(("script", "settings"), VARIED_RUNS)
def test_a_run_keeps_each_tensor_on_its_device(script, settings, monkeypatch):
    summary = on_second_device(script, monkeypatch, **settings)
    assert summary["skipped_minibatches"] == 0 and len(summary["eval"]["returns"]) == 4


def test_the_stand_in_notices_a_tensor_left_behind(script, monkeypatch):
    with pytest.raises(RuntimeError, match="two devices"):
        on_second_device(
            script, monkeypatch, ("self.agent.tensor(~reset)", "torch.as_tensor(~reset)")
        )
