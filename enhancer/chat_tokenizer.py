"""A model folder's vocabulary and chat template.

They are read from the files, as each release of transformers fails on tokenizer settings that another one writes.
"""

import re
from collections.abc import Mapping
from datetime import date
from pathlib import Path
from typing import Any

from ..encoders.vocabulary import Part, Vocabulary, folder_vocabulary
from ..errors import QwenBridgeError
from .llm_folder import LlmFolder, read_settings

# The template is filled in with these, so that it never sees the user's text and markers in that text stay text.
_INSTRUCTIONS, _PROMPT = "\ue000instructions\ue000", "\ue000prompt\ue000"
_CONVERSATIONS = (
    [{"role": "system", "content": _INSTRUCTIONS}, {"role": "user", "content": _PROMPT}],
    [{"role": "user", "content": f"{_INSTRUCTIONS}\n\n{_PROMPT}"}],  # for templates that refuse or drop a system turn
)
# The templates of gpt-oss and Llama tell the model today's date, with which a seed would give another text tomorrow.
_TODAY = re.compile(r"""strftime_now\((["'].*?["'])\)""")
_FIXED_DAY = date(2026, 1, 1)


class ChatTokenizer:
    def __init__(self, folder: LlmFolder) -> None:
        self._name, path = folder.name, folder.path
        settings = read_settings(path / "special_tokens_map.json") | read_settings(path / "tokenizer_config.json")
        self._template = _TODAY.sub(lambda call: _FIXED_DAY.strftime(call[1]), _template(path, settings))

        extra = settings.get("extra_special_tokens") or {}
        named = settings | (extra if isinstance(extra, dict) else {})
        self.named_tokens = {
            key: _content(token)
            for key, token in named.items()
            if key.endswith("_token") and isinstance(token, str | dict)
        }
        listed = [
            *(settings.get("additional_special_tokens") or ()),
            *(extra.values() if isinstance(extra, dict) else extra),
        ]
        specials = [*self.named_tokens.values(), *map(_content, listed)]
        self.vocabulary = _vocabulary(folder, settings.get("added_tokens_decoder") or {}, specials)

    def parts(self, instructions: str, prompt: str, options: Mapping[str, object]) -> list[Part]:
        """The conversation up to the model's turn. The last part is all that follows the user's text."""
        from jinja2 import TemplateError
        from tokenizers import Tokenizer, models
        from transformers import PreTrainedTokenizerFast

        render = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE())).apply_chat_template
        texts = {_INSTRUCTIONS: instructions, _PROMPT: prompt}
        variables: dict[str, Any] = {"add_generation_prompt": True, **self.named_tokens, **options}
        failure = "it leaves the text out"
        for conversation in _CONVERSATIONS:
            try:
                rendered = str(render(conversation, chat_template=self._template, tokenize=False, **variables))
            except (TemplateError, TypeError) as error:
                failure = str(error)
                continue
            if all(place in rendered for place in texts):
                pieces = re.split(f"({'|'.join(texts)})", rendered)
                return [(texts.get(piece, piece), piece not in texts) for piece in pieces]
        raise QwenBridgeError(
            f"The chat template of {self._name} takes no plain message: {failure}. Use another model."
        )


def _content(token: str | dict[str, Any]) -> str:
    return token if isinstance(token, str) else str(token["content"])


def _template(folder: Path, settings: Mapping[str, Any]) -> str:
    if (file := folder / "chat_template.jinja").is_file():
        return file.read_text(encoding="utf-8-sig", errors="replace")
    template = settings.get("chat_template") or read_settings(folder / "chat_template.json").get("chat_template")
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}
    if isinstance(template, dict):
        template = template.get("default")
    if not template:
        raise QwenBridgeError(
            f"{folder.name} has no chat template, in tokenizer_config.json or as chat_template.jinja. Download that "
            "file too, or use the model's Instruct version."
        )
    return str(template)


def _vocabulary(folder: LlmFolder, added: Mapping[str, dict[str, Any]], specials: list[str]) -> Vocabulary:
    """With the tokens that only tokenizer_config.json declares, numbered as transformers numbers them."""
    from tokenizers import AddedToken

    files = {file.name for file in folder.path.iterdir()}
    if "tokenizer.json" not in files and files & {"merges.txt", "tokenizer.model"}:
        from transformers import AutoTokenizer

        with folder.loading_with("transformers"):
            converted = AutoTokenizer.from_pretrained(folder.path, local_files_only=True, trust_remote_code=False)
        return Vocabulary(converted.backend_tokenizer)

    vocabulary = folder_vocabulary(folder.path)
    declared = {added[key]["content"]: added[key].get("special", False) for key in sorted(added, key=int)}
    known = {token.content for token in vocabulary.tokenizer.get_added_tokens_decoder().values()}
    for content, special in (declared | dict.fromkeys(specials, True)).items():
        if content not in known:
            vocabulary.tokenizer.add_tokens([AddedToken(content, special=special, normalized=False)])
    return Vocabulary(vocabulary.tokenizer)
