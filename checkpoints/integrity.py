"""Signs that a well-formed file is not a whole model: a renamed shard, or a download with holes."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from .architecture import is_block_matrix
from .checkpoint import Checkpoint
from .layers import is_companion
from .source import FileTensor, Source

_BLOCK = re.compile(r".*?\.\d+\.")

# A download manager makes the file at its full length first, and fills it in pieces of many megabytes.
_PROBE_SPACING = 16 * 2**20
_PROBE_BYTES = 4096
# A bias or a few dead rows may well be all zeros, so it takes a longer run to count.
_HOLE_BYTES = 2**18
_TAIL_BYTES = 2**16


def released_depth(checkpoint: Checkpoint[Any]) -> tuple[int, int | None]:
    """How many blocks it has, and how many the released model of its width has, if there is one."""
    names = (name for name in checkpoint.tensors if is_block_matrix(name, checkpoint.shape(name)))
    blocks = {block[0] for block in map(_BLOCK.match, names) if block}
    return len(blocks), checkpoint.architecture.released_depths.get(checkpoint.architecture.width)


def doubts(checkpoint: Checkpoint[Any], is_pruned: bool = False) -> Iterator[str]:
    """What may be wrong with a file, but may also be meant. `is_pruned` says that it lacks blocks on purpose."""
    if checkpoint.architecture.released_depths and not is_pruned:
        depth, released = released_depth(checkpoint)
        if released is not None and depth < released:
            yield (
                f"{checkpoint.name} has {depth} blocks, and the released model has {released}. Unless it was pruned "
                "on purpose, it is one shard of several: use the model's single file, or all shards under their "
                "own names."
            )
    source, untrained = checkpoint.source, checkpoint.architecture.may_be_zeros
    trained = {name: tensor for name, tensor in source.tensors.items() if not name.endswith(untrained)}
    yield from unfinished_download(replace(source, tensors=trained))


def unfinished_download(source: Source) -> Iterator[str]:
    """Reads a few kilobytes of each matrix, and the file's end."""
    tensors = [tensor for tensor in source.tensors.values() if tensor.nbytes]
    for path in dict.fromkeys(tensor.path for tensor in tensors):
        own = [tensor for tensor in tensors if tensor.path == path]
        last = max(own, key=lambda tensor: tensor.offset)
        tail = max(min(tensor.offset for tensor in own), last.offset + last.nbytes - _TAIL_BYTES)
        probes = [(tensor, offset, _HOLE_BYTES) for tensor in own for offset in _probe_offsets(tensor)]
        with path.open("rb", buffering=0) as file:
            for tensor, offset, length in (*probes, (last, tail, _TAIL_BYTES)):
                file.seek(offset)
                if not (file.read(_PROBE_BYTES).strip(b"\0") or file.read(length - _PROBE_BYTES).strip(b"\0")):
                    yield (
                        f"{path.name} has only zeros where {tensor.name} should be, as a download has that is not "
                        "finished. If so, the picture will be wrong: let it finish, or download the file again."
                    )
                    return


def _probe_offsets(tensor: FileTensor) -> range:
    """Away from a matrix's end, which may be padding. Scales may be padded too, and unused words' embeddings zero."""
    is_matrix = len(tensor.shape) > 1 and not is_companion(tensor.name) and "embed_tokens" not in tensor.name
    span = tensor.nbytes * 3 // 4 if is_matrix and tensor.nbytes >= 4 * _PROBE_BYTES else 0
    return range(tensor.offset + span // 2 % _PROBE_SPACING, tensor.offset + span, _PROBE_SPACING)
