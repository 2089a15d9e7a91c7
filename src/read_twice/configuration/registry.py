"""The parts that users have registered, which a config may name."""

from typing import Any

from read_twice.support.checks import require

# By name. Each class has a `role`: the field of the config that may name it.
REGISTERED: dict[str, Any] = {}


def is_registered(name: Any, role: str) -> bool:
    return isinstance(name, str) and name in REGISTERED and REGISTERED[name].role == role


def require_part(name: Any, role: str, built_in: tuple[Any, ...] = ()) -> None:
    choices = ", ".join(map(repr, [*built_in, *(each for each in REGISTERED if is_registered(each, role))]))
    require(
        name in built_in or is_registered(name, role),
        f"`{role}` holds {name!r}; {f'choose from {choices}, or ' if choices else ''}call `read_twice.register` first.",
    )
