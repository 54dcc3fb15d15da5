"""A chat model folder that is quantised for MLX. Imported only when one is used."""

from contextlib import closing

from comfy.model_management import throw_exception_if_processing_interrupted

from ..bridge import memory
from ..bridge.on_mlx import metal_errors
from ..engine.mlx_lm_chat import Model
from ..engine.token_sampler import Sampling
from .chat import TOP_K, TOP_P, OnToken, Request
from .llm_folder import LlmFolder


class MlxLmGenerator:
    def __init__(self, folder: LlmFolder) -> None:
        memory.make_room(folder.stored_bytes)
        with folder.loading_with("mlx-lm"), metal_errors.explained():
            self._model = Model(folder.path)

    def generate(self, ids: list[int], request: Request, on_token: OnToken) -> None:
        sampling = Sampling(request.temperature, TOP_K, TOP_P, seed=request.seed)
        poll = throw_exception_if_processing_interrupted
        with metal_errors.explained(), closing(self._model.generate(ids, request.max_tokens, sampling, poll)) as tokens:
            for token in tokens:
                on_token(token)
