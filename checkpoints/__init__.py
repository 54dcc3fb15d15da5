"""What a model file is: family, dimensions and number formats, all from its header. Needs only numpy."""

from .identify import Checkpoint, open_checkpoint

__all__ = ["Checkpoint", "open_checkpoint"]
