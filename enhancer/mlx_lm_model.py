"""An MLX-quantised chat model folder, run by mlx-lm. Imported only when one is used."""

from contextlib import closing

from comfy.model_management import throw_exception_if_processing_interrupted
from mlx_lm.generate import generate_step
from mlx_lm.utils import load_model

from ..engine.runtime import release_cache
from ..engine.token_sampler import Sampler, Sampling, as_tokens
from ..errors import QwenBridgeError
from .chat import TOP_K, TOP_P, OnToken, Request
from .llm_folder import LlmFolder


class MlxLmModel:
    def __init__(self, folder: LlmFolder) -> None:
        try:
            self._model, _ = load_model(folder.path)
        except ValueError as error:
            cause = " ".join(str(error).split())[:200]  # it may list every tensor
            raise QwenBridgeError(
                f"mlx-lm cannot load {folder.name}: {cause} Update mlx-lm, or use another model."
            ) from error

    def write(self, ids: list[int], request: Request, on_token: OnToken) -> None:
        sampler = Sampler(Sampling(request.temperature, TOP_K, TOP_P, seed=request.seed))
        steps = generate_step(
            as_tokens(ids),
            self._model,
            max_tokens=request.max_tokens,
            sampler=sampler,
            prompt_progress_callback=lambda *_: throw_exception_if_processing_interrupted(),
        )
        with closing(steps):
            for token, _ in steps:
                on_token(int(token))

    def __del__(self) -> None:
        vars(self).clear()
        release_cache()
