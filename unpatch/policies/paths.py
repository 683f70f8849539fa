"""Lists a checkpoint's files, and refuses URLs and Git LFS pointers given in their place."""

import re
from collections.abc import Iterator
from pathlib import Path

from unpatch.errors import UnpatchError

_LFS_POINTER = b"version https://git-lfs"
_RUN_FOLDERS_MARK = "unpatch.json"
# One slash matches too, since a Path collapses the two slashes of a URL.
_URL = re.compile(r"([a-z][a-z0-9+]*):/+(.*)")
_HUB_PAGE = re.compile(r"(?:huggingface\.co|hf\.co)/([^/]+/[^/?#]+)(?:/(?:tree|blob)/([^/]+))?")
_DOWNLOADS = {"gs": "gcloud storage cp -r", "s3": "aws s3 cp --recursive"}


def files_in(folder: Path) -> list[Path]:
    """Lists all files that a loader can reach from `folder`, also through links.

    Run folders and bytecode are left out: they change with every run, and no loader reads them.
    """

    def walk(path: Path, above: frozenset[Path]) -> Iterator[Path]:
        if path.is_file():
            yield path
        elif path.is_dir() and path.resolve() not in above:
            for child in path.iterdir():
                if child.name != "__pycache__" and not (child / _RUN_FOLDERS_MARK).is_file():
                    yield from walk(child, above | {path.resolve()})

    return sorted(walk(folder, frozenset(folder.resolve().parents)))


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise UnpatchError(
                f"{path} is a Git LFS pointer, not the file that it stands for. Run `git lfs pull` "
                "in its repository."
            )


def refuse_url(name: Path | str, what: str, on_hub: bool = False) -> None:
    """Raises an error with a remedy if `name` is a URL.

    `what` begins the message. `on_hub` says whether a name on the Hugging Face hub would be
    accepted.
    """
    if not (url := _URL.fullmatch(str(name))):
        return
    scheme, place = url.groups()
    remedy = "Download it first, and give its path."
    if scheme in _DOWNLOADS:
        remedy = f"Download it with `{_DOWNLOADS[scheme]} {scheme}://{place} .`, and give its path."
    elif on_hub and (page := _HUB_PAGE.match(f"hf.co/{place}" if scheme == "hf" else place)):
        remedy = f"Give its name on the hub: {'@'.join(filter(None, page.groups()))}"
    raise UnpatchError(f"{what} {scheme}://{place} is a URL, which unpatch does not read. {remedy}")


def refuse_remote_target(target: Path) -> None:
    if _URL.fullmatch(str(target)):
        raise UnpatchError("The output cannot be a URL. Give a folder on this machine.")
