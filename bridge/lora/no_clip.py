"""What the LoRA node gives as its CLIP when it was given none."""

from typing import NoReturn

from ... import host
from ...errors import QwenBridgeError

_MESSAGE = (
    "This CLIP comes from a QwenBridge LoRA whose clip input is not connected. "
    "Connect the loader's CLIP to that input, or straight to this node."
)


class NoClip:
    """It says so when used. With None, the next node could only guess, and would blame the loader."""

    def __getattr__(self, name: str) -> NoReturn:
        # An AttributeError too, because ComfyUI probes every output, wired or not.
        raise host.UnsetAttributeQwenBridgeError(_MESSAGE)

    @property
    def tokenizer(self) -> NoReturn:
        """A CLIP's family is told by probing for this, so here the error must get through."""
        raise QwenBridgeError(_MESSAGE)
