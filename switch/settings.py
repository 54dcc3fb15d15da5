"""The switch's settings. They are the server's, not a user's, because a queued graph does not say whose it is."""

import json
import os
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

import folder_paths

from ..checkpoints.memory_plan import PRECISIONS, QUANTIZE_CHOICES
from ..errors import QwenBridgeError
from ..notices import logger

TITLE = "Run stock loaders on MLX"
VARIABLE = "QWENBRIDGE_AUTO_MLX"
CHOICES: dict[str, tuple[Any, ...]] = {
    "enabled": (False, True),
    "quantize": QUANTIZE_CHOICES,
    "precision": PRECISIONS,
    "offered": (False, True),
}


@dataclass(frozen=True)
class Settings:
    enabled: bool = False
    quantize: str = "auto"
    precision: str = "auto"
    offered: bool = False  # whether the user has been asked to turn it on

    def changed(self, changes: Any) -> "Settings":
        if not isinstance(changes, dict):
            raise QwenBridgeError(f'The settings are {changes!r}. Give a JSON object, such as {{"enabled": true}}.')
        for name, value in changes.items():
            if name not in CHOICES:
                raise QwenBridgeError(f"There is no setting {name!r}. Choose from: {', '.join(CHOICES)}.")
            if value not in CHOICES[name]:
                raise QwenBridgeError(f"{name} is {value!r}. Choose one of: {json.dumps(CHOICES[name])[1:-1]}.")
        return replace(self, **changes)


def settings_path() -> Path:
    return Path(folder_paths.get_system_user_directory("qwenbridge"), "settings.json")


def read_settings() -> Settings:
    """As saved. Entries of a later release are passed over."""
    path = settings_path()
    if not path.exists():
        return Settings()
    try:
        saved = dict(json.loads(path.read_bytes()))
        return Settings().changed({each.name: saved[each.name] for each in fields(Settings) if each.name in saved})
    except (ValueError, TypeError, OSError) as error:
        raise QwenBridgeError(f"{path} cannot be read ({error}). Delete it, or set the switch again.") from None


def _settings_or_defaults() -> Settings:
    try:
        return read_settings()
    except QwenBridgeError as error:
        logger.warning("QwenBridge: %s The defaults hold meanwhile.", error)
        return Settings()


def save_settings(changes: Any) -> None:
    settings = _settings_or_defaults().changed(changes)
    if "enabled" in changes:
        if override() is not None:
            raise QwenBridgeError(f"{VARIABLE} is set for this server. Start ComfyUI without it to use the switch.")
        settings = replace(settings, offered=changes.get("offered", True))  # whoever sets it has heard of it
    text, path = json.dumps(asdict(settings), indent=2), settings_path()
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_suffix(f".{os.getpid()}.part")
    unfinished.write_text(text, "utf-8")
    unfinished.replace(path)


def override() -> bool | None:
    """What the environment makes of the switch, if it says."""
    text = os.environ.get(VARIABLE, "").strip()
    if text not in ("", "0", "1"):
        raise QwenBridgeError(f'{VARIABLE} is {text!r}. Set it to 1 or 0, or unset it to go by "{TITLE}".')
    return text == "1" if text else None


def current_settings() -> Settings:
    """As they take effect."""
    forced = override()
    return read_settings() if forced is None else replace(_settings_or_defaults(), enabled=forced, offered=True)
