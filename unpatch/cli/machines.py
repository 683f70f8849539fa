"""Commands that check and prepare machines, and join them into a cluster."""

import contextlib
from pathlib import Path
from typing import Literal

from unpatch.cli.app import Index, Port, app, load
from unpatch.errors import UnpatchError


@app.command(sort_key=10)
def doctor(
    *,
    address: str | None = None,
    out: str | None = None,
    renderer: Literal["software", "gpu"] = "software",
) -> None:
    """Check the simulator, rendering, GPUs and storage, and say how to mend what fails.

    Args:
        address: HOST:PORT of a cluster's head, to check every node.
        out: A run folder, to check that it can be written.
        renderer: The renderer to check. `gpu` draws on each GPU in several processes at once.
    """
    from unpatch.flows.doctor import doctor

    failures = 0
    for where, check in doctor(address, out, renderer):
        print(
            f"{'ok  ' if check.passed else 'FAIL'} {where}, {check.name}: {check.text}", flush=True
        )
        failures += not check.passed
    if failures:
        raise UnpatchError(f"{failures} of the checks failed.")


@app.command(sort_key=11)
def fetch(config: Path, /, *overrides: str) -> None:
    """Download all that a config needs, so that it then runs with HF_HUB_OFFLINE=1.

    Args:
        config: A YAML file.
        overrides: Changes to it, as key=value.
    """
    checked = load(config, overrides)
    from unpatch.flows.doctor import fetch

    print(*fetch(checked), sep="\n")


@app.command(sort_key=12)
def node(
    *,
    join: str | None = None,
    host: str | None = None,
    port: Port = 6379,
    cores: Index | None = None,
    gpus: Index | None = None,
) -> None:
    """Run a node of a cluster until stopped. Prints the head's address when it is up.

    Args:
        join: HOST:PORT of the head. Without it, this node is the head.
        host: This machine's name or address, as the other nodes reach it. Without it, a head
            keeps to loopback, and another node takes the address that faces the head.
        port: The port that the head listens on. 0 takes a free one.
        cores: How many cores to offer to simulators. By default, all that this process may use.
        gpus: How many GPUs to offer. By default, all that this process may use.
    """
    from unpatch.actors.cluster import run_node

    with contextlib.suppress(KeyboardInterrupt):  # Ctrl-C is the normal way to stop a node
        run_node(join, host, port, cores, gpus, lambda address: print(address, flush=True))
