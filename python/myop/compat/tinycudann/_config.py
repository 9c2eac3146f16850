"""tiny-cuda-nn's JSON settings, whose values ignore case."""

from collections.abc import Mapping
from typing import Any, TypeVar

Config = Mapping[str, Any]
T = TypeVar("T")


def choice(config: Config, key: str, default: str, known: Mapping[str, T]) -> T:
    name = str(config.get(key, default))
    for option, value in known.items():
        if option.lower() == name.lower():
            return value
    raise NotImplementedError(
        f"myop's drop-in for tinycudann has no {key} {name!r}. It has these: {', '.join(known)}."
    )


def expect(config: Config, key: str, value: object) -> None:
    choice(config, key, str(value), {str(value): None})
