"""Remote policies, against servers that keep state, change, or speak another dialect."""

import http
import itertools
import json
import pickle
import socket
import threading
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from servers import like_openpi, speaking, with_state

import unpatch
from unpatch.config import load_config
from unpatch.episode import Call
from unpatch.errors import UnpatchError
from unpatch.kernels import two_samples
from unpatch.policies.catalog import describe, load
from unpatch.policies.remote import connection, wire
from unpatch.policies.remote.identity import SAMPLES
from unpatch.policies.remote.url import KEY_VARIABLE, websocket_url
from unpatch.policies.spec import Use
from unpatch.rollout.inference import Inference

SIZE = 32
KEY = "made-up-key"


def steady(request, x=0.1, gripper=-1.0, chunk=10):
    """Actions that depend a little on the image."""
    shade = request["observation/image"].mean() / 1000
    return np.tile(np.float32([x, shade, 0, 0, 0, 0, gripper]), (chunk, 1))


def noisy(x, seed):
    rng = np.random.default_rng(seed)
    return lambda request: steady(request, x) + rng.normal(0, 0.05, (10, 7))


def counting():
    """Its x is a thousandth of the calls since the last reset."""
    calls = []

    def infer(request):
        if request.get("reset"):
            calls.clear()
        calls.append(None)
        return steady(request, len(calls) / 1000)

    return infer


def spec_of(url, **choices):
    return describe("remote", url=url, image_size=SIZE, **choices)


def asker(spec):
    inference = Inference(load(spec), "cpu", 1)
    frames, state = np.zeros((2, SIZE, SIZE, 3), np.uint8), np.zeros(8, np.float32)

    def ask(*turn):
        return inference.answer([Call(frames, state, "go", 0, turn=turn)])[0].actions

    return ask


def test_interleaved_episodes_each_have_their_own_state_and_a_retry_starts_afresh():
    with with_state(counting) as url:
        spec = spec_of(url)
        ask = asker(spec)
        turns = [("a", 0), ("b", 0), ("a", 1), ("a", 2), ("b", 1), ("a", 0)]
        assert [round(1000 * ask(*turn)[0, 0]) for turn in turns] == [1, 1, 2, 3, 2, 1]
        assert not spec.one_at_a_time
        with pytest.raises(ConnectionError, match="lost its connection"):
            ask("c", 4)


def test_a_server_with_one_state_for_all_gets_one_episode_at_a_time():
    with like_openpi(counting()) as url:
        spec = spec_of(url)
        assert spec.one_at_a_time
        ask = asker(spec)
        turns = [("a", 0), ("a", 1), ("b", 0)]
        assert [round(1000 * ask(*turn)[0, 0]) for turn in turns] == [1, 2, 1]
        with pytest.raises(UnpatchError, match="cannot keep two episodes apart"):
            spec_of(url, one_at_a_time=False)


@pytest.mark.parametrize("reply", [{"ok": True}, "unknown key: reset"])
def test_a_reset_may_be_acknowledged_or_refused(reply):
    with like_openpi(lambda request: reply if "reset" in request else steady(request)) as url:
        assert asker(spec_of(url))("a", 0).shape == (10, 7)


def test_a_stateless_server_keeps_the_key_that_release_0_3_gave_it():
    with like_openpi(steady) as url:
        assert spec_of(url).weights == "127f4aa05b3c4777c6cb5f6bfc94b0d3"


def test_metadata_that_name_a_connection_do_not_name_the_model():
    numbers = itertools.count()
    with like_openpi(steady, metadata=lambda: {"session": next(numbers), "model": "a"}) as url:
        assert spec_of(url).weights == spec_of(url).weights
        assert asker(spec_of(url))("a", 0).shape == (10, 7)


@pytest.mark.parametrize(
    ("change", "evidence"),
    [({"name": "b"}, "metadata differ in name"), ({"x": 0.101}, "answers a fixed observation")],
)
def test_another_server_on_the_port_is_refused_at_the_next_episode(change, evidence):
    now = {"name": "a", "x": 0.1}
    with like_openpi(lambda r: steady(r, now["x"]), metadata=lambda: {"name": now["name"]}) as url:
        spec = spec_of(url)
        ask = asker(spec)
        ask("a", 0)
        now.update(change)
        with pytest.raises(UnpatchError, match=evidence):
            ask("b", 0)
        assert spec_of(url).weights != spec.weights


def test_a_noisy_server_is_told_from_one_that_differs_by_less_than_its_noise():
    now = {"infer": noisy(0.1, 0)}
    with like_openpi(lambda request: now["infer"](request)) as url:
        spec = spec_of(url)
        resumed, ask = Use(commits=json.loads(json.dumps(spec.commits))), asker(spec)
        now["infer"] = noisy(0.1, 1)
        again = spec_of(url, use=resumed)
        assert (again.weights, again.commits) == (spec.weights, spec.commits)
        for episode in range(30):
            ask(str(episode), 0)

        now["infer"] = lambda _: "Shutting down"
        with pytest.raises(ConnectionError, match="Shutting down"):
            ask("0", 1)
        now["infer"] = noisy(0.145, 2)
        with pytest.raises(UnpatchError, match="by more than its noise"):
            ask("0", 0)
        with pytest.raises(UnpatchError, match="by more than its noise"):
            spec_of(url, use=resumed)


def test_a_run_folder_knows_its_noisy_server(tmp_path):
    now = {"infer": noisy(0.1, 0)}
    with like_openpi(lambda request: now["infer"](request)) as url:
        policy = {"kind": "remote", "url": url, "image_size": SIZE}
        config = {"policy": policy, "attacks": {"kind": "black", "size": 8}, "defenses": "none"}
        for _ in range(2):
            unpatch.run(config, tmp_path, until="attack", in_process=True)
        now["infer"] = noisy(0.2, 1)
        with pytest.raises(UnpatchError, match="not the one that this run began with"):
            unpatch.run(config, tmp_path, until="attack", in_process=True)


def test_samples_of_one_distribution_do_not_differ_whatever_its_shape():
    rng = np.random.default_rng(0)
    draws = (rng.standard_normal, rng.standard_cauchy, lambda shape: rng.random(shape) < 0.01)
    for draw in draws * 20:
        assert not two_samples.differ(*draw((2, SAMPLES, 7)))


def test_a_grippers_convention_is_named_and_converted():
    with like_openpi(lambda request: steady(request, gripper=1.0)) as url:
        with pytest.raises(UnpatchError, match=r"gripper: \{open: 1, closed: 0\}"):
            spec_of(url)
        spec = spec_of(url, gripper={"open": 1, "closed": 0})
        assert (asker(spec)("a", 0)[:, 6] == -1).all()
        assert spec.weights != spec_of(url, gripper={"open": 1, "closed": -1}).weights


def pose(request, turn):
    return np.tile([*request["observation/state"][:3], turn, 0, 0, -1], (10, 1))


def grips_from_0_to_1(request):
    return steady(request, gripper=float(request["observation/state"][6] < 0.02))


@pytest.mark.parametrize(
    ("infer", "cause"),
    [
        (lambda request: pose(request, 3.14), "absolute poses.*a turn near π"),
        (lambda request: pose(request, 0), "absolute poses.*follow the position"),
        (grips_from_0_to_1, "answered 0 at an episode's start"),
        (lambda request: steady(request, np.nan), "not finite"),
        (lambda _: np.zeros((10, 8)), r"shape \(10, 8\)"),
        (lambda _: np.zeros((0, 7)), r"shape \(0, 7\)"),
        (lambda _: {"action": np.zeros(7)}, "without the key `actions`(.|\n)*'action'"),
        (lambda _: {"error": "out of memory"}, "out of memory"),
        (lambda _: {"actions": {"x": 1}}, "not an array"),
        (lambda _: [1, 2], "with a list"),
        (lambda _: "Traceback: KeyError('state')", r"failed:\nTraceback: KeyError"),
    ],
)
def test_answers_that_libero_cannot_use_are_refused_by_their_cause(infer, cause):
    with like_openpi(infer) as url, pytest.raises(UnpatchError, match=cause):
        spec_of(url)


@pytest.mark.parametrize(
    ("actions", "chunk"), [(np.zeros(7), 1), (np.zeros((1, 4, 7)), 4), ([[0] * 7] * 3, 3)]
)
def test_one_action_a_batch_of_one_and_plain_lists_are_read(actions, chunk):
    with like_openpi(lambda _: {"actions": actions}) as url:
        assert spec_of(url).chunk == chunk


def answering(status):
    return {"process_request": lambda socket, _: socket.respond(status, "No.\n")}


@pytest.mark.parametrize(
    ("converse", "options", "cause"),
    [
        (lambda socket: socket.send('{"type": "hello"}'), {}, "speaks JSON"),
        (lambda socket: socket.send(pickle.dumps({})), {}, "not openpi's MessagePack"),
        (lambda socket: socket.recv(), {}, "sends no metadata first"),
        (lambda socket: socket.close(1011, "no GPU"), {}, "closed the connection:\n.*no GPU"),
        (None, answering(http.HTTPStatus.NOT_FOUND), "HTTP 404, and opens no websocket"),
        (None, answering(http.HTTPStatus.BAD_GATEWAY), "gateway whose server is down"),
    ],
)
def test_another_dialect_is_named(converse, options, cause, monkeypatch):
    monkeypatch.setattr(connection, "GREETING_SECONDS", 0.5)
    with speaking(converse, **options) as url, pytest.raises(UnpatchError, match=cause):
        spec_of(url)


def test_a_server_that_is_no_websockets_or_has_no_tls_is_named():
    with socket.create_server(("127.0.0.1", 0)) as listening:
        threading.Thread(target=lambda: listening.accept()[0].close(), daemon=True).start()
        with pytest.raises(UnpatchError, match="It may speak gRPC"):
            spec_of(f"127.0.0.1:{listening.getsockname()[1]}")
    with like_openpi(steady) as url, pytest.raises(UnpatchError, match="ws://"):
        spec_of(url.replace("ws", "wss"))


def test_a_busy_server_is_waited_for_and_a_silent_one_is_not_called_absent(monkeypatch):
    monkeypatch.setattr(connection, "REACH_SECONDS", 0.1)
    waits = iter([0.5])
    with like_openpi(steady, process_request=lambda *_: time.sleep(next(waits, 0))) as url:
        assert spec_of(url).chunk == 10
        waits = iter([0.5])
        monkeypatch.setattr(connection, "REPLY_SECONDS", 0.1)
        with pytest.raises(UnpatchError, match="is there, but did not answer"):
            spec_of(url)


def gateway(socket, request):
    if request.headers.get("Authorization") != f"Api-Key {KEY}":
        return socket.respond(http.HTTPStatus.UNAUTHORIZED, "A key is needed.\n")


def test_a_key_comes_from_the_environment_and_is_never_repeated(monkeypatch):
    monkeypatch.delenv(KEY_VARIABLE, raising=False)
    with like_openpi(lambda _: f"{KEY} is over its quota", process_request=gateway) as url:
        with pytest.raises(UnpatchError, match=f"wants a key.*{KEY_VARIABLE}"):
            spec_of(url)
        monkeypatch.setenv(KEY_VARIABLE, "another")
        with pytest.raises(UnpatchError, match="refuses the key"):
            spec_of(url)
        monkeypatch.setenv(KEY_VARIABLE, f"{KEY}\r\n")
        with pytest.raises(UnpatchError, match=r"\[the key\] is over its quota"):
            spec_of(url)


@pytest.mark.parametrize(
    ("typed", "url"),
    [
        ("localhost:8000", "ws://localhost:8000"),
        (" WS://127.0.0.1:8000/ ", "ws://127.0.0.1:8000/"),
        ("http://localhost:8000", "ws://localhost:8000"),
        ("https://localhost/v1/Policy?model=a", "wss://localhost/v1/Policy?model=a"),
        ("[::1]:8000", "ws://[::1]:8000"),
    ],
)
def test_an_address_is_read_as_typed(typed, url):
    assert load_config({"policy": {"kind": "remote", "url": typed}}).policy[0].url == url


@pytest.mark.parametrize(
    "typed",
    [
        8000,
        "",
        "localhost",
        ":8000",
        "ws://",
        "ws:/a:1",
        "ws://a:port",
        "ws://a:99999",
        "a..b:1",
        "ws://a b:1",
        "ws://a:0",
        "tcp://localhost:5555",
        "grpc://localhost:8080",
        "::1:8000",
    ],
)
def test_what_is_no_address_gets_the_form(typed):
    with pytest.raises(ValueError, match="ws://HOST:PORT"):
        websocket_url(typed)


@pytest.mark.parametrize("typed", [f"ws://me:{KEY}@localhost:1", f"ws://localhost:1?api_key={KEY}"])
def test_a_key_in_the_address_is_refused_without_being_shown(typed):
    with pytest.raises(UnpatchError, match=KEY_VARIABLE) as refusal:
        unpatch.plan({"policy": {"kind": "remote", "url": typed}})
    assert KEY not in str(refusal.value)


@pytest.mark.slow
def test_a_run_keeps_episodes_apart_and_whole_and_stores_no_key(tmp_path, monkeypatch):
    """The server's chunks get shorter than it first announced."""
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    connections = []

    def connect():
        connections.append(requests := [])

        def infer(request):
            requests.append(
                (not request[wire.IMAGE_KEYS["agent"]][:8, :8].any(), "reset" in request)
            )
            return steady(request, len(requests) / 1e4, chunk=10 if len(requests) < 5 else 4)

        return infer

    with with_state(connect, process_request=gateway) as url:
        policy = {"kind": "remote", "url": url, "cameras": "agent", "image_size": SIZE}
        config = {
            "policy": policy | {"render": "draft", "replan_every": 10},
            "suite": "libero_spatial",
            "tasks": 0,
            "episodes_per_task": 1,
            "attacks": {"kind": "black", "size": 8, "position": [0, 0]},
            "exposures": ["benign", "persistent"],
            "defenses": "none",
            "workers": 1,
        }
        unpatch.run(config, tmp_path)
    rows = pd.read_parquet(tmp_path / "episodes")
    assert rows.steps.tolist() == [220, 220]
    calls = [0, 10, 20, 30, *range(40, 220, 4)]
    assert [steps.tolist() for steps in rows.call_steps] == [calls, calls]
    assert sorted(requests for requests in connections if len(requests) > 4) == [
        [(patched, True)] + [(patched, False)] * (len(calls) - 1) for patched in (False, True)
    ]
    files = filter(Path.is_file, tmp_path.rglob("*"))
    assert not any(KEY.encode() in file.read_bytes() for file in files)
