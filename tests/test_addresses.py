"""Addresses as people type them. Every socket here is the test's own, on loopback."""

import socket
import threading
from types import SimpleNamespace

import psutil
import pytest

from unpatch import UnpatchError
from unpatch.actors import addresses


@pytest.mark.parametrize(
    ("text", "address"),
    [("head:7", "head:7"), (" Head ", "head:6379"), ("[::1]:7", "[::1]:7"), ("a:7/", "a:7")],
)
def test_an_address_is_read(text, address):
    assert addresses.head_at(text) == address


@pytest.mark.parametrize(
    ("text", "words"),
    [
        *((text, "not HOST:PORT") for text in ("", ":7", "6379", "a:b", "a:70000", "tcp://a:7")),
        *((text, "Ray Client's") for text in ("ray://a", "a:10001")),
        *((text, "dashboard's") for text in ("http://a:80", "a:8265")),
    ],
)
def test_what_is_no_heads_address_is_refused(text, words):
    with pytest.raises(UnpatchError, match=words):
        addresses.head_at(text)


def test_another_kind_of_server_is_told_from_none_and_keeps_its_port():
    with socket.create_server((addresses.LOOPBACK, 0)) as server:
        port = server.getsockname()[1]

        def answer():
            with server.accept()[0] as connection:
                connection.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")

        threading.Thread(target=answer).start()
        with pytest.raises(UnpatchError, match="is not a Ray head"):
            addresses.await_head(f"127.0.0.1:{port}")
        with pytest.raises(UnpatchError, match="--port a free one"):
            addresses.check_free(addresses.LOOPBACK, port)
    with pytest.raises(UnpatchError, match="No cluster answers"):
        addresses.await_head(f"127.0.0.1:{port}")


@pytest.fixture
def routes(tmp_path, monkeypatch):
    """A Debian machine called `box`, with two interfaces."""
    interfaces = {
        name: [SimpleNamespace(family=socket.AF_INET, address=address)]
        for name, address in {"ib0": "192.0.2.1", "eth0": "198.51.100.1"}.items()
    }
    names = {"box": "127.0.1.1", "localhost": "127.0.0.1"}
    monkeypatch.setattr(socket, "gethostbyname", lambda name: names.get(name, name))
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: interfaces)
    monkeypatch.setattr(addresses, "ROUTES", tmp_path / "route")
    return lambda *lines: addresses.ROUTES.write_text("\n".join(["Iface Destination", *lines]))


def test_a_name_that_resolves_to_loopback_gives_a_routable_address(routes):
    routes("ib0 000200C0", "eth0 00000000")
    assert {addresses.own_address(host) for host in ("box", "0.0.0.0")} == {"198.51.100.1"}
    assert {addresses.own_address(host) for host in ("localhost", "127.0.0.1")} == {"127.0.0.1"}
    routes("ib0 000200C0")
    assert addresses.own_address("box") == "192.0.2.1"


def test_between_two_networks_the_user_chooses(routes):
    routes("ib0 000200C0", "eth0 006433C6")
    with pytest.raises(UnpatchError, match=r"one of 192\.0\.2\.1, 198\.51\.100\.1"):
        addresses.own_address("box")
