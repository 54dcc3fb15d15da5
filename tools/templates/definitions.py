"""The workflows, one for each task. Whatever a definition leaves out takes the node's default."""

from dataclasses import dataclass, replace

from .canvas import Link, Node, Workflow
from .downloads import DOWNLOADS
from .recipes import recipe_of

PICTURE = "example.png"  # comes with ComfyUI
# A seed is randomised only after a run, and an edit from the noise that drew its reference comes out haloed.
EDIT_SEED = 1_000_003
YOUR_LORA = "your_lora.safetensors"
MANY_STEPS = 20  # from which a workflow offers EasyCache
SKIP_STEPS = (
    "EasyCache is bypassed: select it and press Ctrl+B to skip steps, which is faster and may cost detail. "
    "A higher reuse_threshold skips more."
)
SKIP_NO_STEPS = (
    "EasyCache is bypassed: Ctrl+B on it skips steps, which is faster and may cost detail. "
    "Expect no gain from the Dev recipes, which add fresh noise at each step."
)


def _note(*paragraphs: str) -> str:
    """As headings, because a note's plain text is too small to read in a fitted window."""
    return "\n\n".join(f"## {line}" for paragraph in paragraphs for line in paragraph.splitlines())


@dataclass(frozen=True)
class Model:
    title: str
    files: tuple[str, ...]  # the model, then its text encoder and VAE
    side: int = 1024
    remark: str = ""
    vae_channels: str = "rgb"  # many nodes fail on a fourth
    edits: bool = True  # whether it takes references
    several: str = ""  # what to know about an edit with several references
    adds_margin: bool = False  # to a single reference, which the result then has too
    add_on: str = ""  # the official LoRA or ControlNet that a task needs
    lightning: str = ""  # the LoRA with which it takes a few steps

    def loader(self) -> Node:
        names = dict(zip(("model_name", "text_encoder_name", "vae_name"), self.files, strict=False))
        return Node("QwenBridgeLoader", names, vae_channels=self.vae_channels)

    def denoiser(self, loader: Node) -> list[Node]:
        """The loader, and any node after it. The last one's model is for the sampler."""
        return [loader, *[Node("QwenBridgeLora", model=loader[0], lora_name=self.lightning)] * bool(self.lightning)]

    def canvas(self) -> Node:
        return Node("EmptyLatentImage", width=self.side, height=self.side)

    def workflow(self, task: str, symbol: str, advice: str, *columns: list[Node], note_from: int = 0) -> Workflow:
        downloads = [DOWNLOADS[name] for name in (*self.files, self.add_on, self.lightning) if name in DOWNLOADS]
        files = ", ".join("[{name}]({url}) in models/{directory}".format(**each) for each in downloads)
        note = _note(advice, files and f"Files: {files}. {self.remark}".strip())
        return self._with_easycache(Workflow(self.title, task, symbol, note, columns, note_from))

    def _with_easycache(self, workflow: Workflow) -> Workflow:
        """Bypassed, just before the sampler, if the model's recipe has many steps."""
        references = sum(name.startswith("images.") for node in workflow.ids for name in node.inputs)
        recipe = recipe_of(self.title, self.files[0], [self.lightning]).for_references(references)
        if recipe.steps < MANY_STEPS:
            return workflow
        (sampler,) = (node for node in workflow.ids if node.type == "QwenBridgeSampler")
        cache = Node("EasyCache", model=sampler.inputs["model"])
        sampler.inputs["model"] = cache[0]
        columns = [list(column) for column in workflow.columns]
        if workflow.note_from:  # a narrow note is so tall that it leaves no room above the sampler
            next(column for column in columns if column[0].type == "QwenBridgeLoader").append(cache)
        else:
            next(column for column in columns if sampler in column).insert(0, cache)
        hint = _note(SKIP_NO_STEPS if recipe.noise_clip else SKIP_STEPS)
        return replace(workflow, note=f"{workflow.note}\n\n{hint}", columns=columns, bypassed=(cache,))


DEMO = Model("QwenBridge", ("built-in demo (shapes)",), side=128)
HIDREAM_DEV = Model("HiDream-O1", ("hidream_o1_image_dev_fp8_scaled.safetensors",), side=2048)
# The full file, because the fp8 ones seem to lack the deepstack weights that references pass through.
HIDREAM_FULL = replace(
    HIDREAM_DEV,
    files=("hidream_o1_image_bf16.safetensors",),
    several="describe what each shows; the result then takes the nearest shape that the model was trained on",
)
Z_IMAGE = Model("Z-Image", ("z_image_turbo_bf16.safetensors", "qwen_3_4b.safetensors", "ae.safetensors"), edits=False)
KLEIN = Model(
    "FLUX.2 klein",
    ("flux-2-klein-4b.safetensors", "qwen_3_4b.safetensors", "flux2-vae.safetensors"),
    several="call them image 1 and image 2",
)
QWEN = Model(
    "Qwen-Image 2.1",
    (
        "qwen_image_2.1_int8_convrot.safetensors",
        "qwen3vl_8b_int8_convrot.safetensors",
        "qwen_image_2.1_vae_bf16.safetensors",
    ),
    remark="Without Apple Silicon, this model needs ComfyUI 0.37.0 or newer.",
    several="call them &lt;image1&gt; and &lt;image2&gt;",  # Nodes 2.0 draws a note's code spans illegibly
)
KREA = Model(
    "Krea 2",
    ("krea2_turbo_fp8_scaled.safetensors", "qwen3vl_4b_fp8_scaled.safetensors", "qwen_image_vae.safetensors"),
)
FLUX3 = Model(
    "FLUX 3 klein",
    ("flux3-image-klein-int8-convrot.safetensors", "qwen3vl_4b_int8_convrot.safetensors", "flux2-vae.safetensors"),
    remark="Log in there and accept its licence first. Without Apple Silicon, it needs ComfyUI 0.41.0 or newer.",
    several="call them &lt;ref_image_0&gt; and &lt;ref_image_1&gt;",
    adds_margin=True,
)
QWEN_IMAGE = Model(
    "Qwen-Image",
    ("qwen_image_2512_fp8_e4m3fn.safetensors", "qwen_2.5_vl_7b_fp8_scaled.safetensors", "qwen_image_vae.safetensors"),
    side=1328,
    remark="Without the LoRA (Ctrl+B on it), the sampler takes the full model's steps, 20 times the work or more.",
    lightning="Qwen-Image-2512-Lightning-4steps-V1.0-fp32.safetensors",
)
QWEN_IMAGE_EDIT = replace(
    QWEN_IMAGE,
    files=("qwen_image_edit_2511_fp8mixed.safetensors", *QWEN_IMAGE.files[1:]),
    several="call them Picture 1 and Picture 2",
    lightning="Qwen-Image-Edit-2511-Lightning-4steps-V1.0-bf16.safetensors",
)

SCENE = (
    "A small bakery on a rainy street at dusk, seen from across the road. Warm light falls from its window onto wet "
    'cobblestones, and a painted sign above the door reads "OPEN LATE". Photograph, 35 mm lens.'
)
WRITE = (
    "Describe the picture in plain sentences, put lettering in double quotes, and press Run. "
    "With steps and cfg at 0, the sampler takes the model's own settings and shows them."
)


def _sampler(model: Link, text: Node, latent: Link, seed: int = 0) -> Node:
    return Node("QwenBridgeSampler", model=model, positive=text[0], negative=text[1], latent_image=latent, seed=seed)


def _saving(sampler: Node, loader: Node) -> list[Node]:
    decode = Node("VAEDecode", samples=sampler[0], vae=loader[2])
    return [decode, Node("SaveImage", images=decode[0], filename_prefix="QwenBridge")]


def text_to_image(
    model: Model, task: str = "text to image", symbol: str = "write", prompt: str = SCENE, advice: str = WRITE
) -> Workflow:
    loader, canvas = model.loader(), model.canvas()
    text = Node("QwenBridgeEncode", clip=loader[1], prompt=prompt)
    loading = model.denoiser(loader)
    sampler = _sampler(loading[-1][0], text, canvas[0])
    return model.workflow(task, symbol, advice, loading, [text, canvas], [sampler], _saving(sampler, loader))


def demo() -> Workflow:
    advice = (
        'Press Run: nothing needs downloading. This tiny demo model draws "a COLOUR SHAPE on COLOUR", '
        "and the seed moves the shape.\n"
        "Colours: red, green, blue, yellow, white, black. Shapes: circle, square, triangle. "
        "For real pictures, open another QwenBridge workflow under Templates."
    )
    return text_to_image(DEMO, "demo", "shapes", "a red circle on blue", advice)


def inspect() -> Workflow:
    tokenizer = Node("QwenBridgeTokenizer", family="z_image")
    prompt = 'A (red fox:1.3) asleep under a neon sign that reads "晚安" 🦊, watercolour \\(loose\\)'
    text = Node("QwenBridgeEncode", clip=tokenizer[0], prompt=prompt)
    advice = (
        "Choose a family, type a prompt and press Run to see the tokens that the model would get. "
        "Hover over a piece for its ids. No model file is needed."
    )
    report = Node("QwenBridgeInspect", conditioning=text[0])
    return Workflow("QwenBridge", "inspect a prompt", "tokens", _note(advice), [[tokenizer], [text], [report]])


def _picture_with_alpha() -> list[Node]:
    """Load Image gives a picture's transparency as a mask. One of zeros, at any size, is joined as opaque."""
    picture = Node("LoadImage", image=PICTURE)
    return [picture, Node("JoinImageWithAlpha", image=picture[0], alpha=picture[1])]


def _editing(model: Model, task: str, symbol: str, prompt: str, advice: str) -> Workflow:
    loader, (picture, joined) = model.loader(), _picture_with_alpha()
    vae = {"vae": loader[2]} if len(model.files) > 1 else {}
    images = Node("QwenBridgeImages", {"images.image_1": joined[0], **vae}, clip=loader[1])
    text = Node("QwenBridgeEncode", clip=loader[1], prompt=prompt, references=images[0])
    _, *patches = loading = model.denoiser(loader)
    sampler = _sampler(loading[-1][0], text, images[1], EDIT_SEED)
    decode, save = _saving(sampler, loader)
    last = [[sampler], [decode, save]]
    if model.adds_margin:
        crop = Node("ImageCropV2", image=decode[0], crop_region=images[3])
        sampler.spare_height = 70
        save.inputs["images"], last = crop[0], [[sampler, decode], [crop, save]]
    return model.workflow(task, symbol, advice, [loader, picture], [joined, images], [*patches, text], *last)


def edit(model: Model) -> Workflow:
    prompt = "Turn the scene into a snowy night. Keep the subject, the pose and the framing as they are."
    advice = (
        "Load a picture, say what should change and what should stay, and press Run. With one picture, and width and "
        "height at 0, the result keeps its shape. For more pictures, copy Load Image with Join Image with Alpha, "
        f"and {model.several}."
    )
    return _editing(model, "edit", "edit", prompt, advice)


def remove_background(model: Model) -> Workflow:
    prompt = "Keep only the subject, unchanged, and make the background transparent. The image has an alpha channel."
    advice = (
        "Load a picture and press Run to get its subject as a transparent PNG. If there are several, say which to "
        "keep. The model redraws the picture. Leave vae_channels at rgba: with rgb, the background comes out white."
    )
    return _editing(replace(model, vae_channels="rgba"), "remove background", "cut out", prompt, advice)


def style_reference(model: Model) -> Workflow:
    loader, picture = model.loader(), Node("LoadImage", image=PICTURE)
    patched = Node("QwenBridgeLora", model=loader[0], lora_name=model.add_on)
    inputs = {"images.image_1": picture[0], "width": model.side, "height": model.side}
    images = Node("QwenBridgeImages", inputs, clip=loader[1], vae=loader[2])
    text = Node("QwenBridgeEncode", clip=loader[1], prompt="A fox asleep in a greenhouse.", references=images[0])
    sampler = _sampler(patched[0], text, images[1], EDIT_SEED)
    advice = (
        "Load a picture whose style you want, describe a new subject, and press Run. The LoRA is what makes the "
        "model follow the picture. For more pictures, copy Load Image."
    )
    columns = [loader, picture], [images], [patched, text], [sampler], _saving(sampler, loader)
    return model.workflow("style reference", "style", advice, *columns)


def canny(model: Model) -> Workflow:
    loader, picture = model.loader(), Node("LoadImage", image=PICTURE)
    scaled = Node("ImageScaleToTotalPixels", image=picture[0], upscale_method="lanczos", resolution_steps=32)
    edges = Node("Canny", image=scaled[0], low_threshold=0.1, high_threshold=0.32)
    canvas = Node("VAEEncode", pixels=scaled[0], vae=loader[2])  # at denoise 1 it gives only the size
    patch = Node("QwenBridgeControlNetLoader", name=model.add_on)
    steered = Node("QwenBridgeControlNet", model=loader[0], model_patch=patch[0], vae=loader[2], image=edges[0])
    text = Node("QwenBridgeEncode", clip=loader[1], prompt="A porcelain doll in a meadow, soft morning light.")
    sampler = _sampler(steered[0], text, canvas[0])
    advice = (
        "Load a picture, describe a new one, and press Run: it follows the picture's edges. "
        "Less strength, or higher thresholds in Canny, leave the model more freedom."
    )
    columns = (
        [loader, picture],
        [scaled, edges, canvas, patch],
        [steered, text],
        [sampler],
        _saving(sampler, loader),
    )
    return model.workflow("Canny ControlNet", "edges", advice, *columns)


def layout(model: Model) -> Workflow:
    loader, boxes = model.loader(), Node("QwenBridgeLayout")
    first, second = _picture_with_alpha(), _picture_with_alpha()
    pictures = {"images.image_1": first[1][0], "images.image_2": second[1][0]}
    images = Node("QwenBridgeImages", pictures, clip=loader[1], layout=boxes[0])
    prompt = "The two of them stand side by side in a sunny garden, smiling at the camera."
    text = Node("QwenBridgeEncode", clip=loader[1], prompt=prompt, references=images[0])
    sampler = _sampler(loader[0], text, images[1], EDIT_SEED)
    advice = (
        "Load a picture of each subject, describe the scene, and press Run. The layout has a box for each picture, "
        "in their order: [left, right, top, bottom], as fractions of the result."
    )
    columns = (
        [first[0], second[0], boxes],
        [loader, first[1], second[1]],
        [images, text],
        [sampler],
        _saving(sampler, loader),
    )
    return model.workflow("references with layout", "layout", advice, *columns, note_from=3)


def inpaint(model: Model) -> Workflow:
    """A model that edits also gets the picture as its reference, as in diffusers' inpainting for FLUX.2 klein."""
    loader, picture = model.loader(), Node("LoadImage", image=PICTURE)
    # To sides that no later node crops, so that the mask and the result still lie on the original.
    scaled = Node("ImageScaleToTotalPixels", image=picture[0], upscale_method="lanczos", resolution_steps=32)
    if model.edits:
        images = Node("QwenBridgeImages", {"images.image_1": scaled[0]}, clip=loader[1], vae=loader[2], resolution=0)
        text = Node("QwenBridgeEncode", clip=loader[1], prompt="Give the figure a straw hat.", references=images[0])
        preparing, write = [scaled, images], "Say what should change in it."
    else:
        text = Node("QwenBridgeEncode", clip=loader[1], prompt="A figure in a wide straw hat, standing in a meadow.")
        preparing, write = [scaled], "Describe the whole picture as it should be."
    latent = Node("VAEEncode", pixels=scaled[0], vae=loader[2])
    masked = Node("SetLatentNoiseMask", samples=latent[0], mask=picture[1])
    sampler = _sampler(loader[0], text, masked[0], EDIT_SEED)
    decode = Node("VAEDecode", samples=sampler[0], vae=loader[2])
    pasted = Node("QwenBridgePaste", inpainted=decode[0], original=picture[0], mask=picture[1])
    saving = [decode, pasted, Node("SaveImage", images=pasted[0], filename_prefix="QwenBridge")]
    advice = (
        'Load a picture, right-click it, choose "Open in MaskEditor | Image Canvas" (in Nodes 2.0, "Open in Mask '
        f'Editor") and paint a mask. {write} Less denoise keeps more. The size and the rest stay the same.'
    )
    columns = [loader, picture], preparing, [text, latent, masked], [sampler], saving
    return model.workflow("inpaint", "mask", advice, *columns)


def lora(model: Model) -> Workflow:
    loader, canvas = model.loader(), model.canvas()
    patched = Node("QwenBridgeLora", model=loader[0], clip=loader[1], lora_name=YOUR_LORA)
    text = Node("QwenBridgeEncode", clip=patched[1], prompt=SCENE)
    sampler = _sampler(patched[0], text, canvas[0])
    advice = (
        "Put a LoRA for this model in models/loras, choose it as lora_name, and add its trigger words to the "
        "prompt. After a run, the node shows how many layers it matched. Chain more LoRA nodes to stack them."
    )
    columns = [loader], [patched], [text, canvas], [sampler], _saving(sampler, loader)
    return model.workflow("LoRA", "stack", advice, *columns)


def enhance(model: Model) -> Workflow:
    loader, canvas = model.loader(), model.canvas()
    enhancer = Node("QwenBridgeEnhance", clip=loader[1], prompt='a bakery in the rain, with a sign "OPEN LATE"')
    text = Node("QwenBridgeEncode", clip=loader[1], prompt=enhancer[0])
    sampler = _sampler(loader[0], text, canvas[0])
    advice = (
        "Type a short idea and press Run. The model's own text encoder writes it out as a full prompt, so there "
        "is no other model to download. For another wording, change the seed of QwenBridge Enhance. "
        "To edit the text or to go on using it, press Keep."
    )
    columns = [loader], [enhancer], [text, canvas], [sampler], _saving(sampler, loader)
    return model.workflow("enhance and generate", "grow", advice, *columns)


def all_workflows() -> list[Workflow]:
    return [
        demo(),
        inspect(),
        *map(text_to_image, (HIDREAM_DEV, Z_IMAGE, KLEIN, QWEN, KREA, FLUX3, QWEN_IMAGE)),
        *map(edit, (HIDREAM_FULL, KLEIN, QWEN, FLUX3, QWEN_IMAGE_EDIT)),
        style_reference(replace(KREA, add_on="krea2_style_reference.safetensors")),
        layout(HIDREAM_FULL),
        remove_background(QWEN),
        *map(inpaint, (Z_IMAGE, KLEIN, QWEN)),
        canny(replace(Z_IMAGE, add_on="Z-Image-Turbo-Fun-Controlnet-Union.safetensors")),
        canny(replace(QWEN, add_on="qwen_image_2.1_fun_controlnet_union_int8_convrot.safetensors")),
        lora(Z_IMAGE),
        enhance(Z_IMAGE),
    ]


WORKFLOWS = all_workflows()
