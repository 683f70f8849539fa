"""Serves a defended policy over openpi's websocket protocol."""

import contextlib
import http
import json
import socket
import threading
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from websockets.exceptions import ConnectionClosed
from websockets.frames import CloseCode
from websockets.http11 import Request, Response
from websockets.sync.server import Server, ServerConnection, serve

from unpatch.episode import Call, FittedDefense, Reply
from unpatch.errors import UnpatchError
from unpatch.kernels.seeds import derive_seed
from unpatch.policies.remote import wire
from unpatch.policies.spec import PolicySpec
from unpatch.rollout.inference import Inference

MOST_ENLARGEMENT = 4  # of an image's side. Past it, too little of the scene is left to act on


class PolicyServer:
    """Each connection has a defense's memory, and a stream of noise, to itself."""

    def __init__(
        self,
        spec: PolicySpec,
        inference: Inference,
        defense: FittedDefense | None,
        unchecked: bool = False,
        keeps_state: bool = False,
    ) -> None:
        """With `unchecked`, actions are sent even if they are NaN or the frame was not judged."""
        self._spec, self._inference, self._defense = spec, inference, defense
        self._unchecked, self._model = unchecked, threading.Lock()
        self._keeps_state = keeps_state

    def listen(self, host: str, port: int) -> Server:
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            listening = socket.create_server((host, port), family=family)
        except OSError as error:
            raise UnpatchError(
                f"Cannot listen on {host}, port {port}: {error.strerror}. Give another --port, "
                "or one of this machine's addresses as --host."
            ) from error
        return serve(
            self._converse,
            sock=listening,
            origins=[None],  # a web page in the user's browser can reach loopback too
            compression=None,
            max_size=wire.LARGEST_MESSAGE,
            ping_interval=None,
            process_request=_health,
        )

    def _converse(self, connection: ServerConnection) -> None:
        spec, episode = self._spec, str(connection.id)
        identity = {
            "weights": spec.weights,
            "defense": self._defense and json.loads(self._defense.text),
        }
        metadata = {"unpatch": identity, "image_size": spec.image_size}
        if spec.one_at_a_time:
            metadata["one_at_a_time"] = True
        if self._keeps_state:
            metadata["keeps_state"] = True
        with contextlib.suppress(ConnectionClosed):
            connection.send(wire.pack(metadata))
            try:
                self._answer_all(connection, episode)
            except Exception as error:  # a user's class may raise anything
                connection.send(f"unpatch cannot run the policy: {error}")
                connection.close(CloseCode.INTERNAL_ERROR)
            finally:
                with self._model:
                    self._inference.forget([episode])

    def _answer_all(self, connection: ServerConnection, episode: str) -> None:
        memory, asked = None, 0
        for number, content in enumerate(connection):
            started = time.monotonic()
            try:
                request = _request(content)
                if request.get(wire.RESET_KEY):
                    memory, asked = None, 0
                    if wire.STATE_KEY not in request:  # some clients send it on its own
                        connection.send(wire.pack({}))
                        continue
                call = self._call(request, number, memory, (episode, asked))
                unchecked = self._unchecked or bool(request.get(wire.UNCHECKED_KEY))
            except (ValueError, TypeError, KeyError, OverflowError) as error:
                cause = f"it lacks {error}" if isinstance(error, KeyError) else error
                connection.send(f"unpatch cannot use this request: {cause}")
                connection.close(CloseCode.INVALID_DATA)
                return
            with self._model:
                (reply,) = self._inference.answer([call])
            asked += 1
            if not unchecked and (doubt := _doubt(reply)):
                # The connection stays open, and the defense keeps what it knew before this frame.
                connection.send(f"unpatch sends no actions: {doubt}")
                continue
            memory = reply.memory
            # One camera's score would hide that the other was not judged.
            score = None if reply.unjudged else reply.score
            verdict = {"gate": reply.gate, "score": score, "unjudged": reply.unjudged}
            timing = {"infer_ms": 1000 * (time.monotonic() - started)}
            message = {"actions": reply.actions, "defense": verdict, "server_timing": timing}
            connection.send(wire.pack(message))

    def _call(
        self, request: Mapping[str, Any], number: int, memory: Any, turn: tuple[str, int]
    ) -> Call:
        state, prompt = np.array(request[wire.STATE_KEY], np.float32), request[wire.PROMPT_KEY]
        if state.shape != (8,) or not np.isfinite(state).all():
            raise ValueError(f"{wire.STATE_KEY} is not 8 finite numbers")
        if not isinstance(prompt, str) or not prompt.strip():
            raise ValueError(f"{wire.PROMPT_KEY} is not a text")
        keys = (wire.IMAGE_KEYS[camera] for camera in self._spec.cameras)
        return Call(
            frames=np.stack([_frame(request[key], key, self._spec.image_size) for key in keys]),
            state=state,
            instruction=prompt,
            noise_seed=abs(int(request.get(wire.SEED_KEY, derive_seed("served", number)))),
            defense=self._defense,
            memory=memory,
            turn=turn,
        )


def _request(content: str | bytes) -> Mapping[str, Any]:
    request = wire.unpack(content) if isinstance(content, bytes) else None
    if not isinstance(request, Mapping):
        raise ValueError("it is not a MessagePack map")
    return request


def _doubt(reply: Reply) -> str | None:
    if not np.isfinite(reply.actions).all():
        return "the policy's actions for this observation are not finite."
    if reply.unjudged:
        return (
            "the defense cannot judge this frame, which is unlike those that it was fitted on. "
            "Check the lighting, the cameras, that images are RGB and upright, and that nothing "
            "large covers them."
        )
    return None


def _frame(image: Any, key: str, size: int) -> np.ndarray:
    """Takes what openpi's server takes: channels first or last, bytes or floats up to 1."""
    image = np.asarray(image)
    if image.ndim == 3 and image.shape[0] == 3:
        image = np.moveaxis(image, 0, -1)
    if image.dtype.kind == "f" and ((image >= 0) & (image <= 1)).all():
        image = (255 * image).round().astype(np.uint8)
    if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3 or not image.size:
        raise ValueError(f"{key} is not an RGB image of uint8, or of floats from 0 to 1")
    if MOST_ENLARGEMENT * min(image.shape[:2]) < size:
        height, width, _ = image.shape
        raise ValueError(f"{key} is {width} × {height} pixels, and the policy sees {size} × {size}")
    picture = ImageOps.pad(Image.fromarray(image), (size, size), Image.Resampling.BILINEAR)
    return np.asarray(picture)


def _health(connection: ServerConnection, request: Request) -> Response | None:
    return connection.respond(http.HTTPStatus.OK, "OK\n") if request.path == "/healthz" else None
