"""The files in one of ComfyUI's model folders: those that ComfyUI lists, and GGUF files.

ComfyUI's folders share one set of extensions, so adding GGUF's would make every stock loader offer what it cannot read.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePath

import folder_paths

from ..checkpoints import shards
from ..checkpoints.architecture import Role
from ..checkpoints.gguf_file import GGUF_SUFFIX
from ..checkpoints.llama_cpp import is_tower_file

# diffusers and mflux save a model as one folder with a subfolder for each part.
_DENOISER_PART = "transformer"
_PART_FOLDERS: dict[Role, str] = {"text encoder": "text_encoder", "VAE": "vae"}
_READ_SUFFIXES = (".safetensors", ".sft", GGUF_SUFFIX)
DENOISER_FOLDERS = ("diffusion_models", "checkpoints")
_WITHOUT_GGUF = ("loras",)
_NO_MODELS = (str(shards.EXTRAS), "._*")  # macOS puts the second beside each file on an exFAT disk


@dataclass(frozen=True)
class Listing:
    folder: str
    names: frozenset[str]
    changed: Mapping[str, float | None]  # when each directory last gained or lost a file

    def path(self, name: str) -> Path | None:
        path = name in self.names and folder_paths.get_full_path(self.folder, name)
        return Path(path) if path else None

    def parts(self, name: str) -> dict[Role, str]:
        """The text encoder and the VAE that were saved in one folder with a denoiser."""
        directory = PurePath(name).parent
        if directory.name != _DENOISER_PART or self.folder not in DENOISER_FOLDERS:
            return {}
        found = {role: self._first_files.get(directory.with_name(part)) for role, part in _PART_FOLDERS.items()}
        return {role: part for role, part in found.items() if part}

    @cached_property
    def offered(self) -> list[str]:
        """One name for each model: its first shard, and nothing that is only read along with another file."""
        read_along = {PurePath(part).parent for name in self.names for part in self.parts(name).values()}
        return [name for name in self._first_shards() if PurePath(name).parent not in read_along]

    @cached_property
    def _first_files(self) -> dict[PurePath, str]:
        """By directory."""
        readable = [name for name in self._first_shards() if name.lower().endswith(_READ_SUFFIXES)]
        return {PurePath(name).parent: name for name in reversed(readable)}

    def _first_shards(self) -> Iterator[str]:
        seen = set()
        for name in sorted(self.names):
            if (path := self.path(name)) is None or is_tower_file(path) or any(map(path.match, _NO_MODELS)):
                continue
            if (model := path.with_name(shards.set_name(path) or path.name)) not in seen:
                seen.add(model)
                yield name


_latest: dict[tuple[str, ...], Listing] = {}


def listing(folder: str) -> Listing:
    """`folder` is ComfyUI's name for it. Its directories are searched again only when one of them has changed."""
    roots = folder_paths.get_folder_paths(folder)
    known = _latest.get(key := (folder, *roots))
    if known is None or any(_changed(directory) != when for directory, when in known.changed.items()):
        changed, names = {root: _changed(root) for root in roots}, set(folder_paths.get_filename_list(folder))
        for root in roots:
            files, directories = folder_paths.recursive_search(root, excluded_dir_names=[".git"])
            changed |= directories
            if folder not in _WITHOUT_GGUF:
                names.update(folder_paths.filter_files_extensions(files, [GGUF_SUFFIX]))
        known = _latest[key] = Listing(folder, frozenset(names), changed)
    return known


def _changed(directory: str) -> float | None:
    return Path(directory).stat().st_mtime if Path(directory).is_dir() else None
