"""Turns names on the Hugging Face hub into folders, and keeps each name at one commit."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from unpatch.errors import UnpatchError
from unpatch.policies.paths import refuse_url


class Hub:
    """Downloads from the hub, and records in `commits` which commit each name resolved to.

    Args:
        kept: The commits that the run began with, by name. These names are held to them.
    """

    def __init__(self, kept: Mapping[str, str]) -> None:
        self._kept = kept
        self.commits: dict[str, str] = {}

    def locate(self, name: Path | str, files: Sequence[str], what: str, remedy: str = "") -> Path:
        """Returns a path as it is, or downloads a hub name and returns its folder.

        A hub name may end in `@revision`, and `files` are the patterns to download. An error's
        message begins with `what` and ends with `remedy`.
        """
        refuse_url(name, what, on_hub=True)
        if isinstance(name, Path):
            if not name.exists():
                raise UnpatchError(f"{what} {name} does not exist. {remedy}".strip())
            return name
        from huggingface_hub import snapshot_download

        repository, _, revision = name.partition("@")
        revision = self.commits.get(name) or self._kept.get(name) or revision
        try:
            snapshot = snapshot_download(
                repository, revision=revision or None, allow_patterns=list(files)
            )
        except Exception as error:  # the hub's client and its transport have many kinds of error
            raise UnpatchError(
                f"{what} {name} {self._why(name, error)} {remedy}".strip()
            ) from error
        if not Path(snapshot).is_dir():
            raise UnpatchError(
                f"{what} {name} has none of the files {', '.join(files)}. {remedy}".strip()
            )
        self.commits[name] = Path(snapshot).name
        return Path(snapshot)

    def _why(self, name: str, error: Exception) -> str:
        from huggingface_hub import errors, is_offline_mode

        kept = self._kept.get(name)
        if is_offline_mode():
            copy = f"commit {kept}, which this run began with," if kept else "it"
            return (
                f"is not a folder, and {copy} is not whole in the hub's cache. HF_HUB_OFFLINE or "
                "TRANSFORMERS_OFFLINE is set, so it cannot be downloaded. Run `unpatch plan` once "
                "without that setting, on a machine that reaches the hub and shares this cache."
            )
        match error:
            case errors.GatedRepoError():
                return (
                    "is gated. Accept its terms on the Hugging Face hub, and run `hf auth login`."
                )
            case errors.RepositoryNotFoundError():
                return (
                    "is neither a folder nor a model on the Hugging Face hub. Check its spelling. "
                    "If it is private, run `hf auth login`."
                )
            case errors.RevisionNotFoundError() if kept:
                return (
                    f"no longer has the commit {kept}, which this run began with. To start again "
                    "from another, name it after an @."
                )
            case errors.RevisionNotFoundError():
                return "names a branch, tag or commit that the Hugging Face hub does not have."
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        return f"is not a folder, and could not be downloaded from the Hugging Face hub ({cause})."


def named_in(folder: Path, name: str) -> Path | str:
    """Resolves a name from a checkpoint's files to a path, perhaps in `folder`, or a hub name."""
    for path in (folder / name, Path(name).absolute()):
        if path.exists():
            return path
    is_path = name.startswith(("/", ".")) or name.partition("@")[0].count("/") > 1
    return Path(name) if is_path else name
