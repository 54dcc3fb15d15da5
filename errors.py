"""The one exception that the pack raises on purpose, and the words that many of its messages share."""

from typing import NoReturn

TORCH_MARK = "[torch]"  # in a stock loader's title, it keeps the switch from moving that loader

# A model may come from a stock loader that the switch has moved, and that loader shows none of the pack's settings.
USE_TORCH = (
    "set the loader's engine to torch (for a stock loader, choose Keep on torch in its menu, "
    f"or add {TORCH_MARK} to its title)"
)
IN_THE_LOADER = "in the loader (for a stock loader, in Settings > QwenBridge)"


class QwenBridgeError(ValueError):
    """Something the user can fix. The message names the bad value and the remedy."""


def refuse(what: str, alternative: str = "Remove it") -> NoReturn:
    """For whatever needs torch layers. It is never ignored."""
    raise QwenBridgeError(f"{what} cannot reach a model on MLX. {alternative}, or {USE_TORCH}.")
