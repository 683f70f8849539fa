"""Reads LeRobot data sets of versions 2 and 3, with pictures or videos."""

import functools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.parquet as pq

from unpatch.attacks.data_sets.demonstration import Demonstration, decoded, reading, tasks_called
from unpatch.errors import UnpatchError
from unpatch.sim.tasks import Task

INFO = "meta/info.json"
_STATE_KEYS = ("observation.state", "state")  # lerobot's and openpi's
_ROW_GROUPS_KEPT = 4


class LeRobotSet:
    """The LeRobot data set in `folder`, which holds `meta/info.json`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        with reading(folder / INFO):
            self._info = json.loads((folder / INFO).read_bytes())
            version = str(self._info.get("codebase_version"))
            self._kinds = {
                k: feature["dtype"] for k, feature in self._info.get("features", {}).items()
            }
        if not version.startswith(("v2", "v3")):
            raise UnpatchError(
                f"{folder / INFO} gives the LeRobot version {version}, and only v2 and v3 are "
                "read. Convert the data set with lerobot."
            )
        self._is_v2 = version.startswith("v2")
        self._row_group = functools.lru_cache(_ROW_GROUPS_KEPT)(_row_group)

    def demonstrations(self, tasks: Sequence[Task]) -> Iterator[Demonstration]:
        """Yields the episodes whose instruction is that of one of `tasks`."""
        meant = {number: tasks_called(text) for number, text in self._instructions().items()}
        meant = {number: named for number, named in meant.items() if set(named) & set(tasks)}
        if not meant:
            return
        keys = tuple(key for key, kind in self._kinds.items() if kind in ("image", "video"))
        state = self._state_key()
        for file in sorted(self._folder.glob("data/**/*.parquet")):
            with reading(file):
                rows = pd.read_parquet(
                    file, columns=["task_index", "episode_index", "timestamp", state]
                ).reset_index(drop=True)
                rows = rows[rows["task_index"].isin(meant)]
                for (_, number), episode in rows.groupby(
                    ["episode_index", "task_index"], sort=False
                ):
                    frame = functools.partial(self._frame, file, episode)
                    states = np.stack(episode[state].to_list())
                    yield Demonstration(
                        self._folder, meant[number], states, keys, frame, upside_down=False
                    )

    def _instructions(self) -> dict[int, str]:
        file = self._folder / "meta" / ("tasks.jsonl" if self._is_v2 else "tasks.parquet")
        with reading(file):
            table = pd.read_json(file, lines=True) if self._is_v2 else pd.read_parquet(file)
            # lerobot keeps the texts in pandas' index, and other writers in a column.
            table = table.reset_index()
            texts = table["task"] if "task" in table else table.select_dtypes("str").iloc[:, 0]
            return dict(zip(table["task_index"], map(str, texts), strict=True))

    def _state_key(self) -> str:
        if key := next((key for key in _STATE_KEYS if key in self._kinds), None):
            return key
        raise UnpatchError(
            f"{self._folder} has no robot state under {' or '.join(_STATE_KEYS)}. Its features "
            f"are {', '.join(self._kinds)}."
        )

    def _frame(self, file: Path, rows: pd.DataFrame, key: str, step: int) -> np.ndarray:
        if self._kinds[key] == "video":
            video, begins = self._video(key, int(rows["episode_index"].iloc[step]))
            seconds = begins + float(rows["timestamp"].iloc[step])
            with reading(video):
                return _video_frame(video, seconds - 0.5 / self._info["fps"])
        with reading(file):
            group, row = _place_of(file, rows.index[step])
            return decoded(self._row_group(file, key, group)[row].as_py()["bytes"])

    def _video(self, key: str, episode: int) -> tuple[Path, float]:
        """Returns the file that holds an episode, and the second at which it begins there."""
        if self._is_v2:
            with reading(self._folder / INFO):
                chunk = episode // self._info["chunks_size"]
            parts, begins = {"episode_chunk": chunk, "episode_index": episode}, 0.0
        else:
            with reading(self._folder / "meta" / "episodes"):
                entry = self._episodes.loc[episode]
                parts = {n: int(entry[f"videos/{key}/{n}"]) for n in ("chunk_index", "file_index")}
                begins = entry[f"videos/{key}/from_timestamp"]
        with reading(self._folder / INFO):
            return self._folder / self._info["video_path"].format(video_key=key, **parts), begins

    @functools.cached_property
    def _episodes(self) -> pd.DataFrame:
        tables = []
        for file in sorted(self._folder.glob("meta/episodes/**/*.parquet")):
            with reading(file):
                tables.append(pd.read_parquet(file).set_index("episode_index"))
        return pd.concat(tables)


def _place_of(file: Path, row: int) -> tuple[int, int]:
    """Returns a row's Parquet row group and its index there, so that only that group is read."""
    layout = pq.read_metadata(file)
    edges = np.cumsum([0, *(layout.row_group(n).num_rows for n in range(layout.num_row_groups))])
    group = int(edges.searchsorted(row, "right")) - 1
    return group, int(row - edges[group])


def _row_group(file: Path, key: str, group: int) -> Any:
    with pq.ParquetFile(file) as content:
        return content.read_row_group(group, [key]).column(0)


def _video_frame(file: Path, seconds: float) -> np.ndarray:
    import av

    with av.open(file) as video:
        video.seek(int(max(0, seconds) * av.time_base))
        frame = next(frame for frame in video.decode(video=0) if (frame.time or 0) >= seconds)
    return frame.to_ndarray(format="rgb24")
