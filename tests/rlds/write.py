"""Writes the RLDS data set beside it, with the features of OpenVLA's modified_libero_rlds.

It needs tensorflow and tensorflow-datasets, which unpatch does not, so its output is kept.
"""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import tensorflow_datasets as tfds

SIZE, STEPS = 32, 3
EPISODES = {  # the first has only its instruction to name its task
    "demo.hdf5": "put both the alphabet soup and the tomato sauce in the basket",
    "KITCHEN_SCENE9_turn_on_the_stove_demo.hdf5": "turn on the stove",
}


def steps(episode, instruction):
    for step in range(STEPS):
        image = np.zeros((SIZE, SIZE, 3), np.uint8)
        image[: SIZE // 2] = 100 + 20 * step + 60 * episode
        seen = {"image": image, "wrist_image": image // 2, "joint_state": np.ones(7, np.float32)}
        seen["state"] = np.arange(8, dtype=np.float32) + 10 * step + 100 * episode
        yield {"observation": seen, "language_instruction": instruction, "is_first": step == 0}


class Sample(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")
    pkg_dir_path = Path(__file__).parent

    def _info(self):
        seen = {
            "image": tfds.features.Image(shape=(SIZE, SIZE, 3), encoding_format="jpeg"),
            "wrist_image": tfds.features.Image(shape=(SIZE, SIZE, 3), encoding_format="png"),
            "state": tfds.features.Tensor(shape=(8,), dtype=np.float32),
            "joint_state": tfds.features.Tensor(shape=(7,), dtype=np.float32),
        }
        text = tfds.features.Text()
        step = {"observation": seen, "language_instruction": text, "is_first": np.bool_}
        features = {"steps": tfds.features.Dataset(step), "episode_metadata": {"file_path": text}}
        return self.dataset_info_from_configs(features=tfds.features.FeaturesDict(features))

    def _split_generators(self, dl_manager):
        return {"train": self._generate_examples()}

    def _generate_examples(self):
        for number, (file, instruction) in enumerate(EPISODES.items()):
            origin = {"file_path": f"libero/{file}"}
            yield number, {"steps": list(steps(number, instruction)), "episode_metadata": origin}


with tempfile.TemporaryDirectory() as folder:
    Sample(data_dir=folder).download_and_prepare()
    (shard,) = Path(folder).rglob("*.tfrecord-*")
    shutil.copy(shard, Path(__file__).parent)
