"""GGUF files from the gguf package's writer, each with the float32 tensors that the package reads back from it."""

from itertools import cycle

import gguf
import numpy as np
import torch

TYPES = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS")
FLOATS = ("F32", "F16", "BF16")
# The package cannot quantise to these, so they get random codes. By type, where a block has its float16 scales.
SCALES_AT = {
    "Q2_K": (80, 84), "Q3_K": (108, 110), "Q4_K": (0, 4), "Q5_K": (0, 4), "Q6_K": (208, 210),
    "IQ4_NL": (0, 2), "IQ4_XS": (0, 2),
}  # fmt: skip


def fits(type_name, shape):
    return shape[-1] % gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_name]][0] == 0


def encoded(values, type_name):
    """As the file holds them. Random codes stand for other numbers, of the same size as `values`."""
    kind = gguf.GGMLQuantizationType[type_name]
    if type_name not in SCALES_AT:
        return gguf.quants.quantize(values, kind)
    generator = np.random.default_rng(values.ravel()[:8].view(np.uint32))
    data = generator.integers(256, size=gguf.quants.quant_shape_to_byte_shape(values.shape, kind), dtype=np.uint8)
    scales = data.reshape(-1, gguf.GGML_QUANT_SIZES[kind][1])[:, slice(*SCALES_AT[type_name])].view(np.float16)
    scales[:] = generator.uniform(0.5, 1.5, scales.shape) * generator.choice([-1, 1], scales.shape)
    scales *= values.std() / gguf.quants.dequantize(data, kind).std()
    return data


def in_turn(tensors, types=TYPES + FLOATS, vectors=False):
    """A type for each matrix: the next of `types` that its width allows."""
    turns = cycle(types)
    chosen = (name for name, each in tensors.items() if each.ndim in (2, 2 - vectors) and each.shape[-1] % 32 == 0)
    return {name: next(each for each in turns if fits(each, tensors[name].shape)) for name in chosen}


def write(path, tensors, types, architecture=None, rename=str, describe=lambda writer: None):
    """Tensors that are not in `types` are F32. Without an `architecture` there is no metadata at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer, twin = gguf.GGUFWriter(path, architecture or "none"), {}
    if architecture is None:
        writer.kv_data[0].clear()
    describe(writer)
    for name, tensor in tensors.items():
        kind = gguf.GGMLQuantizationType[types.get(name, "F32")]
        data = encoded(np.ascontiguousarray(tensor), kind.name)
        writer.add_tensor(rename(name), data, raw_dtype=kind)
        twin[name] = torch.tensor(gguf.quants.dequantize(data, kind))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return twin


def write_decoder(path, encoder, tensors, types):
    """An encoder without its tower, under the names that the package gives for llama.cpp."""
    architecture = gguf.MODEL_ARCH[{"Qwen3": "QWEN3", "Qwen3-VL": "QWEN3VL", "Qwen2.5-VL": "QWEN2VL"}[encoder.kind]]
    names = gguf.get_tensor_name_map(architecture, encoder.decoder.depth)

    def describe(writer):
        writer.add_rope_freq_base(encoder.decoder.theta)
        writer.add_layer_norm_rms_eps(encoder.decoder.eps)
        writer.add_token_list([f"word{number}" for number in range(2000)])
        writer.add_token_types([1] * 2000)
        if encoder.tower:
            writer.add_rope_dimension_sections([*encoder.decoder.rope_sections, 0])

    decoder = {name: tensor for name, tensor in tensors.items() if ".visual." not in name}
    return write(
        path,
        decoder,
        types,
        gguf.MODEL_ARCH_NAMES[architecture],
        lambda name: names.get_name(name, [".weight", ".bias"]),
        describe,
    )


def write_tower(path, encoder, tensors, types):
    """The mmproj file. llama.cpp's converter names the mergers itself, and cuts the patch kernel into two frames.

    For Qwen2.5-VL it also cuts queries, keys and values apart.
    """
    tower, kernel = encoder.tower, "model.visual.patch_embed.proj.weight"
    names, is_windowed = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, tower.depth), encoder.kind == "Qwen2.5-VL"
    mergers = {"merger.norm": "v.post_ln", "merger.linear_fc1": "mm.0", "merger.linear_fc2": "mm.2"} | {
        f"deepstack_merger_list.{rank}.{layer}": f"v.deepstack.{block}.{layer.removeprefix('linear_')}"
        for rank, block in enumerate(tower.deepstack_blocks)
        for layer in ("norm", "linear_fc1", "linear_fc2")
    }

    def rename(name):
        if name == f"{kernel}.1":
            return "v.patch_embd.weight.1"
        layer, _, ending = name.removeprefix("model.visual.").rpartition(".")
        return f"{mergers.get(layer) or names.get_name(f'visual.{layer}')}.{ending}"

    def describe(writer):
        writer.add_clip_projector_type(getattr(gguf.VisionProjectorType, "QWEN25VL" if is_windowed else "QWEN3VL"))
        writer.add_vision_head_count(tower.heads)
        if is_windowed:
            writer.add_vision_n_wa_pattern(tower.full_blocks[0] + 1)

    own = {name: tensor for name, tensor in tensors.items() if ".visual." in name}
    own[kernel], own[f"{kernel}.1"] = own[kernel].unbind(2)
    cut = {name: [name.replace("qkv", part) for part in "qkv"] for name in own if is_windowed and "qkv" in name}
    for name, parts in cut.items():
        own |= zip(parts, own.pop(name).chunk(3), strict=True)
        types = types | dict.fromkeys(parts, types.get(name, "F32"))
    twin = write(path, own, types, "clip", rename, describe)
    twin |= {name: torch.cat([twin.pop(part) for part in parts]) for name, parts in cut.items()}
    twin[kernel] = torch.stack([twin[kernel], twin.pop(f"{kernel}.1")], 2)
    return twin
