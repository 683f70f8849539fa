"""A small part of `chaos.py`."""

import chaos
import pytest

CONFIG = """
policy: odd_policies:Unreliable
tasks: [5]
episodes_per_task: 24
exposures: benign
defenses: none
"""


@pytest.mark.slow
def test_faults_change_no_row(tmp_path):
    faults = ["return_nan", "kill_node", "fill_disk", "truncate_shard"]
    struck = chaos.check(tmp_path, list(faults), 0, CONFIG, nodes=1, every_stage=False)
    assert sorted(struck) == sorted(faults)
