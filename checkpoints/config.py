"""The few settings that shapes cannot tell: from the container, or else the model's config.json beside the file."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ..errors import QwenBridgeError

CONFIG_NAME = "config.json"


@dataclass(frozen=True)
class Section:
    """A setting that is missing or null takes its default. A number may be in quotes."""

    values: Mapping[str, Any]
    title: str

    def within(self, *names: str) -> "Section":
        """This section, with the first of these inner ones laid over it."""
        inner: Any = next((self.values[name] for name in names if self.values.get(name)), {})
        return Section(
            {**self.values, **self._checked(names[0], inner, isinstance(inner, dict), "an object")}, self.title
        )

    def number(self, name: str, default: float) -> float:
        if (value := self.values.get(name)) is None:
            return default
        self._checked(name, value, 0 < _as_number(value) < math.inf, "a number above 0")
        return _as_number(value)

    def count(self, name: str, default: int) -> int:
        number = self.number(name, default)
        return int(self._checked(name, number, number == int(number), "a whole number"))

    def counts(self, name: str, default: tuple[int, ...], length: int | None = None) -> tuple[int, ...]:
        if (values := self.values.get(name)) is None:
            return default
        numbers = [_as_number(value) for value in values] if isinstance(values, list) else []
        fits = isinstance(values, list) and length in (None, len(numbers))
        fits &= all(number >= 0 and number.is_integer() for number in numbers)
        self._checked(name, values, fits, f"a list of {f'{length} ' if length else ''}whole numbers")
        return tuple(map(int, numbers))

    def _checked(self, name: str, value: Any, is_right: bool, wanted: str) -> Any:
        if not is_right:
            raise QwenBridgeError(f"In {self.title}, {name} is {value!r}. Make it {wanted}, or remove that file.")
        return value


@dataclass(frozen=True)
class Config:
    """It is read only if a model asks, since model folders hold many files and it may be for another."""

    model_file: Path
    own: Mapping[str, Any] = field(default_factory=dict)  # the container's, which goes before any config.json
    kind: str = "qwen3_vl"  # what a config.json must call its model: transformers' type, or diffusers' class

    def of(self, kind: str) -> "Config":
        return replace(self, kind=kind)

    @property
    def path(self) -> Path:
        return self.model_file.with_name(CONFIG_NAME)

    def section(self, name: str, width: int) -> Section:
        """Empty if the config is for a model of another width."""
        title = self.model_file.name if self.own else f"the config.json beside {self.model_file.name}"
        values = self.values.get(name)
        section = Section(values if isinstance(values, dict) else {}, title)
        return section if section.count("hidden_size", width) == width else Section({}, title)

    @cached_property
    def values(self) -> Mapping[str, Any]:
        if self.own:
            return self.own
        try:
            config = json.loads(self.path.read_bytes()) if self.path.is_file() else {}
        except (ValueError, RecursionError) as error:
            raise QwenBridgeError(
                f"The config.json beside {self.model_file.name} is no JSON ({error}). Remove it."
            ) from None
        is_its = isinstance(config, dict) and self.kind in (config.get("model_type"), config.get("_class_name"))
        return config if is_its else {}


def _as_number(value: Any) -> float:
    """NaN for what is none."""
    try:
        return math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan
