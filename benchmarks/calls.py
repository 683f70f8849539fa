"""Counts the policy calls that sharing saves in the demo's evaluation."""

import shutil
import tempfile
from pathlib import Path
from unittest import mock

import unpatch
from unpatch.config.loading import DEMO
from unpatch.rollout.inference import Inference


def main(arguments):
    tuned = arguments.folder / "demo"
    unpatch.run(DEMO, tuned, until="tune")
    answer = Inference.answer
    asked = []

    def counting(inference, calls):
        asked.append(len(calls))
        return answer(inference, calls)

    with tempfile.TemporaryDirectory() as folder, mock.patch.object(Inference, "answer", counting):
        unpatch.run(DEMO, out := shutil.copytree(tuned, Path(folder, "run")), in_process=True)
        episodes = unpatch.load_run(out).episodes().drop_duplicates("key")
    alone, shared = episodes["call_steps"].map(len).sum(), sum(asked)
    print(f"{len(episodes)} episodes: {alone} calls alone, {shared} shared; {alone / shared:.2f}×")
