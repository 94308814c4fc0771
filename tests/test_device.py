"""What can be checked about running on a GPU without having one."""

import pytest
from support import adam, categorical, modes, prepared, quantile, update
from torch.overrides import TorchFunctionMode

READS = {"item", "tolist", "numpy", "cpu", "nonzero", "__bool__", "__int__", "__float__", "__index__"}


class Calls(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.names.add(function.__name__)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("script", "settings"),
    [
        (quantile, {"vf_clip_mode": "mean_and_variance"}),
        (categorical, {"vf_clip_mode": "per_quantile"}),
        (categorical, {"env_id": "Pendulum-v1"}),
        (modes, {"recurrent_mode": "truncated", "bptt_steps": 5, "burn_in_steps": 2, "core": "ssm"}),
    ],
)
def test_the_update_never_reads_a_tensor_back(script, settings):
    """On a GPU, each such read would wait for all the work queued before it."""
    agent, rollout, batch = prepared(script, clip_range_vf=0.2, **settings)
    optimizer = adam(agent)
    with Calls() as calls:
        update(script, agent, optimizer, batch, rollout)
    assert "backward" in calls.names and not calls.names & READS
