"""The `qwenbridge` command."""

import argparse
import io
import logging
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from tokenizers.decoders import DecodeStream

from . import notices
from .bridge import machine
from .bridge.on_mlx import metal_errors
from .checkpoints.architecture import Denoiser, Vae
from .checkpoints.checkpoint import Checkpoint
from .checkpoints.integrity import doubts
from .checkpoints.memory import QUANTIZE_BITS, Plan, decoding_bytes, gigabytes, weight_bytes
from .checkpoints.memory_plan import usual_work
from .checkpoints.shards import plain_stem, set_name
from .encoders.prompt import PromptTokenizer
from .errors import QwenBridgeError
from .families import FAMILIES
from .models import all_recipes, open_file
from .sampling.recipes import variant_metadata

PACK = Path(__file__).resolve().parent
# What a git install and a Registry install call the folder.
FOLDER_NAMES = ("ComfyUI-QwenBridge", "qwenbridge")


def link(comfyui: Path) -> None:
    """make a ComfyUI load this copy of the pack"""
    custom_nodes = comfyui / "custom_nodes"
    if not custom_nodes.is_dir():
        raise QwenBridgeError(f"{comfyui} has no custom_nodes folder. Give ComfyUI's own folder, which holds one.")
    places = [custom_nodes / name for name in FOLDER_NAMES]
    places += [script.parent.parent for script in custom_nodes.glob("*/web/qwenbridge.js")]  # under any other name
    for place in places:
        if place.exists() and not place.is_symlink() and place.suffix != ".disabled":
            raise QwenBridgeError(f"{place} is already there. To use this copy instead, move that out of custom_nodes.")
    for place in filter(Path.is_symlink, places):
        place.unlink()
    places[0].symlink_to(PACK, target_is_directory=True)
    print(f"Linked {places[0]} to {PACK}. Restart ComfyUI.")


def tokens(prompt: str, family: str, raw: bool) -> None:
    """print a prompt's tokens as the model gets them"""
    tokenizer = PromptTokenizer(family)
    ids = tokenizer.encode(prompt, raw=raw).ids
    stream = DecodeStream(skip_special_tokens=False)  # a character that spans tokens shows at its last
    for token in ids:
        print(f"{token:>6}  {stream.step(tokenizer.vocabulary.tokenizer, token) or ''!r}")
    print(f"{len(ids):,} tokens for {tokenizer.family.title}")


def describe(file: Path) -> None:
    """print a model file's family, number formats and memory need"""
    components = open_file(file)
    main, *others = components
    source = components[main].source
    size = gigabytes(sum(path.stat().st_size for path in source.paths))
    print(f"{file.name} is {components[main].architecture.title}.")
    print(f"Stored as {source.container}: {size} in {', '.join(path.name for path in source.paths)}")
    for note in source.notes:
        notices.notify(note)
    _describe_weights(components[main])
    for role in others:
        print(f"\nIt also holds {components[role].architecture.title}.")
        _describe_weights(components[role])


def _describe_weights(checkpoint: Checkpoint[Any]) -> None:
    architecture = checkpoint.architecture
    for doubt in doubts(checkpoint):
        notices.warn(doubt)
    if checkpoint.tensors:
        print("Formats:", ", ".join(f"{count} x {name}" for name, count in checkpoint.formats().most_common()))
    if checkpoint.unused:
        print(f"Unused: {len(checkpoint.unused)} tensors, such as {checkpoint.unused[0]}")
    if isinstance(architecture, Vae):
        on_mlx = "MLX reads it for each use, and computes in float32."
        print(on_mlx if architecture.runs_on_mlx else "MLX does not run it.")
        return
    print("Weights in memory on MLX, in bfloat16:")
    for choice in QUANTIZE_BITS:
        print(f"  quantize={choice}  {gigabytes(weight_bytes(checkpoint, Plan(quantize=choice))):>8}")
    if isinstance(architecture, Denoiser):
        width, height = architecture.family.trained_sizes[0]
        working = sum(usual_work(architecture, Plan())) + decoding_bytes(checkpoint, Plan())
        print(f"A step at {width} x {height} takes about {gigabytes(working)} more.")


def quantize(file: Path, bits: int, output: Path | None) -> None:
    """write a smaller file of a model or text encoder, which the loaders read on MLX"""
    try:
        from .engine.quantizer import write_quantized
    except ImportError as error:
        raise QwenBridgeError(
            f"Quantising needs MLX, which does not load ({error}). Install it: pip install -U mlx"
        ) from None

    models = list(open_file(file).values())
    output = output or file.with_name(f"{plain_stem(file)}_mlx_{bits}bit.safetensors")
    if output.suffix != ".safetensors" or set_name(output):
        raise QwenBridgeError(
            f"The loaders would not list {output.name} as a whole model. "
            "Give --output a name that ends in .safetensors and is no shard's."
        )
    for doubt in (doubt for model in models for doubt in doubts(model)):
        notices.warn(doubt)
    variant = {}
    if isinstance(denoiser := models[0].architecture, Denoiser):  # so that the new file may have any name
        name = str(file.absolute())
        variant = variant_metadata(all_recipes().values(), denoiser.family, name, models[0].source.metadata)
    shown = -1

    def show(written: int, size: int) -> None:
        nonlocal shown
        if shown < (shown := 100 * written // size):
            print(f"\rWriting {output.name}: {shown}% of {gigabytes(size)}", end="\n" * (shown == 100), file=sys.stderr)

    with metal_errors.explained():
        write_quantized(models, Plan(quantize=f"{bits}bit"), output, variant, show)
    print(f"Wrote {output}. It runs on MLX only, so try it before you delete the original.")


def check(model: Path | None) -> int:
    """check that MLX computes correctly on this machine, and print a table for a bug report"""
    if obstacle := machine.mlx_obstacle():
        raise QwenBridgeError(f"The check runs on MLX. {obstacle}")
    from .selfcheck.run import run_check

    return int(not run_check(model, partial(print, flush=True)))


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="qwenbridge")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    commands = {}
    for command in (link, tokens, describe, quantize, check):
        commands[command.__name__] = subparsers.add_parser(command.__name__, help=command.__doc__)
        commands[command.__name__].set_defaults(command=command)
    commands["link"].add_argument("comfyui", type=Path, metavar="COMFYUI_DIR")
    commands["tokens"].add_argument("prompt")
    commands["tokens"].add_argument("--family", choices=FAMILIES, default=next(iter(FAMILIES)))
    commands["tokens"].add_argument("--raw", action="store_true", help="add no template, and make typed markers live")
    commands["describe"].add_argument("file", type=Path, metavar="FILE")
    commands["quantize"].add_argument("file", type=Path, metavar="FILE")
    commands["quantize"].add_argument(
        "--bits", type=int, choices=[*filter(None, QUANTIZE_BITS.values())], required=True
    )
    commands["quantize"].add_argument("--output", type=Path, metavar="NEW_FILE", help="by default, beside FILE")
    commands["check"].add_argument(
        "--model", type=Path, metavar="FILE", help="check one block of this file, in place of the seeded weights"
    )

    if isinstance(sys.stdout, io.TextIOWrapper):  # a console may lack the characters of a prompt or a file's name
        sys.stdout.reconfigure(errors="backslashreplace")
    notices.logger.addHandler(logging.NullHandler())  # or Python would print each warning a second time
    options = vars(parser.parse_args(arguments))
    try:
        with notices.collect(partial(print, file=sys.stderr)):
            return options.pop("command")(**options) or 0
    except (QwenBridgeError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
