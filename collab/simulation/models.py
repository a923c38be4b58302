"""A dense decoder's sizes: given, known by name, or read from a Hugging Face config."""

from __future__ import annotations

import json
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

from collab.arguments import require_count, require_name

MOST_LAYERS, MOST_SIZE = 10_000, 10**8


@dataclass(frozen=True)
class ModelSizes:
    """A transformer, without its biases and norms. A size left at 0 is as in GPT."""

    layers: int
    width: int
    heads: int
    key_heads: int = 0  # fewer than `heads` under grouped-query attention
    head_size: int = 0
    feed_forward: int = 0
    vocabulary: int = 51_200
    gated: bool = False  # the feed-forward block has three matrices, as in Llama
    tied: bool = True  # the output layer is the embedding
    sequence: int = 2048  # tokens in a training sequence
    name: str = "a transformer"

    def __post_init__(self) -> None:
        for name in ("layers", "width", "heads", "vocabulary", "sequence"):
            most = MOST_LAYERS if name == "layers" else MOST_SIZE
            object.__setattr__(self, name, require_count(name, getattr(self, name), most=most))
        for name in ("gated", "tied"):
            if not isinstance(getattr(self, name), bool):
                raise ValueError(f"{name} must be true or false, not {getattr(self, name)!r}")
        if not self.head_size and self.width % self.heads:
            raise ValueError(f"a width of {self.width} does not split into {self.heads} heads")
        usual = {
            "key_heads": self.heads,
            "head_size": self.width // self.heads,
            "feed_forward": 4 * self.width,
        }
        for name, size in usual.items():
            given = require_count(name, getattr(self, name), 0, MOST_SIZE)
            object.__setattr__(self, name, given or size)
        if self.heads % self.key_heads:
            raise ValueError(f"{self.heads} heads cannot share {self.key_heads} key heads equally")

    @cached_property
    def layer_parameters(self) -> int:
        attention = 2 * self.width * (self.heads + self.key_heads) * self.head_size
        return attention + (3 if self.gated else 2) * self.width * self.feed_forward

    @property
    def embedding_parameters(self) -> int:
        return self.vocabulary * self.width

    @property
    def parameters(self) -> int:
        embeddings = (1 if self.tied else 2) * self.embedding_parameters
        return self.layers * self.layer_parameters + embeddings

    @property
    def flops_per_token(self) -> int:
        """Forward and backward, with no recomputation, and only the unmasked half of attention."""
        attention = self.sequence * self.heads * self.head_size
        return 6 * (self.layers * (self.layer_parameters + attention) + self.embedding_parameters)

    @classmethod
    def of(cls, model: Any) -> ModelSizes:
        """From a name in `MODELS`, a dict of sizes, or a config: an object, a dict or a path."""
        if isinstance(model, ModelSizes):
            return model
        if isinstance(model, str | PathLike):
            known = {_letters(name): sizes for name, sizes in MODELS.items()}
            return known.get(_letters(str(model))) or _from_file(model)
        if isinstance(model, Mapping):
            if "layers" not in model or "model_type" in model:
                return _from_config(model)
            for key in model:
                require_name("size", str(key), cls.__annotations__)
            if missing := [name for name in ("width", "heads") if name not in model]:
                raise ValueError(f"the model's sizes lack {' and '.join(missing)}")
            return cls(**model)
        config = getattr(model, "config", model)
        if not hasattr(config, "to_dict"):
            raise TypeError(
                "a model is a ModelSizes, a name, or a Hugging Face config as an object, a dict "
                f"or a path, not a {type(model).__name__}"
            )
        return _from_config(config.to_dict())


def _llama3(name: str, layers: int, width: int, heads: int, feed_forward: int) -> ModelSizes:
    return ModelSizes(layers, width, heads, 8, 128, feed_forward, 128_256, True, False, 8192, name)


MODELS = {
    sizes.name: sizes
    for sizes in (
        ModelSizes(12, 768, 12, vocabulary=50_257, sequence=1024, name="gpt2"),
        ModelSizes(48, 1600, 25, vocabulary=50_257, sequence=1024, name="gpt2-xl"),
        ModelSizes(96, 12288, 96, name="gpt3-175b"),
        _llama3("llama3-8b", 32, 4096, 32, 14336),
        _llama3("llama3-70b", 80, 8192, 64, 28672),
        _llama3("llama3-405b", 126, 16384, 128, 53248),
    )
}

# What the families call each size.
_KEYS = {
    "layers": ("num_hidden_layers", "n_layer"),
    "width": ("hidden_size", "n_embd", "n_embed"),
    "heads": ("num_attention_heads", "n_head"),
    "vocabulary": ("vocab_size",),
    "key_heads": ("num_key_value_heads", "num_kv_heads"),
    "head_size": ("head_dim",),
    "feed_forward": ("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size"),
    "sequence": ("max_position_embeddings", "n_positions"),
}
_REQUIRED = ("layers", "width", "heads", "vocabulary")
# What a config leaves to its class: whether it is gated, and whether it is tied unless it says.
_FAMILIES = {
    (True, False): "llama mistral qwen2 qwen3 phi3 olmo olmo2 granite stablelm",
    (True, True): "gemma gemma2 gemma3_text cohere",
    (False, True): "gpt2 gpt_bigcode opt bloom falcon starcoder2",
    (False, False): "gpt_neox gptj phi",
}
_NOT_DENSE = {
    "experts": ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts"),
    "an encoder": ("is_encoder_decoder",),
    "latent attention": ("kv_lora_rank",),
}
_LONGEST_BY_DEFAULT = 8192  # a config gives the longest sequence, which few steps train on


def _letters(name: str) -> str:
    return re.sub(r"[-_ ]", "", name.lower())


def _from_file(given: str | PathLike[str]) -> ModelSizes:
    path = Path(given).expanduser()
    if not path.exists() and path.suffix != ".json":
        require_name("config.json or model", str(given), MODELS)
    path = path / "config.json" if path.is_dir() else path
    if path.stat().st_size > 2**24:
        raise ValueError(f"{path} is too large to be a config.json")
    try:
        config = json.loads(path.read_bytes())
        if not isinstance(config, dict):
            raise ValueError("it holds no JSON object")
        return ModelSizes.of(config)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not a model's config: {error}") from None


def _from_config(config: Mapping[str, Any]) -> ModelSizes:
    if isinstance(config.get("text_config"), Mapping):
        warnings.warn("only the language model of this config is counted", stacklevel=2)
        return _from_config(config["text_config"])
    for what, keys in _NOT_DENSE.items():
        if key := next((key for key in keys if config.get(key)), None):
            raise ValueError(f"this model has {what} ({key}), and only dense decoders are priced")
    sizes = {}
    for name, keys in _KEYS.items():
        if key := next((key for key in keys if config.get(key) is not None), None):
            sizes[name] = require_count(key, config[key])
        elif name in _REQUIRED:
            raise ValueError(f"the config has no {' or '.join(keys)}")
    if config.get("multi_query") and not config.get("new_decoder_architecture"):
        sizes["key_heads"] = 1
    sizes["sequence"] = min(sizes.get("sequence", ModelSizes.sequence), _LONGEST_BY_DEFAULT)

    family = str(config.get("model_type") or "a transformer")
    build = next((build for build, names in _FAMILIES.items() if family in names.split()), None)
    usual = "silu" if "intermediate_size" in config else "gelu"
    gated, tied = build or (config.get("hidden_act", usual) in ("silu", "swiglu"), False)
    if gated and "feed_forward" not in sizes:  # such a block has no usual size
        raise ValueError("the config has no intermediate_size")
    if build is None:
        warnings.warn(
            f"model_type {config.get('model_type')!r} is not known, so it is taken to be a dense "
            f"decoder whose feed-forward block has {3 if gated else 2} matrices",
            stacklevel=2,
        )
    if config.get("sliding_window") and config.get("use_sliding_window", True):
        warnings.warn("its sliding window is priced as full attention", stacklevel=2)
    tied = config.get("tie_word_embeddings", tied)
    return ModelSizes(**sizes, gated=gated, tied=tied, name=family)
