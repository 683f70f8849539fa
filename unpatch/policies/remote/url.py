"""Reads a server's address as people type it."""

import re
from urllib.parse import urlsplit

from websockets.exceptions import InvalidURI
from websockets.uri import parse_uri

KEY_VARIABLE = "UNPATCH_API_KEY"
# A tunnel or a gateway prints its address with http, and takes websockets at the same one.
_SCHEMES = {"ws": "ws", "wss": "wss", "http": "ws", "https": "wss"}
_SECRET = re.compile(r"@|[?&][^=&]*(key|token|secret|password|auth)[^=&]*=", re.IGNORECASE)
_FORM = "Write the address as ws://HOST:PORT, such as ws://127.0.0.1:8000"


def websocket_url(typed: object) -> str:
    """Returns the ws:// or wss:// form of an address.

    A bad address raises `ValueError` with the remedy. The message never repeats what was typed,
    which may hold a secret.
    """
    text = str(typed).strip()
    if _SECRET.search(text):
        raise ValueError(
            "the address holds a password or key, and the run folder would store it. Put the key "
            f"in the environment variable {KEY_VARIABLE}"
        )
    scheme, _, rest = text.partition("://") if "://" in text else ("", "", text)
    if scheme and scheme.lower() not in _SCHEMES:
        raise ValueError(f"unpatch speaks only openpi's websocket protocol. {_FORM}")
    url = f"{_SCHEMES.get(scheme.lower(), 'ws')}://{rest}"
    try:
        parse_uri(url).host.encode("idna")  # as a socket will
        port = urlsplit(url).port
    except InvalidURI, ValueError:
        raise ValueError(f"this is not a server's address. {_FORM}") from None
    # Without a scheme, nothing says whether the port is 80, 443 or openpi's 8000.
    if re.search(r"\s", rest) or port == 0 or not (scheme or port):
        raise ValueError(f"the address needs a host and a port, and no spaces. {_FORM}")
    return url
