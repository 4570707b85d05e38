"""The example's loaders, on small folders.

Where a folder loads, the expected values are what transformers 5.27.1 makes of it.
"""

import datetime
import fnmatch
import json
import shutil
import sys
from pathlib import Path

import dense_llama
import jax
import jax.numpy as jnp
import numpy as np
import pytest

sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))

import generate
from serving import checkpoint
from serving.files import ModelError

huggingface_hub = pytest.importorskip("huggingface_hub")
safetensors = pytest.importorskip("safetensors.numpy")
tokenizers = pytest.importorskip("tokenizers")
pytest.importorskip("jinja2")

CONFIG = {
    "model_type": "llama",
    "vocab_size": 16,
    "hidden_size": 16,
    "intermediate_size": 12,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
INDEX = "model.safetensors.index.json"
# Token 3 + i is the character i, for all of ASCII.
VOCABULARY = ["<unk>", "<s>", "</s>", *map(chr, range(128)), "é", "▁"]
A, B, SPACE = map(VOCABULARY.index, "ab▁")


def weights(seed=0, q_width=16, kv_width=16):
    shapes = {"model.embed_tokens": (16, 16), "model.norm": (16,), "lm_head": (16, 16)}
    for layer in range(2):
        for name, shape in {
            "input_layernorm": (16,),
            "self_attn.q_proj": (q_width, 16),
            "self_attn.k_proj": (kv_width, 16),
            "self_attn.v_proj": (kv_width, 16),
            "self_attn.o_proj": (16, q_width),
            "post_attention_layernorm": (16,),
            "mlp.gate_proj": (12, 16),
            "mlp.up_proj": (12, 16),
            "mlp.down_proj": (16, 12),
        }.items():
            shapes[f"model.layers.{layer}.{name}"] = shape
    rng = np.random.RandomState(seed)  # its stream is the same in every NumPy
    return {f"{name}.weight": np.float32(rng.randn(*shape) / 2) for name, shape in shapes.items()}


def without(entries, *keys):
    return {key: value for key, value in entries.items() if key not in keys}


def characters():
    """A tokenizer with one token for each character, which puts <s> first."""
    vocabulary = {token: index for index, token in enumerate(VOCABULARY)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<unk>"))
    tokenizer.decoder = tokenizers.decoders.Fuse()
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 1)]
    )
    return tokenizer


def shards():
    tensors = weights()
    names = {key: f"part-{index % 2}.safetensors" for index, key in enumerate(tensors)}
    files = {"model.safetensors": None, INDEX: {"metadata": {}, "weight_map": names}}
    for key, name in names.items():
        files.setdefault(name, {})[key] = tensors[key]
    return files


def write(folder, files):
    """A whole checkpoint but for these files, of which None is left out."""
    whole = {
        "config.json": CONFIG,
        "model.safetensors": weights(),
        "tokenizer.json": characters().to_str(),
    }
    for name, content in (whole | files).items():
        if isinstance(content, str | bytes):
            (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        elif content is not None and name.endswith(".safetensors"):
            safetensors.save_file(content, folder / name, {"format": "pt"})
        elif content is not None:
            (folder / name).write_text(json.dumps(content))
    return str(folder)


@pytest.fixture
def model(tmp_path):
    return lambda files: checkpoint.load(write(tmp_path, files), np.float32)[0]


@pytest.fixture
def tokenizer(tmp_path):
    def load(files=None, **settings):
        folder = write(tmp_path, {"tokenizer_config.json": settings} | (files or {}))
        return checkpoint.load(folder, np.float32)[1]

    return load


def logits(model):
    return dense_llama.forward(jax.device_get(model), [1, 5, 9, 3])[0][-1, :3]


def spell(tokens):
    return "".join(VOCABULARY[token] for token in tokens)


LOGITS = [1.61014, -0.79468, -1.0349]
STRAY = {"model.fp16.safetensors": weights(1), "model-00001-of-00001.safetensors": weights(2)}
TIED = {"config.json": CONFIG | {"tie_word_embeddings": True}}
WEIGHTS = {
    "one file": ({}, LOGITS),
    "stray files": (STRAY, LOGITS),
    "shards": (shards(), LOGITS),
    "shards and stray files": (shards() | STRAY, LOGITS),
    "one file and shards": (
        shards() | {"model.safetensors": weights(1)},
        [-0.63209, 0.58558, 1.30051],
    ),
    "bfloat16": (
        {"model.safetensors": {key: x.astype(jnp.bfloat16) for key, x in weights().items()}},
        [1.60265, -0.79654, -1.03676],
    ),
    "no prefix": (
        {"model.safetensors": {key.removeprefix("model."): x for key, x in weights().items()}},
        LOGITS,
    ),
    "tied, no head": (
        TIED | {"model.safetensors": without(weights(), "lm_head.weight")},
        [1.23027, 1.00314, 1.2131],
    ),
    "tied, no embedding": (
        TIED | {"model.safetensors": without(weights(), "model.embed_tokens.weight")},
        [-0.74822, 2.16101, -0.57832],
    ),
    "tied, with both": (TIED, LOGITS),
    "null sizes": (
        {"config.json": CONFIG | {"head_dim": None, "num_key_value_heads": None}},
        LOGITS,
    ),
    "other heads": (
        {
            "config.json": CONFIG | {"head_dim": 4, "num_key_value_heads": 1},
            "model.safetensors": weights(q_width=8, kv_width=4),
        },
        [-0.71271, 0.84238, 1.80539],
    ),
}


@pytest.mark.parametrize(("files", "expected"), WEIGHTS.values(), ids=WEIGHTS)
def test_weights(files, expected, model):
    assert logits(model(files)) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("config", "expected"), [({}, 1e-6), ({"rms_norm_eps": 1e-5}, 1e-5)])
def test_norm_epsilon(config, expected, model):
    assert model({"config.json": CONFIG | config}).config.norm_eps == expected


LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
CONTEXT = "original_max_position_embeddings"
FROM_128, FROM_2048 = [1, 0.042751, 0.00125, 0.000125], [1, 0.1, 0.00784, 0.000125]


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({}, [1, 0.1, 0.01, 0.001]),
        ({"rope_theta": 16.0, "rope_scaling": None}, [1, 0.5, 0.25, 0.125]),
        ({"rope_theta": 81.0, "rope_parameters": {"rope_theta": 16.0}}, [1, 0.5, 0.25, 0.125]),
        ({"rope_scaling": None, "rope_parameters": LLAMA3 | {CONTEXT: 128}}, FROM_128),
        ({"rope_scaling": LLAMA3 | {CONTEXT: 512}, CONTEXT: 128}, FROM_128),
        ({"rope_scaling": LLAMA3, "max_position_embeddings": 128}, FROM_128),
        ({"rope_scaling": LLAMA3}, FROM_2048),
        (
            {"rope_scaling": LLAMA3, "rope_parameters": {"rope_type": "default", "rope_theta": 16}},
            FROM_2048,
        ),
    ],
)
def test_rotary_frequencies(config, expected, model):
    frequencies = model({"config.json": CONFIG | config}).frequencies
    assert frequencies.tolist() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("config", "generation", "expected"),
    [
        ({"eos_token_id": 2}, {"eos_token_id": [2, 7]}, (2, 7)),
        ({"eos_token_id": 2}, {"eos_token_id": 0}, (0,)),
        ({"eos_token_id": 2}, {"bos_token_id": 1}, ()),
        ({"eos_token_id": [3, 4]}, None, (3, 4)),
        ({}, None, ()),
    ],
)
def test_stop_tokens(config, generation, expected, model):
    files = {"config.json": CONFIG | config, "generation_config.json": generation}
    assert model(files).config.stop_tokens == expected


def test_saved_truncation_and_padding_are_ignored(tokenizer):
    saved = characters()
    saved.enable_truncation(128)
    saved.enable_padding(length=512)
    loaded = tokenizer(
        {"tokenizer.json": saved.to_str()}, chat_template="{{ messages[0].content }}"
    )
    assert loaded.encode("a" * 230) == [1] + [A] * 230
    assert loaded.encode("a") == [1, A]
    assert loaded.encode_chat("a" * 230) == [A] * 230


ADDED = {"content": "<x>", "special": True, "normalized": False}


@pytest.mark.parametrize(
    ("settings", "files", "expected", "decoded"),
    [
        ({}, {}, [1, A, 35, 63, 123, 65, 2], "a <x>"),
        ({"add_bos_token": False, "add_eos_token": True}, {}, [1, A, 35, 63, 123, 65, 2], "a <x>"),
        ({"pad_token": "<x>"}, {}, [1, A, 35, 133, 2], "a "),
        ({"additional_special_tokens": ["<y>", "<x>"]}, {}, [1, A, 35, 134, 2], "a "),
        ({"extra_special_tokens": {"turn_token": "<x>"}}, {}, [1, A, 35, 133, 2], "a "),
        ({"pad_token": "<x>", "eos_token": "<y>"}, {}, [1, A, 35, 134, 2], "a "),
        ({}, {"special_tokens_map.json": {"pad_token": "<x>"}}, [1, A, 35, 133, 2], "a "),
        (
            {"added_tokens_decoder": {"133": ADDED | {"lstrip": True}}, "pad_token": "<x>"},
            {},
            [1, A, 133, 2],
            "a",
        ),
        (
            {
                "added_tokens_decoder": {
                    "134": ADDED | {"special": False},
                    "133": {"content": "<y>"},
                }
            },
            {},
            [1, A, 35, 134, 2],
            "a <x>",
        ),
        ({"split_special_tokens": True}, {}, [1, A, 35, 63, 123, 65, 63, 50, 118, 65], "a <x></s>"),
    ],
)
def test_added_tokens(settings, files, expected, decoded, tokenizer):
    loaded = tokenizer(files, **settings)
    assert loaded.encode("a <x></s>") == expected
    assert loaded.decode(expected) == decoded


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "▁a▁b</s>b"),
        ({"legacy": True}, "▁a▁b</s>▁b"),
        ({"add_prefix_space": False}, "a▁b</s>b"),
    ],
)
def test_the_spaces_of_a_llama_2_tokenizer(settings, expected, tokenizer):
    saved, normalizers = characters(), tokenizers.normalizers
    saved.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    loaded = tokenizer(
        {"tokenizer.json": saved.to_str()},
        tokenizer_class="LlamaTokenizerFast",
        chat_template="{{ messages[0].content + eos_token }}b",
        **settings,
    )
    assert spell(loaded.encode_chat("a b")) == expected


def test_a_byte_level_tokenizer_that_is_called_llama_is_kept(tokenizer):
    saved = characters()
    saved.decoder = tokenizers.decoders.ByteLevel()
    loaded = tokenizer({"tokenizer.json": saved.to_str()}, tokenizer_class="LlamaTokenizerFast")
    assert loaded.encode("ab") == [1, A, B]


NAMED = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{{ messages[0].role }}:{{ messages[0].content }}", "user:hi"),
        ("{{ add_generation_prompt }} {{ tools }} {{ documents }}", "True None None"),
        ("  {% if true %}\na\n  {% endif %}\nb\n", "a\nb"),
        (NAMED, "plain"),
        ({"default": "plain", "rag": "documents"}, "plain"),
        ("{% for c in 'abc' %}{% if c == 'b' %}{% break %}{% endif %}{{ c }}{% endfor %}", "a"),
        ("{% for c in 'abc' %}{% if c == 'b' %}{% continue %}{% endif %}{{ c }}{% endfor %}", "ac"),
        ("a {%- generation -%} {{ messages[0].content }} {%- endgeneration %}b", "ahib"),
        ("{% set x = 1 %}{% generation %}{% set x = 2 %}{{ x }}{% endgeneration %}{{ x }}", "21"),
        ("{{ {'b': '<é>', 'a': none} | tojson }}", '{"b": "<é>", "a": null}'),
        ("{{ ['é'] | tojson(indent=1, ensure_ascii=true) }}", '[\n "\\u00e9"\n]'),
        ("{{ {'b': 1, 'a': 2} | tojson(separators=[',', ':'], sort_keys=true) }}", '{"a":2,"b":1}'),
        ("{{ '<' + ('a' | tojson) }}", '<"a"'),
    ],
)
def test_chat_templates(template, expected, tokenizer):
    assert spell(tokenizer(chat_template=template).encode_chat("hi")) == expected


def test_a_template_can_tell_the_date(tokenizer):
    before = datetime.date.today()
    text = spell(tokenizer(chat_template="{{ strftime_now('%Y-%m-%d') }}").encode_chat("hi"))
    assert before <= datetime.date.fromisoformat(text) <= datetime.date.today()


def test_a_template_file_comes_before_the_settings(tokenizer):
    loaded = tokenizer({"chat_template.jinja": "é"}, chat_template=NAMED)
    assert spell(loaded.encode_chat("hi")) == "é"


def test_a_prompt_stays_as_it_is_without_a_template(tokenizer):
    assert tokenizer().encode_chat("ab") == [1, A, B]


@pytest.mark.parametrize(
    ("settings", "older", "expected"),
    [
        ({"bos_token": "<s>", "eos_token": None, "add_bos_token": True}, None, "<s>|||"),
        ({"bos_token": {"__type": "AddedToken", "content": "<s>"}}, None, "<s>|||"),
        ({"turn_token": "</s>"}, None, "||</s>|"),
        ({"extra_special_tokens": {"turn_token": "</s>"}}, None, "||</s>|"),
        (
            {"bos_token": "<unk>"},
            {"bos_token": "<s>", "eos_token": {"content": "</s>"}},
            "<s>|</s>||",
        ),
        ({"bos_token": "<unk>", "added_tokens_decoder": {}}, {"bos_token": "<s>"}, "<unk>|||"),
    ],
)
def test_special_tokens_in_a_template(settings, older, expected, tokenizer):
    template = "{{ bos_token }}|{{ eos_token }}|{{ turn_token }}|{{ add_bos_token }}"
    loaded = tokenizer({"special_tokens_map.json": older}, chat_template=template, **settings)
    assert spell(loaded.encode_chat("hi")) == expected


def config(**settings):
    return {"config.json": CONFIG | settings}


def template(text):
    return {"tokenizer_config.json": {"chat_template": text}}


REFUSED = [
    ({"config.json": None}, "has no config.json"),
    ({"config.json": "{"}, "cannot read .*config.json"),
    ({"config.json": []}, "config.json: expected a JSON object"),
    (config(model_type="gpt2"), "unsupported architecture.*'gpt2'"),
    (config(attention_bias=True), "unsupported architecture.*attention_bias"),
    (config(transformers_weights="a.safetensors"), "unsupported.*transformers_weights"),
    (config(rope_scaling={"type": "linear"}), "unsupported rope scaling 'linear'"),
    (config(rope_parameters={"rope_type": "yarn"}), "unsupported rope scaling 'yarn'"),
    (config(rope_scaling=without(LLAMA3, "factor")), "config.json: 'factor' is missing"),
    (config(num_hidden_layers="2"), "num_hidden_layers is '2'"),
    (config(num_attention_heads=0), "num_attention_heads is 0"),
    (config(num_key_value_heads=1), r"k_proj.weight of \(8, 16\); .* has \(16, 16\)"),
    ({"config.json": without(CONFIG, "vocab_size")}, r"embed_tokens.weight of \(32000, 16\)"),
    ({"config.json": without(CONFIG, "num_hidden_layers")}, "layers.2.input_layernorm.* has none"),
    ({"generation_config.json": "{"}, "cannot read .*generation_config.json"),
    ({"generation_config.json": {"eos_token_id": "</s>"}}, "cannot read .*generation_config.json"),
    ({"model.safetensors": None} | STRAY, "has no model.safetensors"),
    ({"model.safetensors": "a pointer to the file"}, "cannot read .*model.safetensors"),
    ({"model.safetensors": without(weights(), "lm_head.weight")}, "lm_head.weight.* has none"),
    (shards() | {"part-1.safetensors": None}, "has no part-1.safetensors"),
    (shards() | {INDEX: {}}, "index.json: 'weight_map' is missing"),
    (shards() | {INDEX: {"weight_map": {"a": "../a.safetensors"}}}, "outside the folder"),
    ({"tokenizer.json": None}, "has no tokenizer.json"),
    ({"tokenizer.json": {}}, "cannot read .*tokenizer.json"),
    ({"tokenizer_config.json": ""}, "cannot read .*tokenizer_config.json"),
    ({"tokenizer_config.json": {"added_tokens_decoder": {"3": 4}}}, "the tokenizer's settings"),
    ({"special_tokens_map.json": "{"}, "cannot read .*special_tokens_map.json"),
    ({"chat_template.jinja": b"\xff"}, "cannot read .*chat_template.jinja"),
    (template("{% if %}"), "chat template failed: Expected an expression"),
    (template("{{ raise_exception('no system turn') }}"), "chat template failed: no system turn"),
    (template("{{ messages.pop() }}"), "chat template failed: .* unsafe"),
    (template(NAMED[:1]), r"none of \['tool_use'\] is named 'default'"),
]


@pytest.mark.parametrize(("files", "message"), REFUSED, ids=[message for _, message in REFUSED])
def test_generate_explains_a_folder_that_it_cannot_run(files, message, tmp_path):
    with pytest.raises(SystemExit, match=f"^error: .*{message}") as caught:
        generate.main([f"--model={write(tmp_path, files)}"])
    assert "\n" not in str(caught.value)


@pytest.fixture
def hub(tmp_path_factory, monkeypatch):
    """Puts a checkpoint behind every Hub name, and returns the folder that it downloads to."""
    remote, local = tmp_path_factory.mktemp("remote"), tmp_path_factory.mktemp("local")

    def download(name, allow_patterns):
        for path in remote.iterdir():
            if any(fnmatch.fnmatch(path.name, pattern) for pattern in allow_patterns):
                shutil.copy(path, local)
        return str(local)

    def publish(files):
        write(remote, files)
        return local

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return publish


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, {"model.safetensors"}),
        (shards(), {INDEX, "part-0.safetensors", "part-1.safetensors"}),
        (shards() | {"model.safetensors": weights()}, {INDEX, "model.safetensors"}),
    ],
)
def test_only_the_files_in_use_are_downloaded(files, expected, hub):
    small = ["generation_config.json", "tokenizer_config.json", "special_tokens_map.json"]
    small = dict.fromkeys([*small, "chat_template.jinja"], "{}")
    local = hub(files | small | STRAY | {"pytorch_model.bin": ""})
    model, _ = checkpoint.load("some/model", np.float32)
    assert logits(model) == pytest.approx(LOGITS, abs=1e-4)
    downloaded = {path.name for path in local.iterdir()}
    assert downloaded == {"config.json", "tokenizer.json", *small, *expected}


@pytest.mark.parametrize("files", [config(model_type="gpt2"), {"tokenizer.json": None}])
def test_a_model_is_refused_before_its_weights_are_downloaded(files, hub):
    local = hub(files)
    with pytest.raises(ModelError):
        checkpoint.load("some/model", np.float32)
    assert not list(local.glob("*.safetensors"))
