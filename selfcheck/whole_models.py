"""Every model from end to end, small and seeded. The reference is the same model in float32 on MLX's CPU."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

from ..checkpoints.architecture import Architecture, Denoiser, Vae, by_block, is_block_matrix
from ..checkpoints.memory import Plan
from ..checkpoints.memory_plan import Job
from ..checkpoints.qwen import Decoder, TextEncoder, Tower
from ..checkpoints.qwen25 import DECODER, Qwen25Encoder, WindowedTower
from ..encoders.positions import patch_positions, text_positions
from ..engine import text_encoder
from ..engine.adapters import Branch, Patch, Rows
from ..engine.generation import Continuation
from ..engine.resident import Resident
from ..engine.runtime import to_numpy
from ..engine.step import Floats, Ids, Step, TokenPrompt
from ..engine.weights import Weights
from ..families import IMAGE_PAD_ID, titles
from ..models import denoiser_class, small_architectures, vae_classes
from .case import FLOAT32, IN_A_MODEL, Case, Comparison, Results, Workspace
from .seeded import generator, model_file, noise

# In tokens. Each is over 8, so that Metal takes the attention kernel of real jobs, and none fills its tiles.
_TEXT, _PICTURE, _REFERENCE = 21, (7, 9), (3, 4)
_SIGMAS = (0.5, 0.25)  # a model may round 1000 times these to bfloat16, which leaves them as they are
_WORDS = 256  # the ids in use
_RANK = 16
_VAE_PICTURE = (32, 48)
_VAE_STRIP_VALUES = 2**13  # so few that even this picture goes in strips

# As in the released models, four heads share their keys, and the tower's heads are 72 wide.
_DECODER = Decoder(128, 384, depth=2, heads=4, key_heads=1, vocabulary=_WORDS)
_TOWER = Tower(width=144, mlp_width=208, depth=2, heads=2, positions=36, deepstack_blocks=(0,))
_GENERATOR = TextEncoder(_DECODER, has_head=True)
_ENCODER = TextEncoder(replace(_DECODER, width=64, vocabulary=IMAGE_PAD_ID + 1), _TOWER)  # with the special tokens
_QWEN25 = Qwen25Encoder(
    replace(DECODER, width=64, mlp_width=384, depth=2, heads=7, key_heads=1, vocabulary=IMAGE_PAD_ID + 1),
    WindowedTower(width=160, mlp_width=212, depth=2, heads=2, window=56, full_blocks=(1,)),
)


def cases() -> Iterator[Case]:
    small = small_architectures()
    denoisers = [each for each in small if isinstance(each, Denoiser)]
    for denoiser in denoisers:
        yield Case(denoiser.family.title, partial(_against_cpu, denoiser, _denoised), IN_A_MODEL)
    yield Case("text encoder", partial(_against_cpu, _ENCODER, _encoded), IN_A_MODEL)
    yield Case("vision tower", partial(_against_cpu, _ENCODER, _encoded_with_image), IN_A_MODEL)
    yield Case("Qwen2.5-VL with an image", partial(_against_cpu, _QWEN25, _encoded_with_image), IN_A_MODEL)
    yield Case("text generation", partial(_against_cpu, _GENERATOR, _generated), IN_A_MODEL)
    for vae in (each for each in small if isinstance(each, Vae)):
        yield Case(f"VAE of {titles(vae.fits)}", partial(_against_cpu, vae, _through_vae), IN_A_MODEL, FLOAT32)
    deepest = max(denoisers, key=lambda each: len(by_block(each.shapes())))
    yield Case("LoRA and LoKr", partial(_lora, deepest), IN_A_MODEL)
    yield Case("streaming", partial(_streaming, deepest), IN_A_MODEL)


def _against_cpu(architecture: Architecture, run: Callable[[Weights], Results], workspace: Workspace) -> Comparison:
    checkpoint = model_file(architecture, workspace.folder)

    def compute(precision: str) -> Results:
        return run(workspace.weights(checkpoint, precision))

    return Comparison(compute("float32"), compute)


def _ids(count: int) -> Ids:
    return generator("ids", (count,)).integers(_WORDS, size=count)


def _step(denoiser: Denoiser, sigma: float) -> Step[Any]:
    """With a reference where the family takes any."""
    family = denoiser.family
    grids = [_PICTURE, _REFERENCE] if family.reference_rule else [_PICTURE]
    cells = family.token_side // family.latent_scale
    latent, *references = (
        noise("latent", family.latent_channels, rows * cells, columns * cells) for rows, columns in grids
    )
    text: Any = noise("text", _TEXT, denoiser.text_width)
    if family.encoder is None:
        ids = _ids(_TEXT)
        text = TokenPrompt(ids, np.concatenate([text_positions(ids.tolist()), patch_positions(grids)]))
    return Step(latent, sigma, text, tuple(references), next_sigma=sigma / 2, slots=(_TEXT // 2,) * len(references))


def _denoised(weights: Weights) -> Results:
    denoiser = weights.checkpoint.architecture
    return [to_numpy(denoiser_class(denoiser.family)(weights)(_step(denoiser, _SIGMAS[0])))]


def _encoded(weights: Weights) -> Results:
    ids, model = _ids(2 * _TEXT), text_encoder.Model(weights)
    return [to_numpy(model(ids, text_positions(ids.tolist()), layers=(1, 2), padded_length=64))]


def _encoded_with_image(weights: Weights) -> Results:
    tower = weights.checkpoint.architecture.tower
    rows, columns = (tower.merge * side for side in _REFERENCE)
    ids = np.insert(_ids(_TEXT), 3, [IMAGE_PAD_ID] * math.prod(_REFERENCE))
    images = noise("pixels", rows * columns, 3 * 2 * tower.patch**2), np.array([[1, rows, columns]])
    return [to_numpy(text_encoder.Model(weights)(ids, text_positions(ids.tolist(), [_REFERENCE]), (2,), images=images))]


def _generated(weights: Weights) -> Results:
    """The logits along a given reply. Had it been drawn, a near tie could send the two devices different ways."""
    ids, model = _ids(_TEXT), text_encoder.Model(weights)
    continuation = Continuation(model)
    logits = [to_numpy(continuation.read_prompt(model.decoder.embed(ids), text_positions(ids.tolist())))]
    for position, token in enumerate(_ids(3).tolist(), len(ids)):
        logits.append(to_numpy(continuation.read_token(mx.array([token]), position)))
    return logits


def _through_vae(weights: Weights) -> Results:
    vae, (height, width) = weights.checkpoint.architecture, _VAE_PICTURE
    encoder, decoder = (half(weights, _VAE_STRIP_VALUES) for half in vae_classes(vae.kind))
    picture = np.tanh(noise("picture", height, width, vae.pixel_channels))
    return [encoder(picture), decoder(noise("latent", height // vae.scale, width // vae.scale, vae.latent_channels))]


def _lora(denoiser: Denoiser, workspace: Workspace) -> Comparison:
    """The device adds each change beside its weight, as for a real LoRA. The reference merges the two in numpy."""
    checkpoint = model_file(denoiser, workspace.folder)
    beside, merged = {}, {}
    for name, shape in denoiser.shapes().items():
        if is_block_matrix(name, shape):
            outputs, inputs = shape
            up, down = noise(name, outputs, _RANK, spread=1 / _RANK), noise(name, _RANK, inputs, spread=inputs**-0.5)
            outer, inner = noise(name, 4, 4, spread=0.25), noise(name, outputs // 4, inputs // 4, spread=inputs**-0.5)
            beside[name] = Patch((Branch(up, down), Branch(outer, inner, kronecker=True)))
            merged[name] = Patch(rewrite=partial(_added, up @ down + np.kron(outer, inner)))

    def compute(precision: str, patches: dict[str, Patch] = beside) -> Results:
        return _denoised(replace(workspace.weights(checkpoint, precision), patches=patches))

    return Comparison(compute("float32", merged), compute)


def _added(change: Floats, weight: Floats, rows: Rows) -> Floats:
    return weight + change


def _streaming(denoiser: Denoiser, workspace: Workspace) -> Comparison:
    """Two steps, so that reading ahead goes round and writes over buffers that the device has used."""
    job, build = Job.sampling(model_file(denoiser, workspace.folder)), denoiser_class(denoiser.family)

    def velocities(model: Any) -> Results:
        return [to_numpy(model(_step(denoiser, sigma))) for sigma in _SIGMAS]

    def compute(precision: str) -> Results:
        resident = Resident(build, job, job.all_streamed(Plan(precision)), workspace.poll)
        try:
            return velocities(resident.load({}, lambda: None))
        finally:
            resident.unload()

    return Comparison(velocities(build(workspace.weights(job.checkpoint, "float32"))), compute)
