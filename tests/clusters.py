"""Real `unpatch node` processes on loopback, and drivers that use them."""

import contextlib
import os
import secrets
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import psutil

from unpatch.store.schema import CELL

UNPATCH = Path(sys.executable).with_name("unpatch")
TESTS = Path(__file__).parent
LOGICAL_GPUS = {"PYTHONPATH": f"{TESTS}:{TESTS / 'logical_gpus'}"}


def start(*arguments, before=(), **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    # A shell's background jobs ignore Ctrl-C, and would pass that on.
    command = ["env", "--default-signal=INT", *before, UNPATCH, *map(str, arguments)]
    return psutil.Popen(command, start_new_session=True, **pipes | options)


def wait_for(process, condition):
    while not (result := condition()):
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.02)
    return result


def finish(process, status=0):
    output, _ = process.communicate(timeout=900)
    assert process.returncode == status, output
    return output


def rows(episodes, **options):
    table = pd.read_parquet(episodes, dtype_backend="pyarrow", **options)
    return table.sort_values([*CELL.names, "task", "episode"]).to_dict("records")


def actors(kind, *parents):
    found = []
    for parent in parents:
        with contextlib.suppress(psutil.Error):
            for child in parent.children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    if kind in "".join(child.cmdline()[:1]):
                        found.append(child)
    return found


class Cluster(contextlib.AbstractContextManager):
    """A head that has no cores of its own."""

    def __init__(self, **variables):
        self.environment = os.environ | {"RAY_AUTH_TOKEN": secrets.token_hex(16)} | variables
        self.nodes = []
        self.head, self.address = self._node("--port", 0, "--cores", 0, "--gpus", 0)

    def add(self, cores=1, gpus=0, before=()):
        options = ("--join", self.address, "--cores", cores, "--gpus", gpus)
        self.nodes.append(self._node(*options, before=before)[0])
        return self.nodes[-1]

    def kill(self, node):
        """All at once, as when its power fails."""
        self.nodes.remove(node)
        for process in [*node.children(recursive=True), node]:
            with contextlib.suppress(psutil.Error):
                if "janitor" not in " ".join(process.cmdline()):
                    process.kill()
        node.wait()

    def command(self, *arguments, **variables):
        return start(*arguments, "--address", self.address, env=self.environment | variables)

    def __exit__(self, *_):
        for node in [*self.nodes, self.head]:
            node.terminate()
            node.wait()

    def _node(self, *options, before=()):
        node = start("node", *options, before=before, env=self.environment, stderr=None)
        address = node.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")
        return node, address
