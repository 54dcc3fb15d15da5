"""Which stock loaders move to MLX: a pure function of a graph and its files' headers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, NamedTuple

from ..bridge.rgb_vae import RGB, RGBA
from ..checkpoints.architecture import ControlNet, Denoiser, Role, Vae
from ..errors import TORCH_MARK
from ..families import FAMILIES, Family, titles
from ..loading.companions import encoder_fits
from ..loading.folders import NONE
from .files import ModelFile
from .graph import ApiGraph, Graph, NodeType, Use, is_link, is_node, is_well_formed, title_of
from .refused_nodes import CONTROL_NODES, REFUSED_NODES
from .rgb_nodes import DROPS_ALPHA, needs_rgb
from .settings import Settings
from .vae_users import other_user


class Loader(NamedTuple):
    role: Role
    file_input: str
    folders: tuple[str, ...]
    required: tuple[str, ...] = ()  # beside the file
    torch_options: tuple[str, ...] = ()  # inputs that mean nothing to MLX, and nothing at all when "default" or off


_GGUF_OPTIONS = ("dequant_dtype", "patch_dtype", "patch_on_device")
STOCK_LOADERS = {
    "UNETLoader": Loader("diffusion model", "unet_name", ("diffusion_models",), ("weight_dtype",), ("weight_dtype",)),
    "CheckpointLoaderSimple": Loader("diffusion model", "ckpt_name", ("checkpoints",)),
    "CLIPLoader": Loader("text encoder", "clip_name", ("text_encoders",), ("type",), ("device",)),
    "VAELoader": Loader("VAE", "vae_name", ("vae",)),
    "ModelPatchLoader": Loader("ControlNet", "name", ("model_patches",)),
    # ComfyUI-GGUF's
    "UnetLoaderGGUF": Loader("diffusion model", "unet_name", ("diffusion_models",)),
    "UnetLoaderGGUFAdvanced": Loader("diffusion model", "unet_name", ("diffusion_models",), (), _GGUF_OPTIONS),
    "CLIPLoaderGGUF": Loader("text encoder", "clip_name", ("text_encoders",), ("type",)),
}
# The pack's own stay as they are, but they tell the family of the encoder that feeds them.
_MODEL_LOADERS = {name: loader for name, loader in STOCK_LOADERS.items() if loader.role == "diffusion model"} | {
    name: Loader("diffusion model", "model_name", ("diffusion_models", "checkpoints"))
    for name in ("QwenBridgeLoader", "QwenBridgeModelLoader")
}
_CONTROL_LOADERS = dict.fromkeys(("ModelPatchLoader", "QwenBridgeControlNetLoader"), STOCK_LOADERS["ModelPatchLoader"])
_CLIP_OUTPUT, _VAE_OUTPUT = 1, 2  # of Load Checkpoint, and of QwenBridge Loader

LookUp = Callable[[str, str], ModelFile]  # from a model folder and a name in it


class Verdict(NamedTuple):
    text: str  # for the loader to show. One that moves adds its stand-in's notices
    stand_in: dict[str, Any] | None = None  # the node that takes its place
    is_warning: bool = False  # the user may well have expected it to move
    file: ModelFile | None = None


@dataclass(frozen=True)
class Decision:
    graph: Any  # the one given, where nothing moves
    verdicts: dict[str, Verdict] = field(default_factory=dict)  # by the id of each stock loader

    @property
    def moved(self) -> list[str]:
        return [node_id for node_id, verdict in self.verdicts.items() if verdict.stand_in]


def decide(nodes: Any, node_type: Callable[[str], NodeType], look_up: LookUp, settings: Settings) -> Decision:
    """`nodes` is whatever a client sent as its graph, and is never changed."""
    entries = nodes.items() if isinstance(nodes, dict) else ()
    loaders = [node_id for node_id, node in entries if is_node(node) and node["class_type"] in STOCK_LOADERS]
    if not loaders or not is_well_formed(nodes):
        return Decision(nodes, dict.fromkeys(loaders, stays("the graph has a broken node, a loose link or a loop.")))
    judge = _Judge(Graph(nodes, cache(node_type)), cache(look_up), settings)
    verdicts = {node_id: judge.verdict(node_id) for node_id in loaders}
    stand_ins: ApiGraph = {
        node_id: _replaced(nodes[node_id], verdict.stand_in)
        for node_id, verdict in verdicts.items()
        if verdict.stand_in
    }
    for node_id in stand_ins.keys() & {key for key in loaders if nodes[key]["class_type"] in _CONTROL_LOADERS}:
        stand_ins |= judge.control_stand_ins(node_id)
    return Decision(nodes | stand_ins if stand_ins else nodes, verdicts)


def stays(reason: str, is_warning: bool = True) -> Verdict:
    return Verdict(f"Stays on torch: {reason}", is_warning=is_warning)


def _replaced(node: dict[str, Any], stand_in: dict[str, Any]) -> dict[str, Any]:
    """The stock values stay among the inputs, where ComfyUI passes over them, for nodes that look up a file's name."""
    values = {name: value for name, value in node["inputs"].items() if not is_link(value)}
    return node | stand_in | {"inputs": values | stand_in["inputs"]}


class _Judge:
    def __init__(self, graph: Graph, look_up: LookUp, settings: Settings) -> None:
        self.graph, self.look_up = graph, look_up
        self.quantize, self.precision = settings.quantize, settings.precision

    def verdict(self, node_id: str) -> Verdict:
        node = self.graph.nodes[node_id]
        loader, inputs = STOCK_LOADERS[node["class_type"]], node["inputs"]
        if missing := [name for name in (loader.file_input, *loader.required) if name not in inputs]:
            return stays(f"it has no {missing[0]}.", is_warning=False)
        file = self._file(node_id, loader)
        if file.architecture is None:
            return stays(file.problem, is_warning=not file.is_foreign)
        if file.architecture.role != loader.role:
            return stays(f"{file.name} is {file.architecture.title}, not a {loader.role}.", is_warning=False)
        if TORCH_MARK in title_of(node).lower():
            return stays(f"its title has {TORCH_MARK}.", is_warning=False)._replace(file=file)
        judges = {
            "diffusion model": self._model,
            "text encoder": self._encoder,
            "VAE": self._vae,
            "ControlNet": self._controlnet,
        }
        verdict = judges[loader.role](node_id, file, file.architecture)
        options = loader.torch_options if verdict.stand_in else ()
        unused = [name for name in options if inputs.get(name, False) not in ("default", False)]
        remarks = (verdict.text, *(f"{name} has no effect on MLX." for name in unused))
        return verdict._replace(text=" ".join(filter(None, remarks)), file=file)

    def _model(self, node_id: str, file: ModelFile, model: Any) -> Verdict:
        family: Family = model.family
        uses = self._model_uses[node_id]
        reached = {use.node for use in uses}
        by_conditioning = (source for source, meets in self._refused_conditioning.items() if reached & meets)
        for refused in (*self._passed_through(uses), *by_conditioning):
            node_type, inputs = self.graph.type_of(refused), self.graph.nodes[refused]["inputs"]
            if node_type not in family.tolerated_nodes and not REFUSED_NODES[node_type].model_takes(family, inputs):
                return self._refused(refused)
        if not (linked := self.graph.linked_outputs(node_id) - {0}):
            return self._moves("QwenBridgeModelLoader", model_name=file.name, quantize=self.quantize)
        encoder, vae = file.parts.get("text encoder"), file.parts.get("VAE")
        if _CLIP_OUTPUT in linked and family.encoder is not None:
            if encoder is None or not encoder_fits(encoder, family, model.text_width):
                return stays(f"{file.name} holds no text encoder that QwenBridge runs for {family.title}.")
            if node := self._refused_by_encoder(node_id, family):
                return self._refused(node)
        if _VAE_OUTPUT in linked and family.vae_kind is not None and not (isinstance(vae, Vae) and vae.fits(family)):
            return stays(f"{file.name} holds no VAE that QwenBridge runs for {family.title}.")
        if isinstance(vae, Vae) and (verdict := self._kept_for_video(node_id, vae)):
            return verdict
        files = {"model_name": file.name, "text_encoder_name": NONE, "vae_name": NONE}
        return self._moves_with_vae(node_id, [family], "QwenBridgeLoader", **files, quantize=self.quantize)

    def _encoder(self, node_id: str, file: ModelFile, encoder: Any) -> Verdict:
        reached = {use.node for use in self.graph.follow(node_id, ("CLIP", "CONDITIONING"))}
        fed = [self._models[key] for key, uses in self._model_uses.items() if any(use.node in reached for use in uses)]
        if foreign := next((each for each in fed if each.is_foreign), None):
            return stays(f"it feeds another model. {foreign.problem}", is_warning=False)

        clip_type = self.graph.nodes[node_id]["inputs"]["type"]
        widths = {model.family: model.text_width for each in fed if isinstance(model := each.architecture, Denoiser)}
        by_type = [family for family in widths or FAMILIES.values() if family.clip_type == clip_type]
        by_type.sort(key=lambda family: not encoder_fits(encoder, family, widths.get(family)))  # two may share a type
        family = next(iter(widths if len(widths) == 1 else by_type), None)
        if family is None:
            return stays("neither the model that it feeds nor its type tells one of QwenBridge's families.", False)
        if not encoder_fits(encoder, family, widths.get(family)):
            reason = f"{file.name} is {encoder.title}, which QwenBridge does not run for this {family.title} model."
            return stays(reason, is_warning=bool(widths))
        if refused := self._refused_by_encoder(node_id, family):
            return self._refused(refused)
        inputs = {"text_encoder_name": file.name, "family": family.name, "quantize": self.quantize}
        return self._moves("QwenBridgeTextEncoderLoader", **inputs)

    def _vae(self, node_id: str, file: ModelFile, vae: Any) -> Verdict:
        if not (families := vae.families):
            return stays(f"{file.name} is {vae.title}.", is_warning=False)
        # A workflow of another model that shares this VAE is left as it is.
        if vae.is_shared and not self._models_of(vae):
            return stays(f"no {titles(vae.fits, 'or')} model is loaded here.", is_warning=False)
        if verdict := self._kept_for_video(node_id, vae):
            return verdict
        return self._moves_with_vae(node_id, families, "QwenBridgeVaeLoader", vae_name=file.name)

    def _controlnet(self, node_id: str, file: ModelFile, control: Any) -> Verdict:
        """Our loader serves either engine, so it takes over as soon as one model on MLX needs it."""
        users = {use.node for use in self.graph.follow(node_id, ("MODEL_PATCH",), CONTROL_NODES)}
        steered = (key for key, uses in self._model_uses.items() if any(use.node in users for use in uses))
        if not any(self.graph.type_of(key) not in STOCK_LOADERS or self.verdict(key).stand_in for key in steered):
            return stays("the model that it steers does.", is_warning=False)
        return Verdict("", {"class_type": "QwenBridgeControlNetLoader", "inputs": {"name": file.name}})

    def control_stand_ins(self, loader: str) -> ApiGraph:
        """Our node for the stock ones, where only a newer ComfyUI's know the ControlNet, and only from their loader."""
        control: Any = self._controls[loader].architecture
        users = () if control.family.control.stock_patch else self.graph.follow(loader, ("MODEL_PATCH",), CONTROL_NODES)
        return {
            key: self.graph.nodes[key]
            | {
                "class_type": "QwenBridgeControlNet",
                "inputs": {
                    name.removeprefix("control_"): value for name, value in self.graph.nodes[key]["inputs"].items()
                },
            }
            for key, _ in users
            if self.graph.type_of(key) in CONTROL_NODES
        }

    @cached_property
    def _controls(self) -> dict[str, ModelFile]:
        """The file of each loader of a model patch."""
        return self._files_of(_CONTROL_LOADERS)

    @cached_property
    def _nodes_that_steer(self) -> set[str]:
        """Those whose every model patch is a ControlNet that runs on MLX, from a loader that is not kept on torch."""
        verdicts: dict[bool, set[str]] = {True: set(), False: set()}
        for key, file in self._controls.items():
            runs = (
                isinstance(file.architecture, ControlNet) and TORCH_MARK not in title_of(self.graph.nodes[key]).lower()
            )
            verdicts[runs] |= {use.node for use in self.graph.follow(key, ("MODEL_PATCH",), CONTROL_NODES)}
        return {key for key in verdicts[True] - verdicts[False] if self.graph.type_of(key) in CONTROL_NODES}

    def _kept_for_video(self, node_id: str, vae: Vae) -> Verdict | None:
        """Our loaders' VAE would take a video's frames for a batch, so it must be known to get none."""
        if not vae.has_frames or (user := other_user(self.graph, node_id, self._models_of(vae))) is None:
            return None
        reason = f"{self._named(user)} does not use this VAE for {titles(vae.fits, 'or')} alone, so it may need video."
        return stays(reason, is_warning=False)

    def _models_of(self, vae: Vae) -> list[str]:
        """The loaders of the models that decode with it."""
        families = {key: getattr(file.architecture, "family", None) for key, file in self._models.items()}
        return [key for key, family in families.items() if family in vae.families]

    def _moves_with_vae(self, node_id: str, families: Sequence[Family], node_type: str, **inputs: str) -> Verdict:
        reader = self._rgb_reader(node_id) if any(family.vae_has_alpha for family in families) else None
        verdict = self._moves(node_type, **inputs, vae_channels=RGBA if reader is None else RGB)
        return verdict._replace(text=f"Decodes to RGB over white, which {self._named(reader)} needs." if reader else "")

    def _moves(self, node_type: str, **inputs: str) -> Verdict:
        stand_in = {"class_type": node_type, "inputs": inputs | {"engine": "mlx", "precision": self.precision}}
        return Verdict("", stand_in)

    def _refused(self, node_id: str) -> Verdict:
        return stays(f"{self._named(node_id)} cannot reach a model on MLX.")

    def _named(self, node_id: str) -> str:
        return f"{self.graph.type_of(node_id)} (node {node_id})"

    def _file(self, node_id: str, loader: Loader) -> ModelFile:
        name = self.graph.nodes[node_id]["inputs"].get(loader.file_input)
        if not isinstance(name, str):
            return ModelFile(
                "", problem=f"{loader.file_input} {'arrives by a link' if is_link(name) else 'is no name'}."
            )
        files = [self.look_up(folder, name) for folder in loader.folders]
        return next((file for file in files if file.architecture), files[0])

    @cached_property
    def _models(self) -> dict[str, ModelFile]:
        """The file of each loader of a diffusion model."""
        return self._files_of(_MODEL_LOADERS)

    def _files_of(self, kinds: dict[str, Loader]) -> dict[str, ModelFile]:
        loaders = {node_id: kinds.get(self.graph.type_of(node_id)) for node_id in self.graph.nodes}
        return {node_id: self._file(node_id, loader) for node_id, loader in loaders.items() if loader}

    @cached_property
    def _model_uses(self) -> dict[str, list[Use]]:
        return {node_id: self.graph.follow(node_id, ("MODEL",)) for node_id in self._models}

    @cached_property
    def _refused_conditioning(self) -> dict[str, set[str]]:
        """For each node that makes conditioning or hooks which MLX refuses, the nodes that those reach."""
        return {
            node_id: {use.node for use in self.graph.follow(node_id, ("CLIP", "CONDITIONING"))}
            for node_id in self.graph.running
            if self._is_refused(node_id) and REFUSED_NODES[self.graph.type_of(node_id)].by_conditioning
        }

    def _passed_through(self, uses: Sequence[Use]) -> Iterator[str]:
        """The refused nodes among a model's or an encoder's uses."""
        for node_id, name in uses:
            if self._is_refused(node_id) and name in (REFUSED_NODES[self.graph.type_of(node_id)].inputs or (name,)):
                yield node_id

    def _refused_by_encoder(self, node_id: str, family: Family) -> str | None:
        refused = self._passed_through(self.graph.follow(node_id, ("CLIP",)))
        return next(
            (each for each in refused if not REFUSED_NODES[self.graph.type_of(each)].encoder_takes(family)), None
        )

    def _is_refused(self, node_id: str) -> bool:
        refusal = REFUSED_NODES.get(self.graph.type_of(node_id))
        applies = refusal is not None and refusal.applies(self.graph.nodes[node_id]["inputs"])
        return applies and node_id not in self._nodes_that_steer

    def _rgb_reader(self, vae: str) -> str | None:
        """A node that takes the VAE, or a picture that it decoded, and fails on alpha."""
        users = list(dict.fromkeys(use.node for use in self.graph.follow(vae, ("VAE",))))
        viewers = (use.node for user in users for use in self.graph.follow(user, ("IMAGE",), DROPS_ALPHA))
        return next((node_id for node_id in (*users, *viewers) if needs_rgb(self.graph.type_of(node_id))), None)
