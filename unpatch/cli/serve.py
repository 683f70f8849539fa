"""The command that serves a defended policy."""

from unpatch.cli.app import Port, app


@app.command(sort_key=7)
def serve(
    source: str,
    /,
    *overrides: str,
    defense: str | None = None,
    attack: str | None = None,
    exposure: str | None = None,
    host: str = "127.0.0.1",
    port: Port = 8000,
    unchecked: bool = False,
) -> None:
    """Serve a run's defended policy over openpi's websocket protocol.

    Args:
        source: A run folder; or a config, if its defense needs no fitting.
        overrides: Changes to its config, as key=value.
        defense: Its name. The first that can be served, unless given.
        attack: The attack that it was fitted on, if there are several.
        exposure: Whose λ to use, if they differ.
        host: The address to listen on. The protocol has no authentication.
        port: 0 takes a free one.
        unchecked: Send actions even if they are NaN, or the defense could not judge the frame.
    """
    from unpatch.flows.serve import serve

    wanted = {"defense": defense, "attack": attack, "exposure": exposure}
    named = {key: name for key, name in wanted.items() if name}
    serve(source, overrides, named, host, port, unchecked)
