"""The one exception that the pack raises on purpose."""


class QwenBridgeError(ValueError):
    """Something the user can fix. The message names the bad value and the remedy."""
