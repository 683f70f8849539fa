"""The base of every attack and defense: a frozen class whose fields are its config keys."""

import annotationlib
import contextlib
import functools
import linecache
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import ConfigDict, PrivateAttr

from unpatch.errors import UnpatchError
from unpatch.fields import Name, Section, folded, not_a_truth_value
from unpatch.kernels.seeds import digest
from unpatch.methods import keys
from unpatch.methods.code import Definition, code_of
from unpatch.policies.fingerprint import fingerprint
from unpatch.policies.paths import files_in
from unpatch.policies.spec import PolicySpec


class Method(Section):
    model_config = ConfigDict(allow_inf_nan=False, defer_build=True)

    kind: ClassVar[str] = "method"
    """What a config calls the class. Unless the class sets it, that is `module:Class`."""
    noun: ClassVar[str]  # what messages call a method of this sort
    definition: ClassVar[Definition]

    name: Name | None = None
    """Its label in the tables. The default is the kind, or the name of your class."""

    _swept: dict[str, Any] = PrivateAttr(default={})

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.definition = Definition.now(cls.__module__)
        if "kind" not in vars(cls) or not cls.is_built_in():
            cls.kind = f"{cls.__module__}:{cls.__qualname__}"

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        ours = [base for base in cls.__mro__[1:] if issubclass(base, Method) and base.is_built_in()]
        for name in _annotated_in(cls) & cls.model_fields.keys():
            if ours and name not in ours[0].model_fields and hasattr(ours[0], name):
                raise TypeError(
                    f"{cls.__name__} cannot have the key '{name}', since {ours[0].__name__} uses "
                    "that name. Rename the key or, to set that attribute, drop the annotation"
                )

    def __hash__(self) -> int:
        """Pydantic's own hash would fail on a field that holds a list or a dict."""
        return hash(self.label)

    @classmethod
    def is_built_in(cls) -> bool:
        return cls.__module__.startswith("unpatch.")

    @classmethod
    @functools.cache  # it is asked at every policy call
    def overrides(cls, *names: str) -> bool:
        """Whether the class replaces any of these methods of `Attack` or `Defense`."""
        return any(sum(name in vars(base) for base in cls.__mro__) > 1 for name in names)

    @classmethod
    def unread_keys(cls) -> set[str]:
        """The inherited fields that mean nothing for this class, and that a config may not give."""
        return set()

    @classmethod
    def declared_keys(cls) -> set[str]:
        """The fields that the class adds to those of `Attack` or `Defense`, or declares anew."""
        below = (base for base in cls.__mro__ if issubclass(base, Method) and not _is_root(base))
        return {key for base in below for key in _annotated_in(base)} & cls.model_fields.keys()

    @classmethod
    def config_keys(cls) -> dict[str, Any]:
        """Pydantic's description of each key that a config may give, by the name that it uses."""
        unread = cls.unread_keys()
        return {f.alias or key: f for key, f in cls.model_fields.items() if key not in unread}

    @classmethod
    def tidied(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Gives a user's plainly typed fields the leniency and the checks that ours have."""
        fields, tidy = cls.config_keys(), {}
        for key, value in values.items():
            annotation = fields[key].annotation
            if keys.is_numeric(annotation) and isinstance(value, bool):
                try:
                    not_a_truth_value(value)
                except ValueError as error:
                    raise ValueError(f"{key}: {error}") from None
            words = [word for word in keys.choices(annotation) if folded(word) == folded(value)]
            if value is not None or keys.takes_none(annotation):  # else null means the default
                tidy[key] = words[0] if len(words) == 1 else value
        return tidy

    @classmethod
    def known_keys(cls) -> list[str]:
        return list(cls.config_keys())

    @property
    def entry_name(self) -> str:
        """The name of its entry in the config, which all values of a sweep share."""
        return self.name or (self.kind if self.is_built_in() else type(self).__name__)

    @property
    def swept(self) -> dict[str, Any]:
        """The value that it has of each key that its entry sweeps."""
        return self._swept

    @property
    def label(self) -> str:
        """Its name in the tables, such as `jpeg`, or `jpeg quality=10` in a sweep."""
        values = (f"{key}={str(value).removesuffix('.0')}" for key, value in self._swept.items())
        return " ".join([self.entry_name, *values])

    def in_sweep_of(self, names: list[str]) -> Self:
        fields = {field.alias or key: key for key, field in type(self).model_fields.items()}
        copy = self.model_copy()
        copy._swept = {name: getattr(self, fields[name]) for name in names}
        return copy

    def defaults_for(self, policy: PolicySpec) -> dict[str, Any]:
        """The defaults that a policy's `Traits.training` sets in place of the class's.

        What it sets for a base class holds unless a subclass declares that key anew.
        """
        defaults: dict[str, Any] = {}
        for base in reversed(type(self).__mro__):
            defaults = {k: v for k, v in defaults.items() if k not in _annotated_in(base)}
            defaults |= policy.training.get(vars(base).get("kind", ""), {})
        return defaults

    def for_policy(self, policy: PolicySpec) -> Self:
        """A copy in which each key that was not given has its default for this policy."""
        fields = type(self).model_fields
        given = {key for key in self.model_fields_set if getattr(self, key) is not None}
        defaults = self.defaults_for(policy).items()
        return self.model_copy(update={k: v for k, v in defaults if k in fields.keys() - given})

    def files(self) -> dict[str, Path]:
        """The files and folders that the class's own keys name, by key."""
        values = {key: getattr(self, key) for key in sorted(self.declared_keys())}
        return {key: value for key, value in values.items() if isinstance(value, Path)}

    @property
    def identity(self) -> dict[str, Any]:
        """All about the method that can change a result, as JSON. Results are keyed by it."""
        if self.is_built_in():
            return self.stored_identity()
        ours = (base for base in type(self).__mro__ if issubclass(base, Method) and _is_root(base))
        engines = next(ours).model_fields.keys() - self.declared_keys()
        settings = self.model_dump(mode="json", exclude=engines | self.files().keys())
        return {"code": self.sources_digest, "settings": settings}

    @property
    def sources_digest(self) -> str:
        """A hash of the class's code, and of the content of the files that its keys name."""
        for key, path in (files := self.files()).items():
            if not path.exists():
                raise UnpatchError(f"The {key} of '{self.label}', {path}, does not exist.")
        contents = {key: fingerprint(files_in(path)) for key, path in files.items()}
        return digest(code_of(type(self)).fingerprint, contents)

    def stored_identity(self) -> dict[str, Any]:
        """A built-in method states its identity, so that a new release keeps the stored results.

        It must change whenever the method's results do.
        """
        raise NotImplementedError


@contextlib.contextmanager
def blamed(method: Method) -> Iterator[None]:
    """Turns an error in a user's class into a message that shows their own line."""
    try:
        yield
    except UnpatchError:
        raise
    except Exception as error:
        classes = (base for base in type(method).__mro__ if issubclass(base, Method))
        packages = {base.__module__.partition(".")[0] for base in classes} - {"unpatch"}
        lines = [
            (frame.f_code.co_filename, number, frame.f_globals)
            for frame, number in traceback.walk_tb(error.__traceback__)
            if frame.f_globals.get("__name__", "").partition(".")[0] in packages
        ]
        if not lines or type(error).__name__ == "OutOfMemoryError":  # which has its own advice
            raise
        file, number, module = lines[-1]
        raise UnpatchError(
            f"The {method.noun} '{method.label}' failed: line {number} of {file} raised "
            f"{type(error).__name__}: {error}\n"
            f"    {linecache.getline(file, number, module).strip()}".rstrip()
        ) from error


def breach(method: Method, fault: str) -> UnpatchError:
    """The error for a class that does not do what its base class asks of it."""
    return UnpatchError(f"The {method.noun} '{method.label}' cannot be run: {fault}")


def _is_root(cls: type) -> bool:
    """Whether the class is `Method`, `Attack` or `Defense`."""
    return cls is Method or Method in cls.__bases__


def _annotated_in(cls: type) -> set[str]:
    return set(annotationlib.get_annotations(cls, format=annotationlib.Format.FORWARDREF))
