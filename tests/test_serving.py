"""Both ends of openpi's protocol, against openpi's own client and its own encoding."""

import contextlib
import http.client
import socket
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import psutil
import pytest
import torch
from defended import add_defense
from openpi_client import msgpack_numpy
from openpi_client.websocket_client_policy import WebsocketClientPolicy
from servers import like_openpi, running
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

import unpatch
from unpatch.attacks.recipe import Frames
from unpatch.defenses.repair import scenes
from unpatch.defenses.repair.defense import Repair
from unpatch.episode import Call
from unpatch.policies.catalog import describe, load
from unpatch.policies.remote import wire
from unpatch.policies.remote.identity import start_question
from unpatch.rollout.inference import Inference
from unpatch.rollout.server import PolicyServer

PLAIN = {"tasks": [5], "episodes_per_task": 1, "defenses": "none", "workers": 1}


def a_request(size=128):
    image = np.random.default_rng(0).integers(256, size=(size, size, 3), dtype=np.uint8)
    state = np.array([-0.1, 0.0, 0.7, 3.14, 0, 0, 0.04, -0.04])
    images = {"observation/image": image, "observation/wrist_image": image}
    return images | {"observation/state": state, "prompt": "pick up the book"}


class Counting(unpatch.Defense):
    """Scores a call by how many its episode has made."""

    def pixels(self, images, call):
        call.score = call.memory = (call.memory or 0) + 1
        return images


@pytest.fixture(scope="module")
def url(mini):
    inference = Inference(mini, "cpu", 1)
    counting = add_defense(inference, Counting())
    server = PolicyServer(describe("mini"), inference, counting, keeps_state=True)
    with running(server.listen("127.0.0.1", 0)) as url:
        yield url


def test_each_connection_has_its_own_defense_state(url):
    one, other = WebsocketClientPolicy(url), WebsocketClientPolicy(url)
    assert one.get_server_metadata()["keeps_state"]
    requests = [(one, {}), (one, {}), (other, {}), (one, {}), (one, {"reset": True})]
    replies = [client.infer(a_request() | extra) for client, extra in requests]
    assert [reply["defense"]["score"] for reply in replies] == [1, 2, 1, 3, 1]
    assert replies[0]["actions"].shape == (10, 7)
    as_floats = a_request()["observation/image"].transpose(2, 0, 1) / 255
    again = one.infer(a_request() | {"observation/image": as_floats})
    assert np.array_equal(again["actions"], replies[0]["actions"])
    assert one.infer(a_request(224))["actions"].shape == (10, 7)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"observation/state": np.zeros(7)}, "8 finite numbers"),
        ({"observation/image": np.full((8, 8, 3), 200.0)}, "RGB image"),
        ({"observation/image": np.zeros((1, 1, 3), np.uint8)}, "is 1 × 1 pixels"),
        ({"prompt": 3}, "not a text"),
        (
            {"prompt": {b"__ndarray__": 1, b"data": bytes(8), b"dtype": "O", b"shape": [1]}},
            "OBJECT",
        ),
    ],
)
def test_a_bad_request_is_explained_and_ends_only_its_connection(url, change, cause):
    with pytest.raises(RuntimeError, match=cause):
        WebsocketClientPolicy(url).infer(a_request() | change)
    assert "actions" in WebsocketClientPolicy(url).infer(a_request())


class Reaching:
    """Its actions are the square root of the hand's height."""

    model = torch.nn.Module()

    def act(self, observation, hooks):
        return observation.state[:, 2, None, None].sqrt().repeat(1, 5, 7)


START = start_question(("agent", "wrist"), 128)


@contextlib.contextmanager
def repairing(unchecked=False):
    spec = replace(describe("mini"), cameras=("agent", "wrist"))
    inference = Inference(Reaching(), "cpu", 1)
    frames = Frames(START.frames[None], START.state[None], [START.instruction])
    inference.add_artefact("fitted", scenes.fit(None, "cpu", frames))
    repair = add_defense(inference, Repair(), "fitted")
    server = PolicyServer(spec, inference, repair, unchecked, Repair.may_keep_state())
    with running(server.listen("127.0.0.1", 0)) as url:
        yield url


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"observation/image": START.frames[0, ..., ::-1]}, "cannot judge"),
        ({"observation/wrist_image": 0 * START.frames[1]}, "cannot judge"),
        ({"observation/state": -START.state}, "not finite"),
    ],
)
def test_a_doubtful_frame_gets_an_error_and_no_actions_unless_asked_for(change, cause):
    clean = dict(zip(wire.IMAGE_KEYS.values(), START.frames, strict=True))
    clean |= {wire.STATE_KEY: START.state, wire.PROMPT_KEY: START.instruction}
    with repairing() as url, repairing(unchecked=True) as careless:
        client = WebsocketClientPolicy(url)
        with pytest.raises(RuntimeError, match=f"sends no actions.*{cause}"):
            client.infer(clean | change)
        assert not client.infer(clean)["defense"]["unjudged"]
        verdict = WebsocketClientPolicy(careless).infer(clean | change)["defense"]
        assert verdict["unjudged"] == (verdict["score"] is None) == (cause == "cannot judge")


def test_an_evaluation_of_our_server_counts_its_unjudged_calls():
    with repairing() as url:
        inference = Inference(load(describe("remote", url=url)), "cpu", 1)
        calls = [Call(f, START.state, START.instruction, 0) for f in (START.frames, ~START.frames)]
        assert [reply.unjudged for reply in inference.answer(calls)] == [False, True]


def test_a_port_that_is_taken_is_named(mini):
    server = PolicyServer(describe("mini"), Inference(mini, "cpu", 1), None)
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(unpatch.UnpatchError, match=r"Address already in use.*another --port"),
    ):
        server.listen(*taken.getsockname())


def test_health_is_reported_and_web_pages_are_refused(url):
    probe = http.client.HTTPConnection(url.removeprefix("ws://"))
    probe.request("GET", "/healthz")
    assert probe.getresponse().status == 200
    with pytest.raises(InvalidStatus, match="403"), connect(url, origin="http://localhost"):
        pass


def test_a_server_is_known_by_its_answers_and_its_faults_are_told():
    def constant(value, shape=(10, 7)):
        return like_openpi(lambda request: {"actions": np.full(shape, value)})

    with constant(0.0) as first, constant(0.0) as same, constant(0.5) as other:
        keys = [describe("remote", url=url).weights for url in (first, same, other)]
        assert keys[0] == keys[1] != keys[2]
        policy = {"kind": "remote", "url": first}
        with pytest.raises(unpatch.UnpatchError, match="carries no activations"):
            unpatch.plan({"policy": policy, "attacks": "noise"})
        with pytest.raises(unpatch.UnpatchError, match="needs gradients"):
            unpatch.plan({"policy": policy, "defenses": "none"})
    faults = {
        "not .chunk, 7": constant(0, (10, 14)),
        "failed:\nOops": like_openpi(lambda _: "Oops"),
    }
    for cause, server in faults.items():
        with server as url, pytest.raises(unpatch.UnpatchError, match=cause):
            describe("remote", url=url)
    with pytest.raises(unpatch.UnpatchError, match="No policy server answers"):
        describe("remote", url=url)


def test_a_request_is_what_openpis_server_expects():
    requests = []
    with like_openpi(lambda seen: requests.append(seen) or {"actions": np.ones((5, 7))}) as url:
        assert describe("remote", url=url, cameras=("agent",)).chunk == 5
    assert requests[0].keys() == a_request().keys()
    assert requests[0]["observation/image"].shape == (224, 224, 3)
    assert (
        requests[0]["observation/image"].any() and not requests[0]["observation/wrist_image"].any()
    )
    assert wire.unpack(msgpack_numpy.packb(np.float32(2))) == np.float32(2)


@contextlib.contextmanager
def served(*arguments):
    command = [sys.executable, "-c", "from unpatch.cli import main; main()", "serve", *arguments]
    with subprocess.Popen([*command, "--port", "0"], stdout=subprocess.PIPE, text=True) as process:
        try:
            line = process.stdout.readline()
            addresses = {each.laddr.ip for each in psutil.Process(process.pid).net_connections()}
            assert addresses == {"127.0.0.1"}
            yield line.split()[-1]
        finally:
            process.terminate()


def test_a_served_policy_runs_the_same_attacked_episodes_as_a_local_one(tmp_path):
    (tmp_path / "plain.yaml").write_text("defenses: none")
    with served(tmp_path / "plain.yaml") as url:
        remote = {"kind": "remote", "url": url, "cameras": "agent", "render": "draft"}
        policies = [{"kind": "mini", "batch_size": 1}, remote]
        config = PLAIN | {"policy": policies, "attacks": "noise", "exposures": 10}
        unpatch.run(config, tmp_path / "run", in_process=True)
    local, far = pd.read_parquet(tmp_path / "run" / "episodes").itertuples()
    assert far.exposed_calls > 0
    assert np.array_equal(np.stack(local.actions), np.stack(far.actions))
