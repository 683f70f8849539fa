"""Turns what people type into the addresses of a cluster's head and nodes."""

import contextlib
import ipaddress
import os
import socket
import time
from pathlib import Path
from urllib.parse import urlsplit

from unpatch.errors import UnpatchError

HEADS_PORT = 6379
LOOPBACK = "127.0.0.1"
ROUTES = Path("/proc/net/route")
_OTHER_SERVICES = {"ray": "Ray Client's", "http": "the dashboard's", "https": "the dashboard's"}
_OTHER_PORTS = {10001: "ray", 8265: "http"}
# Every gRPC client starts with HTTP/2's preface and an empty frame of settings.
_GREETING, _SETTINGS = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0", b"\4"


def head_at(text: str, option: str = "--address") -> str:
    """Returns a head's address as HOST:PORT, with Ray's usual port if none is given."""
    try:
        url = urlsplit(text.strip() if "://" in text else f"//{text.strip()}")
        host, port = url.hostname, url.port
    except ValueError:
        host = None
    refusal = f"{option}: '{text}' is not HOST:PORT, as the head printed it."
    if not host or (host.isdecimal() and not port) or url.path.strip("/") or url.username:
        raise UnpatchError(refusal)
    host = f"[{host}]" if ":" in host else host
    if service := _OTHER_SERVICES.get(url.scheme or _OTHER_PORTS.get(port or 0, "")):
        raise UnpatchError(
            f"{refusal} It is {service} address. Run unpatch on one of the cluster's nodes, and "
            f"give the head's own, usually {host}:{HEADS_PORT}."
        )
    if url.scheme:
        raise UnpatchError(refusal)
    return f"{host}:{port or HEADS_PORT}"


def await_head(address: str, seconds: float = 0.0) -> str:
    """Waits for a head to answer, and returns this machine's address on that connection.

    It refuses a wrong address quickly, where Ray would retry for minutes.
    """
    deadline = time.monotonic() + seconds
    while True:
        try:
            connection = socket.create_connection(_split(address), timeout=10)
            break
        except (OSError, UnicodeError) as error:
            if time.monotonic() > deadline:
                raise UnpatchError(f"No cluster answers at {address} ({error}).") from error
            time.sleep(1)
    with connection, contextlib.suppress(OSError):
        # Over TLS, a head does not answer a greeting in plain text.
        if os.environ.get("RAY_USE_TLS", "0").lower() in ("1", "true") or _speaks_grpc(connection):
            return connection.getsockname()[0]
    raise UnpatchError(f"What listens at {address} is not a Ray head. Give the address it printed.")


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(socket.getaddrinfo(*_split(address))[0][4][0]).is_loopback


def own_address(host: str) -> str:
    """Returns the address at which other machines reach this one.

    That is a loopback address only if `host` asks for one explicitly, because Debian and Ubuntu
    resolve a machine's own name to 127.0.1.1.
    """
    try:
        address = ipaddress.ip_address(socket.gethostbyname(host))
    except (OSError, UnicodeError) as error:
        raise UnpatchError(f"--host: '{host}' has no IPv4 address ({error}).") from error
    is_explicit = host in ("localhost", str(address))
    if address.is_unspecified or (address.is_loopback and not is_explicit):
        return _routable(host)
    return str(address)


def check_free(address: str, port: int) -> None:
    """Raises unless this machine can listen at the address and port."""
    try:
        socket.create_server((address, port)).close()
    except OSError as error:
        raise UnpatchError(
            f"This node cannot listen on {address}:{port} ({error}). "
            "--host must be one of this machine's addresses, and --port a free one, or 0."
        ) from error


def _speaks_grpc(connection: socket.socket) -> bool:
    connection.sendall(_GREETING)
    with connection.makefile("rb") as answer:
        return answer.read(4)[3:] == _SETTINGS


def _routable(host: str) -> str:
    """Returns the address on the default route or, without one, on the only interface."""
    import psutil

    routes = [line.split() for line in ROUTES.read_text().splitlines()[1:]]
    names = [name for name, to, *_ in routes if not int(to, 16)][:1] or {r[0] for r in routes}
    interfaces = psutil.net_if_addrs()
    found = [a.address for name in names for a in interfaces[name] if a.family == socket.AF_INET]
    if not found or len(names) > 1:
        raise UnpatchError(
            f"--host: other machines cannot reach this one as '{host}'. Give its address in the "
            "cluster's network" + (f": one of {', '.join(sorted(found))}." if found else ".")
        )
    return found[0]


def _split(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)
