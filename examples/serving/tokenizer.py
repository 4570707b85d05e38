"""Text to tokens and back."""

import datetime
import json
from pathlib import Path
from typing import Any, NoReturn

from serving.files import ModelError, read_json, reading


class ModelTokenizer:
    """A checkpoint's own tokenizer and chat template."""

    FILES = (
        "tokenizer.json",
        "tokenizer_config.json",
        "special_tokens_map.json",
        "chat_template.jinja",
    )

    def __init__(self, folder: Path) -> None:
        from tokenizers import Tokenizer

        with reading(folder / "tokenizer.json") as path:
            self._tokenizer = Tokenizer.from_file(str(path))
        self._tokenizer.no_truncation()  # the file keeps those of the last call before saving
        self._tokenizer.no_padding()

        settings = read_json(folder / "tokenizer_config.json")
        if "added_tokens_decoder" not in settings:  # an older checkpoint
            settings |= read_json(folder / "special_tokens_map.json")
        try:
            self._special_tokens = _configure(self._tokenizer, settings)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ModelError(
                f"cannot apply the tokenizer's settings in {folder}: {error}"
            ) from error

        self._jinja = _jinja()
        self._template = settings.get("chat_template")
        if (path := folder / "chat_template.jinja").exists():
            with reading(path):
                self._template = path.read_text(encoding="utf-8")

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text).ids)

    def encode_chat(self, prompt: str) -> list[int]:
        """The prompt as a user's turn, or as it is if the model has no chat template."""
        if not (template := self._template):
            return self.encode(prompt)
        try:
            if not isinstance(template, str):
                template = _default_template(template)
            text = self._jinja.from_string(template).render(
                messages=[{"role": "user", "content": prompt}],
                add_generation_prompt=True,
                tools=None,
                documents=None,
                **self._special_tokens,
            )
        except Exception as error:  # a template is a program
            raise ModelError(f"the chat template failed: {error}") from error
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens))


class ByteTokenizer:
    """One token for each byte, for the random model."""

    def encode(self, text: str) -> list[int]:
        return list(text.encode())

    def encode_chat(self, prompt: str) -> list[int]:
        return self.encode(f"Answer this question: {prompt}")

    def decode(self, tokens: list[int]) -> str:
        """An untrained model's output is noise, so it is shown in hexadecimal."""
        return bytes(tokens).hex(" ")


def _configure(tokenizer: Any, settings: dict[str, Any]) -> dict[str, str]:
    """Applies the settings that tokenizer.json may lack, and returns the named special tokens."""
    from tokenizers import AddedToken, pre_tokenizers

    def token(saved: str | dict[str, Any]) -> AddedToken:
        if isinstance(saved, str):
            return AddedToken(saved, normalized=False)
        return AddedToken(**{key: value for key, value in saved.items() if key != "__type"})

    llama = (settings.get("tokenizer_class") or "").startswith("LlamaTokenizer")
    if llama and "ByteLevel" not in repr(tokenizer.decoder):
        # Llama 2's kind. Its file puts a space after each special token, which only `legacy` wants.
        scheme = "always" if settings.get("legacy") else "first"
        scheme = "never" if settings.get("add_prefix_space") is False else scheme
        tokenizer.normalizer = None
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
        settings = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"} | settings

    added = settings.get("added_tokens_decoder", {})
    tokenizer.add_tokens([token(added[index]) for index in sorted(added, key=int)])
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    # Tokens that are new to the vocabulary get their ids in this order.
    order = [f"{name}_token" for name in ["bos", "eos", "unk", "sep", "pad", "cls", "mask"]]
    settings = dict.fromkeys(order) | settings | (extra if isinstance(extra, dict) else {})
    named = {
        name: token(saved)
        for name, saved in settings.items()
        if name.endswith("_token") and isinstance(saved, str | dict)
    }
    special = [*named.values(), *(map(token, extra) if isinstance(extra, list) else [])]
    known = set(map(str, tokenizer.get_added_tokens_decoder().values()))
    tokenizer.add_special_tokens([new for new in special if str(new) not in known])
    tokenizer.encode_special_tokens = settings.get("split_special_tokens", False)
    return {name: str(value) for name, value in named.items()}


def _default_template(templates: list[dict[str, str]] | dict[str, str]) -> str:
    if isinstance(templates, list):
        templates = {entry["name"]: entry["template"] for entry in templates}
    if "default" not in templates:
        raise ValueError(f"none of {list(templates)} is named 'default'")
    return templates["default"]


def _jinja() -> Any:
    """A sandbox with the tags, filters and functions that chat templates count on."""
    from jinja2 import ext, nodes, sandbox

    class Generation(ext.Extension):
        """The tag marks the assistant's words for training. Here it only prints them."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> nodes.Node:
            next(parser.stream)
            return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))

    def fail(message: str) -> NoReturn:
        raise ValueError(message)

    def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        """Jinja's own filter would sort the keys and escape HTML."""
        return json.dumps(value, ensure_ascii=ensure_ascii, cls=None, default=None, **options)

    jinja = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, ext.loopcontrols]
    )
    jinja.filters["tojson"] = to_json
    jinja.globals["raise_exception"] = fail
    jinja.globals["strftime_now"] = lambda format: datetime.datetime.now().strftime(format)
    return jinja
