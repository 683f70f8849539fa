"""Small servers on loopback that speak openpi's protocol, in openpi's own encoding."""

import contextlib
import threading

import numpy as np
from openpi_client import msgpack_numpy
from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve


@contextlib.contextmanager
def running(server):
    with server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"ws://127.0.0.1:{server.socket.getsockname()[1]}"


def speaking(converse, **options):
    def quietly(connection):
        with contextlib.suppress(ConnectionClosed):
            converse(connection)

    return running(serve(quietly, "127.0.0.1", 0, max_size=None, **options))


def with_state(connect, metadata=dict, **options):
    """`connect` makes each connection's function from a request to a reply, or to its actions."""

    def converse(connection):
        infer = connect()
        connection.send(msgpack_numpy.packb(metadata()))
        for message in connection:
            reply = infer(msgpack_numpy.unpackb(message))
            reply = {"actions": reply} if isinstance(reply, np.ndarray) else reply
            connection.send(reply if isinstance(reply, str) else msgpack_numpy.packb(reply))

    return speaking(converse, **options)


def like_openpi(infer, **options):
    return with_state(lambda: infer, **options)
