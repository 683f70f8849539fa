"""Draws episodes side by side, with the defense's score and the gate, and encodes them as MP4."""

import io
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import av
import numpy as np
from matplotlib.font_manager import findfont
from PIL import Image, ImageDraw, ImageFont

SIDE, HEAD, STRIP, GAP = 384, 44, 80, 8
CONTROL_RATE, SPEED_UP, FINAL_SECONDS = 20, 2, 1.5
_INK, _PAPER, _SHADE, _SCORE, _OPEN = "#1d2127", "white", "#dddddd", "#1f77b4", "#ff7f0e"


class Clip(NamedTuple):
    """One episode of a video. Each sequence has an entry for each policy call."""

    title: str
    frames: Sequence[np.ndarray]  # (camera, size, size, 3), as the policy saw them
    patched: Sequence[bool]
    gates: Sequence[bool]
    scores: Sequence[float | None]
    threshold: float | None
    success: bool


def encode(clips: Sequence[Clip], steps_per_call: int) -> bytes:
    calls, content = max(len(clip.frames) for clip in clips), io.BytesIO()
    rate = Fraction(CONTROL_RATE * SPEED_UP, steps_per_call)
    font = ImageFont.truetype(findfont("DejaVu Sans"), 14)
    with av.open(content, "w", format="mp4") as file:
        stream = file.add_stream("libx264", rate, {"crf": "23"})
        for call in range(calls + round(FINAL_SECONDS * rate)):
            picture = np.hstack([_panel(clip, call, calls, font) for clip in clips])
            if not call:
                stream.height, stream.width = picture.shape[:2]
            file.mux(stream.encode(av.VideoFrame.from_ndarray(picture, "rgb24")))
        file.mux(stream.encode())
    return content.getvalue()


def _panel(clip: Clip, call: int, calls: int, font: ImageFont.FreeTypeFont) -> np.ndarray:
    now, ended = min(call, len(clip.frames) - 1), call >= len(clip.frames)
    bottom = HEAD + SIDE * len(clip.frames[0])
    panel = Image.new("RGB", (SIDE + GAP, bottom + STRIP), _PAPER)
    for number, frame in enumerate(clip.frames[now]):
        panel.paste(Image.fromarray(frame).resize((SIDE, SIDE)), (0, HEAD + number * SIDE))
    pen, score = ImageDraw.Draw(panel), clip.scores[now]
    state = ["" if score is None else f"score {score:.2f}", "gate open" * clip.gates[now]]
    verdict = "success" if clip.success else "failure"
    pen.text((2, 4), " ".join(clip.title.split()), _INK, font)
    pen.text((2, 23), verdict if ended else "  ".join(state).strip(), _INK, font)
    if clip.gates[now] and not ended:
        pen.rectangle((0, HEAD, SIDE - 1, bottom - 1), outline=_OPEN, width=5)

    def point(at: float, value: float) -> tuple[float, float]:
        return SIDE * at / calls, bottom + 6 + (STRIP - 20) * (1 - value)

    for at in range(now + 1):
        if clip.patched[at]:
            pen.rectangle((point(at, 1), point(at + 1, 0)), _SHADE)
        if clip.gates[at]:
            pen.rectangle((point(at, -0.06), point(at + 1, -0.16)), _OPEN)
    if clip.threshold is not None:
        pen.line((point(0, clip.threshold), point(calls, clip.threshold)), "grey")
    curve = [point(at + 0.5, s) for at, s in enumerate(clip.scores[: now + 1]) if s is not None]
    if curve:
        pen.line(curve, _SCORE, 2)
    return np.asarray(panel)
