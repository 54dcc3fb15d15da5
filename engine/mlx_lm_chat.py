"""An MLX-quantised chat model of any architecture, run by mlx-lm. That package is optional, so import this late."""

import weakref
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_lm.generate import generate_step
from mlx_lm.utils import load_model

from .runtime import release_cache
from .token_sampler import Sampler, Sampling


class Model:
    def __init__(self, folder: Path) -> None:
        # In a list, so that the weights can go before MLX's cache, into which they fall, is emptied.
        self._held = [load_model(folder)[0]]
        weakref.finalize(self, _release, self._held).atexit = False

    def generate(
        self, ids: list[int], max_tokens: int, sampling: Sampling, poll: Callable[[], None]
    ) -> Generator[int, None, None]:
        """The tokens that follow `ids`, until the caller stops asking. `poll` cancels a long prompt by raising."""
        steps = generate_step(
            mx.array(ids),
            self._held[0],
            max_tokens=max_tokens,
            sampler=Sampler(sampling),
            prompt_progress_callback=lambda *_: poll(),
        )
        try:
            yield from (int(token) for token, _ in steps)
        finally:
            steps.close()
            release_cache()


def _release(held: list[Any]) -> None:
    held.clear()
    release_cache()
