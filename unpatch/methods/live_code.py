"""Describes a class that a script or a notebook defines, from its live objects.

It has no file of its own to hash. The description covers its functions' bytecode and every value
that they refer to, and is the same in each process that defines the class alike.
"""

import functools
import hashlib
import sys
from types import CodeType, FunctionType, ModuleType
from typing import Any

from unpatch.errors import UnpatchError


def is_importable(subject: Any) -> bool:
    """Whether another process gets this very class or function by importing its module."""
    module = sys.modules.get(subject.__module__)
    if subject.__module__ == "__main__" or not getattr(module, "__spec__", None):
        return False
    return getattr(module, subject.__qualname__, None) is subject


def described(subject: Any) -> tuple[Any, set[str]]:
    """The description as JSON, and the names of the modules that it reaches."""
    description = _Description()
    try:
        return description.of(subject), description.modules
    except TypeError as error:
        raise UnpatchError(
            f"{subject.__qualname__} refers to something that cannot be sent to another process "
            f"({error}). Create that inside the class's methods, or move the class to a file."
        ) from error


class _Description:
    def __init__(self) -> None:
        self.modules: set[str] = set()
        self._open: list[int] = []  # the values that are being described, which breaks cycles

    def of(self, value: Any) -> Any:
        if value is None or isinstance(value, bool | int | float | complex | str):
            return repr(value)
        if id(value) in self._open:
            return self._open.index(id(value))
        self._open.append(id(value))
        try:
            return self._parts(value)
        finally:
            self._open.pop()

    def _parts(self, value: Any) -> Any:
        match value:
            case bytes() | bytearray():
                return hashlib.sha256(value).hexdigest()
            case list() | tuple():
                return [self.of(item) for item in value]
            case set() | frozenset():
                return sorted(str(self.of(item)) for item in value)
            case dict():
                return self.of(list(value.items()))
            case ModuleType():
                self.modules.add(value.__name__)
                return value.__name__
            case CodeType():
                self.modules.update(value.co_names)  # some may be imported inside the function
                arguments = value.co_varnames, value.co_argcount
                return self.of([value.co_code, value.co_consts, value.co_names, arguments])
            case FunctionType() | type() if self._is_a_librarys(value):
                self.modules.add(value.__module__)
                return f"{value.__module__}:{value.__qualname__}"
            case FunctionType():
                return self._function(value)
            case type():
                members = {k: v for k, v in vars(value).items() if _is_written(k, v, value)}
                return self.of([value.__name__, value.__bases__, members])
            case property():
                return self.of(value.fget)
            case functools.cached_property():
                return self.of(value.func)
        if hasattr(type(value), "detach"):  # a tensor's own pickle holds its address
            array = value.detach().double().numpy(force=True)
            return self.of([str(value.dtype), array.shape, array.tobytes()])
        if wrapped := getattr(value, "__wrapped__", None):  # a static method, or a cached function
            return self.of(wrapped)
        recipe = value.__reduce_ex__(4)
        if isinstance(recipe, str):
            return recipe
        return self.of([*recipe[:3], *(list(items or ()) for items in recipe[3:5])])

    def _function(self, function: FunctionType) -> Any:
        names, scope = sorted(_names_in(function.__code__)), function.__globals__
        closure = [cell.cell_contents for cell in function.__closure__ or ()]
        referred = {name: scope[name] for name in names if name in scope}
        defaults = function.__defaults__, function.__kwdefaults__
        return self.of([function.__code__, defaults, closure, referred])

    @staticmethod
    def _is_a_librarys(value: Any) -> bool:
        """Whether its code is in an imported module. A closure's values are in none."""
        local = "<" in value.__qualname__ or value.__module__ in ("__main__", None)
        return not local and hasattr(sys.modules.get(value.__module__), "__spec__")


def _is_written(name: str, member: Any, cls: type) -> bool:
    """Whether the class's author wrote the member, and not Python, pydantic or unpatch."""
    if name.startswith("__"):
        is_function = isinstance(member, FunctionType) and member.__module__ == cls.__module__
        return is_function and not name.startswith("__annotate")
    return name not in ("_abc_impl", "definition", "model_post_init", "model_config")


def _names_in(code: CodeType) -> set[str]:
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*map(_names_in, inner))
