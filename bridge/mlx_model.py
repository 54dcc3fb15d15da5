"""An MLX denoiser as ComfyUI's MODEL. Only the forward pass is MLX; all around it stays ComfyUI's."""

import importlib
from typing import TYPE_CHECKING, Any, NoReturn

import comfy.model_management
import numpy as np
import torch
from comfy.patcher_extension import WrapperExecutor, WrappersMP, get_all_wrappers

from ..checkpoints import Checkpoint
from ..checkpoints.architecture import other_names_of
from ..checkpoints.memory import Plan
from .family import Bridge, Item, Options
from .guard import add_guard, refuse_non_finite
from .mlx_module import MlxModule, MlxPatcher, refuse
from .mlx_options import mention_unknown, refuse_patches
from .mlx_run import run_on_mlx

if TYPE_CHECKING:
    from ..engine.runtime import Floats


class MlxDenoiser(MlxModule):
    path = "diffusion_model."
    dtype = torch.float32  # ComfyUI casts the inputs to this; the engine rounds them itself where it should
    default_ref_method = "index"
    working_bytes = 0  # of the admitted job

    def __init__(self, bridge: Bridge, checkpoint: Checkpoint[Any], plan: Plan) -> None:
        engine = importlib.import_module(f"..engine.{bridge.family.name}", __package__)
        super().__init__(engine.Model, checkpoint, plan)
        self.bridge = bridge
        self.in_channels = bridge.family.latent_channels  # RenormCFG reads it
        self.mentioned_options: set[str] = set()  # in this run
        for name in checkpoint.tensors if bridge.lists_parts else ():
            self._list_parts(name)

    def _list_parts(self, name: str) -> None:
        rows, *others = self.checkpoint.shape(name)
        for parts in other_names_of(self.checkpoint.architecture, name.removesuffix(".weight")):
            length = rows // len(parts)
            for index, part in enumerate(parts):
                self._add_placeholder(f"{part}.weight", torch.empty(length, *others, device="meta"))
                self.parts[f"diffusion_model.{part}.weight"] = (f"diffusion_model.{name}", (0, index * length, length))

    def memory_required(self, *shapes: Any, **named_shapes: Any) -> int:
        """The same for any batch, because its pictures are computed one by one."""
        return self.working_bytes

    def forward(
        self,
        x: torch.Tensor,
        timesteps: torch.Tensor,
        context: torch.Tensor,
        transformer_options: Options,
        **conds: Any,
    ) -> torch.Tensor:
        # Seam smoothing and EasyCache are such wrappers, and take these four by position.
        wrappers = get_all_wrappers(WrappersMP.DIFFUSION_MODEL, transformer_options)
        executor = WrapperExecutor.new_class_executor(self._forward, self, wrappers)
        return executor.execute(x, timesteps, context, transformer_options, **conds)

    def forward_orig(self, *args: Any, **named: Any) -> NoReturn:
        """Caching packs look this method of core's models up before they replace it, which is then refused."""
        refuse("A node that calls diffusion_model.forward_orig")

    def _forward(
        self,
        x: torch.Tensor,
        timesteps: torch.Tensor,
        context: torch.Tensor,
        transformer_options: Options,
        **conds: Any,
    ) -> torch.Tensor:
        from ..engine.runtime import to_numpy

        refuse_patches(self.bridge, transformer_options)
        mention_unknown(transformer_options, self.mentioned_options)
        if conds.get("control") is not None:
            refuse("ControlNet")
        references = [_floats(batch) for batch in conds.get("ref_latents") or ()]
        velocities = []
        for index, (latent, timestep, text) in enumerate(
            zip(_floats(x), timesteps.tolist(), _floats(context), strict=True)
        ):
            item = Item(latent, timestep, text, tuple(batch[index] for batch in references), conds, transformer_options)
            velocities.append(to_numpy(self.engine_model(*self.bridge.engine_arguments(item))))
            if not np.isfinite(velocities[-1]).all():
                refuse_non_finite(f"at timestep {timestep:.4g} in {self.plan.precision}")
        return torch.from_numpy(np.stack(velocities)).to(x.device)


def _floats(tensor: torch.Tensor) -> "Floats":
    floats: Floats = tensor.detach().cpu().float().numpy()
    return floats


def load_model(bridge: Bridge, checkpoint: Checkpoint[Any], plan: Plan) -> MlxPatcher:
    """No weights are read until a sampler asks for them."""
    config = bridge.model_config(checkpoint.architecture)
    config.unet_config["disable_unet_model_creation"] = True
    config.set_inference_dtype(MlxDenoiser.dtype, None)
    model = config.get_model({})
    model.diffusion_model = MlxDenoiser(bridge, checkpoint, plan)
    model.memory_required = model.diffusion_model.memory_required
    # On the main device, which is mps on a Mac, ComfyUI weighs this model against all the others.
    patcher = MlxPatcher(model, comfy.model_management.get_torch_device(), torch.device("cpu"))
    add_guard(patcher).add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, "qwenbridge.mlx", run_on_mlx)
    return patcher
