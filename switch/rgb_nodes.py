"""The nodes that are known to fail on a picture with an alpha channel."""

import re

_NEEDS_RGB = re.compile(
    "ImageUpscaleWithModel|Canny|ImageQuantize|ImageRGBToYUV|LTXVPreprocess|SeedVR2PostProcessing"  # ComfyUI's own
    "|UltimateSDUpscale.*"
    "|(Face|Mask|SEGS)?Detailer.*|SEGSPaste"  # Impact Pack
    "|InpaintStitch.*"  # Inpaint CropAndStitch
)

# What comes out of these has three channels already.
DROPS_ALPHA = ("SplitImageWithAlpha", "ImageRemoveAlpha+")


def needs_rgb(node_type: str) -> bool:
    return _NEEDS_RGB.fullmatch(node_type) is not None
