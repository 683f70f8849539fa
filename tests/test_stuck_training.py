"""A policy that hangs in training is replaced, on real Ray."""

import pytest
from odd_policies import train

from unpatch.config import load_config
from unpatch.flows.runner import Runner
from unpatch.flows.setup import resolve
from unpatch.store.folder import RunFolder


@pytest.mark.slow
def test_training_may_take_any_time_but_a_policy_that_is_stuck_in_it_is_replaced(tmp_path):
    config = load_config({"workers": 1, "hung_after": 3})
    (setup,) = resolve(config)
    with Runner(config, RunFolder(tmp_path)) as runner:

        def trainer(fault, seconds=0):
            return runner.pool.compute(setup.policy, train, tmp_path / fault, seconds)

        processes = [trainer("none")]
        assert trainer("none", 10) == processes[0]
        for fault in ("freeze", "deadlock"):
            (tmp_path / fault).touch()
            processes.append(trainer(fault))
    assert len(set(processes)) == 3
