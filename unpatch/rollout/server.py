"""Serves a defended policy over openpi's websocket protocol."""

import http
import itertools
import threading
import time
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from websockets.exceptions import ConnectionClosed
from websockets.frames import CloseCode
from websockets.http11 import Request, Response
from websockets.sync.server import Server, ServerConnection, serve

from unpatch.episode import Call, Protection
from unpatch.kernels.seeds import derive_seed
from unpatch.policies.remote import wire
from unpatch.policies.spec import PolicySpec
from unpatch.rollout.inference import Inference


class PolicyServer:
    """Each connection has a defense's memory, and a stream of noise, to itself."""

    def __init__(
        self, spec: PolicySpec, inference: Inference, protection: Protection | None
    ) -> None:
        self._spec, self._inference, self._protection = spec, inference, protection
        self._one_at_a_time = threading.Lock()

    def listen(self, host: str, port: int) -> Server:
        return serve(
            self._converse,
            host,
            port,
            origins=[None],  # a web page in the user's browser can reach loopback too
            compression=None,
            max_size=wire.LARGEST_MESSAGE,
            ping_interval=None,
            process_request=_health,
        )

    def _converse(self, connection: ServerConnection) -> None:
        spec, memory = self._spec, None
        identity = {
            "weights": spec.weights,
            "defense": self._protection and asdict(self._protection),
        }
        try:
            connection.send(wire.pack({"unpatch": identity, "image_size": spec.image_size}))
            for number in itertools.count():
                content = connection.recv()
                started = time.monotonic()
                try:
                    call = self._call(content, number, memory)
                except (ValueError, TypeError, KeyError) as error:
                    cause = f"it lacks {error}" if isinstance(error, KeyError) else error
                    connection.send(f"unpatch cannot use this request: {cause}")
                    connection.close(CloseCode.INVALID_DATA)
                    return
                with self._one_at_a_time:
                    (reply,) = self._inference.answer([call])
                memory = reply.memory
                timing = {"infer_ms": 1000 * (time.monotonic() - started)}
                verdict = {"gate": reply.gate, "score": reply.score}
                message = {"actions": reply.actions, "defense": verdict, "server_timing": timing}
                connection.send(wire.pack(message))
        except ConnectionClosed:
            pass

    def _call(self, content: str | bytes, number: int, memory: Any) -> Call:
        request = wire.unpack(content) if isinstance(content, bytes) else None
        if not isinstance(request, Mapping):
            raise ValueError("it is not a MessagePack map")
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
            noise_seed=abs(int(request.get("noise_seed", derive_seed("served", number)))),
            protection=self._protection,
            memory=None if request.get("reset") else memory,
        )


def _frame(image: Any, key: str, size: int) -> np.ndarray:
    """Takes what openpi's server takes: channels first or last, bytes or floats up to 1."""
    image = np.asarray(image)
    if image.ndim == 3 and image.shape[0] == 3:
        image = np.moveaxis(image, 0, -1)
    if image.dtype.kind == "f" and ((image >= 0) & (image <= 1)).all():
        image = (255 * image).round().astype(np.uint8)
    if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3 or not image.size:
        raise ValueError(f"{key} is not an RGB image of uint8, or of floats from 0 to 1")
    picture = ImageOps.pad(Image.fromarray(image), (size, size), Image.Resampling.BILINEAR)
    return np.asarray(picture)


def _health(connection: ServerConnection, request: Request) -> Response | None:
    return connection.respond(http.HTTPStatus.OK, "OK\n") if request.path == "/healthz" else None
