"""The keys of `transformer_options` that ComfyUI's source sets or reads."""

import ast

from comfy_server import comfyui_folder

# Samplers, nodes, and the torch models of our families.
SOURCES = (
    "nodes.py", "comfy/*.py", "comfy/k_diffusion/*.py", "comfy_extras/**/*.py", "comfy/ldm/modules/attention.py",
    "comfy/ldm/flux/*.py", "comfy/ldm/hidream_o1/*.py", "comfy/ldm/lumina/*.py", "comfy/ldm/qwen_image*/*.py",
)  # fmt: skip
OPTIONS = "transformer_options"


def _look_up(node):
    """The mapping and the key in `mapping["key"]`, `mapping.get("key")`, `"key" in mapping` and the like."""
    match node:
        case (
            ast.Subscript(mapping, ast.Constant(str(key)))
            | ast.Call(ast.Attribute(mapping, "get" | "setdefault" | "pop"), [ast.Constant(str(key)), *_])
            | ast.Compare(ast.Constant(str(key)), [ast.In() | ast.NotIn()], [mapping])
        ):
            return mapping, key
    return None, None


def _is_options(node, names):
    match node:
        case ast.Name(name):
            return name in names
        case ast.Call(ast.Attribute(original, "copy")) | ast.Call(ast.Name("dict"), [original]):
            return _is_options(original, names)
    return _look_up(node)[1] == OPTIONS


def keys_in(source):
    for function in ast.walk(ast.parse(source)):
        if not isinstance(function, ast.FunctionDef):
            continue
        names = {OPTIONS}
        for node in ast.walk(function):
            if isinstance(node, ast.Assign) and any(_is_options(side, names) for side in (node.value, *node.targets)):
                names |= {side.id for side in (node.value, *node.targets) if isinstance(side, ast.Name)}
        for mapping, key in map(_look_up, ast.walk(function)):
            if key not in (None, OPTIONS) and _is_options(mapping, names):
                yield key


def option_keys():
    """Each key, with the name of a file that has it."""
    texts = {path: path.read_text("utf-8") for pattern in SOURCES for path in comfyui_folder().glob(pattern)}
    return {key: path.name for path, text in texts.items() if OPTIONS in text for key in keys_in(text)}
