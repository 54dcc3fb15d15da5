"""Tokens a second of the prompt enhancer on MLX, against mlx-lm on the same weights."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice

import mlx.core as mx
import numpy as np
from mlx_lm.generate import generate_step
from mlx_lm.models import qwen3

from qwenbridge.encoders.positions import text_positions
from qwenbridge.engine import text_encoder
from qwenbridge.engine.generation import generate
from qwenbridge.engine.token_sampler import Sampling

from . import jobs, synthetic
from .host import Setting
from .measure import PRECISION, clock
from .rows import Row, row, spread, verdict

ROUNDS = 5
TOKENS = 32
SHARE = 0.95
# A twelfth of the layers and of the vocabulary, so that the head keeps its share of the work. A tied head on made-up
# weights would only repeat the prompt's last token.
REAL = replace(jobs.QWEN3_4B, has_head=True)
SHALLOW = replace(REAL, decoder=replace(REAL.decoder, depth=3, vocabulary=12672))


def rows(setting: Setting) -> list[Row]:
    encoder = REAL if setting.full else SHALLOW
    decoder, path = encoder.decoder, synthetic.write(encoder, setting.folder / "encoder.safetensors")
    ours = text_encoder.Model(synthetic.loaded_weights(path, PRECISION))
    theirs = qwen3.Model(
        qwen3.ModelArgs(
            model_type="qwen3",
            hidden_size=decoder.width,
            num_hidden_layers=decoder.depth,
            intermediate_size=decoder.mlp_width,
            num_attention_heads=decoder.heads,
            num_key_value_heads=decoder.key_heads,
            head_dim=decoder.head_width,
            rms_norm_eps=decoder.eps,
            vocab_size=decoder.vocabulary,
            max_position_embeddings=40960,
            rope_theta=decoder.theta,
            tie_word_embeddings=False,
        )
    )
    theirs.load_weights(str(path)).set_dtype(getattr(mx, PRECISION))
    ids = np.arange(64)
    writers: dict[str, Callable[[], Iterator[int]]] = {
        "ours": lambda: generate(ours, ids, text_positions(ids.tolist()), 2 * TOKENS, Sampling()),
        "mlx_lm": lambda: (int(token) for token, _ in generate_step(mx.array(ids), theirs, max_tokens=2 * TOKENS)),
    }
    expected, generated = (list(islice(generator(), TOKENS)) for generator in writers.values())
    # In bfloat16, near ties among made-up logits part the two replies sooner or later.
    compared = TOKENS if PRECISION == "float32" else 1
    if generated[:compared] != expected[:compared]:
        raise RuntimeError(f"mlx-lm wrote {generated}, and we wrote {expected}.")

    rates: dict[str, list[float]] = {name: [] for name in writers}
    for _ in range(ROUNDS):
        for name, generator in writers.items():
            rates[name].append(_rate(generator()))
    figures = {f"{name}_tokens_a_second": spread(samples) for name, samples in rates.items()}
    own, other = (each["median"] for each in figures.values())
    target = f"at least {SHARE} of mlx-lm's tokens a second"
    compared_rates = {**figures, "verdict": verdict(*figures.values(), are_rates=True), "ratio": own / other}
    return [row("generation.qwen3", target, own >= SHARE * other, layers=decoder.depth, **compared_rates)]


def _rate(tokens: Iterator[int]) -> float:
    """Without the prompt, as mlx-lm reports it."""
    next(tokens)
    start = clock()
    rate = len(list(islice(tokens, TOKENS))) / (clock() - start)
    mx.synchronize()
    return rate
