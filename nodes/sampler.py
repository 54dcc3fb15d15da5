"""The node that samples as a model's authors do."""

from comfy.model_patcher import ModelPatcher
from comfy_api.latest import io

from ..bridge.cost import report_cost
from ..bridge.guard import add_guard, expect_size
from ..bridge.workflow import lora_names
from ..encoders.conditioning import Conditioning
from ..loading.stock_models import origin_of
from ..models import all_recipes
from ..notices import notify
from ..sampling.latent import Latent, asked_size
from ..sampling.recipes import AUTO, choose_recipe, mention_distilled_loras
from ..sampling.run import sample
from .base import CATEGORY, Node


class Sampler(Node):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="QwenBridgeSampler",
            display_name="QwenBridge Sampler",
            category=CATEGORY,
            description="Samples with the steps, guidance, schedule and sampler that suit the model, "
            "on the model's engine, and shows which.",
            has_intermediate_output=True,
            inputs=[
                io.Model.Input("model", tooltip="From QwenBridge Loader, or from a stock loader to run on torch."),
                io.Conditioning.Input("positive", tooltip="What to draw."),
                io.Conditioning.Input("negative", tooltip="What to steer away from. It is not used at cfg 1."),
                io.Latent.Input("latent_image", tooltip="Any empty latent for the size, or an encoded image."),
                io.Int.Input(
                    "seed",
                    default=0,
                    min=0,
                    max=2**64 - 1,
                    control_after_generate=True,
                    tooltip="Gives the same starting noise as in KSampler.",
                ),
                io.Combo.Input(
                    "recipe",
                    options=[AUTO, *all_recipes()],
                    tooltip="auto goes by the file's tensors, name and metadata, and by the name of a Lightning LoRA. "
                    "If they do not say the variant, choose the one that the file was made from.",
                ),
                io.Int.Input("steps", default=0, min=0, max=1000, tooltip="0 takes the recipe's."),
                io.Float.Input(
                    "cfg", default=0.0, min=0.0, max=100.0, step=0.1, tooltip="0 takes the recipe's. 1 is no guidance."
                ),
                io.Float.Input(
                    "denoise",
                    default=1.0,
                    min=0.0,
                    max=1.0,
                    step=0.01,
                    tooltip="1 starts from noise. Less keeps more of latent_image.",
                ),
            ],
            outputs=[io.Latent.Output(tooltip="For VAE Decode.")],
        )

    @classmethod
    def run(
        cls,
        model: ModelPatcher,
        positive: Conditioning,
        negative: Conditioning,
        latent_image: Latent,
        seed: int,
        recipe: str,
        steps: int,
        cfg: float,
        denoise: float,
    ) -> io.NodeOutput:
        origin = origin_of(model)
        notify(str(origin.engine))
        recipes = all_recipes().values()
        variant = origin.bridge.variant(model.model.model_config.unet_config)
        family, loras = origin.bridge.family, list(lora_names())
        chosen = choose_recipe(recipe, recipes, family, origin.file_name, origin.metadata, variant, loras)
        mention_distilled_loras(chosen, recipes, loras)
        model = add_guard(model.clone(), origin)
        expect_size(model, asked_size(latent_image))
        report_cost(model, origin.engine)
        result = sample(
            model,
            positive,
            negative,
            latent_image,
            seed,
            chosen,
            steps=steps,
            cfg=cfg,
            denoise=denoise,
            metadata=origin.metadata,
        )
        return io.NodeOutput(result)
