"""Checking values from a JSON file against a dataclass's annotations."""

from collections.abc import Mapping
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

from pov_prompts._utils.errors import InputError, brief


def fits(value: object, kind: Any) -> bool:
    """Whether `value` has the type `kind`: a class, a union, `list[...]` or `dict[...]`.

    An int passes as a float. A bool passes as neither.
    """
    origin, inner = get_origin(kind), get_args(kind)
    if kind is Any:
        return True
    if origin is UnionType:
        return any(fits(value, option) for option in inner)
    if origin is list:
        return isinstance(value, list) and all(fits(item, inner[0]) for item in value)
    if origin is dict:
        return isinstance(value, dict) and all(
            fits(key, inner[0]) and fits(item, inner[1]) for key, item in value.items()
        )
    if isinstance(value, bool):
        return kind is bool
    return isinstance(value, (int, float) if kind is float else kind)


def check_fields(kind: type, values: Mapping[str, object]) -> None:
    """Raise unless each of `values` names a field of the dataclass `kind`, and has its type."""
    hints = get_type_hints(kind)
    for name, value in values.items():
        if name not in hints:
            raise InputError(f"there is no setting {brief(name)!r}.")
        if not fits(value, hints[name]):
            wanted = hints[name] if get_origin(hints[name]) else hints[name].__name__
            raise InputError(f"{name} must be {wanted}, not {brief(repr(value))}.")
