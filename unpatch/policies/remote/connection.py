"""One websocket connection to a policy server, with a message for each way that it can fail."""

import contextlib
import os
import socket
import ssl
import urllib.request
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any, Self

from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException
from websockets.sync.client import connect
from websockets.uri import parse_uri

from unpatch.errors import UnpatchError
from unpatch.policies.remote import wire
from unpatch.policies.remote.url import KEY_VARIABLE, websocket_url

REACH_SECONDS = 10
GREETING_SECONDS = 15  # for a server that is not busy
# openpi compiles its model during the first call, and does nothing else while it computes.
REPLY_SECONDS = 300
LONGEST_QUOTE = 2000
_PROTOCOL = (
    "unpatch speaks only openpi's websocket protocol: put the policy behind openpi's "
    "WebsocketPolicyServer, or name a class of your own as policy.kind."
)
_NO_HANDSHAKE = (
    "did not complete a websocket's handshake. It may speak gRPC, as lerobot's does, or ZeroMQ, or "
    f"differ from the address in ws:// and wss://. {_PROTOCOL}"
)


class ServerFault(ConnectionError):
    """The server failed or could not be reached. That may pass, so a run retries the episode."""


class ServerSilent(ServerFault):
    """The server took a request, and neither answered nor hung up."""


@dataclass(frozen=True)
class Address:
    """Where a server is.

    Args:
        url: Its ws:// or wss:// address.
        key: Its API key, or an empty string.
    """

    url: str
    # The key is sent to the workers, since their nodes may lack the environment variable.
    key: str = field(default="", repr=False)

    @classmethod
    def of(cls, url: str) -> Self:
        """Reads an address as a user typed it, and takes the key from the environment."""
        key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (key.isascii() and key.isprintable()):
            raise UnpatchError(f"{KEY_VARIABLE} must be one line of ASCII.")
        try:
            return cls(websocket_url(url), key)
        except ValueError as error:
            raise UnpatchError(f"policy.url: {error}.") from None

    @property
    def headers(self) -> dict[str, str]:
        """The HTTP headers that send the key: as openpi's client does, unless it names a scheme."""
        value = self.key if " " in self.key else f"Api-Key {self.key}"
        return {"Authorization": value} if self.key else {}


class Connection(contextlib.AbstractContextManager):
    """An open websocket to the server at `address`. `metadata` holds the server's greeting."""

    def __init__(self, address: Address) -> None:
        self._address = address
        with contextlib.ExitStack() as opening, self._explaining_errors():
            self._socket = opening.enter_context(
                connect(
                    address.url,
                    sock=opening.enter_context(self._reach()),
                    additional_headers=address.headers,
                    compression=None,
                    max_size=wire.LARGEST_MESSAGE,
                    open_timeout=REPLY_SECONDS,
                    ping_interval=None,  # a server that is computing cannot answer them
                )
            )
            greeting = self._decoded(self._greeting())
            self._open = opening.pop_all()
        self.metadata: dict[Any, Any] = greeting if isinstance(greeting, dict) else {"": greeting}

    def exchange(self, request: Mapping[str, Any]) -> Any:
        """Sends a request, and returns the decoded reply."""
        with self._explaining_errors():
            self._socket.send(wire.pack(request))
            return self._decoded(self._socket.recv(REPLY_SECONDS))

    def fault(self, what: str, quote: object = "") -> ServerFault:
        """Builds an error that says `what` the server did.

        `quote` is text from the server. It may repeat the API key, which is removed.
        """
        text = str(quote).strip()
        if self._address.key:
            text = text.replace(self._address.key.split()[-1], "[the key]")
        text = f":\n{text[-LONGEST_QUOTE:]}" if text else ""
        return ServerFault(f"The server at {self._address.url} {what}{text}")

    def close(self) -> None:
        self._open.close()

    def __exit__(self, *_: object) -> None:
        self.close()

    def _reach(self) -> socket.socket:
        """Opens the TCP connection with a short timeout, so that an absent server is told early."""
        uri = parse_uri(url := self._address.url)
        try:
            reached = socket.create_connection((uri.host, uri.port), REACH_SECONDS)
        except OSError as error:
            proxied = urllib.request.getproxies().keys() - {"no"}
            raise ServerFault(
                f"No policy server answers at {url} ({error}). Check the address, and start it."
                + " unpatch connects directly, not through your shell's proxy." * bool(proxied)
            ) from error
        reached.settimeout(None)
        return reached

    def _greeting(self) -> str | bytes:
        with contextlib.suppress(TimeoutError):
            return self._socket.recv(GREETING_SECONDS)
        # A server that answers a ping is not busy, so it is waiting for us to speak first.
        if not self._socket.ping(ack_on_close=True).wait(REPLY_SECONDS):
            raise TimeoutError
        with contextlib.suppress(TimeoutError):
            return self._socket.recv(GREETING_SECONDS / 10)
        raise self.fault(f"sends no metadata first. It may be vla-eval's. {_PROTOCOL}")

    def _decoded(self, message: str | bytes) -> Any:
        if message.lstrip()[:2] in ('{"', "{}", b'{"', b"{}"):
            raise self.fault(f"speaks JSON, not MessagePack. {_PROTOCOL} It sent", message)
        if isinstance(message, str):
            raise self.fault("failed", message)
        try:
            return wire.unpack(message)
        except (ValueError, TypeError, KeyError) as error:
            raise self.fault(f"sent what is not openpi's MessagePack. {_PROTOCOL}") from error

    @contextlib.contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        """Turns network errors into `ServerFault`s that say what to do.

        A cause that holds text from the server is not chained, since Ray prints causes.
        """
        try:
            yield
        except ServerFault:
            raise
        except InvalidStatus as error:
            raise self.fault(self._meaning(error.response.status_code)) from None
        except ConnectionClosed as error:
            if not hasattr(self, "_socket"):  # it hung up before our request was even sent
                raise self.fault(_NO_HANDSHAKE) from None
            raise self.fault("closed the connection", error.rcvd or "") from None
        except ssl.SSLCertVerificationError as error:
            raise self.fault(
                f"has a certificate that is not trusted ({error.verify_message}). "
                "Name its authority's certificate in SSL_CERT_FILE."
            ) from error
        except ssl.SSLError as error:
            raise self.fault(f"does not speak TLS ({error.reason}). Try ws://.") from error
        except TimeoutError as error:
            silent = self.fault(f"is there, but did not answer in {REPLY_SECONDS} s.")
            raise ServerSilent(*silent.args) from error
        except OSError, WebSocketException, ValueError:
            raise self.fault(_NO_HANDSHAKE) from None

    def _meaning(self, status: int) -> str:
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            if self._address.key:
                return f"refuses the key in {KEY_VARIABLE} (HTTP {status})."
            return (
                f"wants a key (HTTP {status}). Put it in the environment variable {KEY_VARIABLE}."
            )
        if status == HTTPStatus.TOO_MANY_REQUESTS or status > HTTPStatus.NOT_IMPLEMENTED:
            return f"answers HTTP {status}: it is overloaded, or is a gateway whose server is down."
        return f"answers HTTP {status}, and opens no websocket at that path. {_PROTOCOL}"
