"""A checkpoint's tensors in plain torch modules, under the names that its family reads."""

from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from minbert_fast import families
from minbert_fast.encoder.frozen import shapes_fit
from minbert_fast.families.family import Family, Leaf, Maybe, Part, Stack
from minbert_fast.families.views import FAMILY
from minbert_fast.model.bare import Unrecognised, require
from minbert_fast.model.files import model_file, model_json

_OLD_NAMES = {"gamma": "weight", "beta": "bias"}
_NEEDED = (
    *("hidden_size", "num_attention_heads", "num_hidden_layers", "layer_norm_eps"),
    *("vocab_size", "max_position_embeddings"),
)
_BEYOND_US = ("auto_map", "quantization_config", "pruned_heads", "add_cross_attention")


class GELUActivation(nn.GELU):
    """The views know an activation by the name of transformers' class."""


class _Node(nn.Module):
    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            raise Unrecognised(name) from None


class _Pooler(nn.Module):
    def __init__(self, dense: nn.Linear) -> None:
        super().__init__()
        self.dense, self.activation = dense, nn.Tanh()

    def forward(self, states: Tensor) -> Tensor:
        return self.activation(self.dense(states[:, 0]))


class BareEncoder(_Node):
    """Only the packed path can run it."""

    def __init__(self, name: str | Path) -> None:
        super().__init__()
        self.stored = model_json(name, "config.json")
        require(isinstance(self.stored, dict))
        require(family := families.FAMILIES.get(self.stored.get("model_type")))
        assert family is not None
        self.config = _config(family, self.stored, name)
        setattr(self, FAMILY, family)
        require(path := model_file(name, "model.safetensors"))
        whole = _tree(load_file(str(path)))
        own = getattr(whole, family.model_type, whole)
        for key, child in self._built(own, family.model_class, family).named_children():
            self.add_module(key, child)
        if family.model_type == "bert" and hasattr(own, "pooler"):
            self.pooler = _Pooler(self._leaf(own.pooler.dense, Leaf.LINEAR))
        view, config = family.view(self), self.config
        require(shapes_fit(view) and view.words.num_embeddings == config.vocab_size)
        for layer in view.layers:
            require(layer.expansion.weight.shape == (config.intermediate_size, config.hidden_size))
        tables = view.embeddings.positions, view.embeddings.types
        sizes = config.max_position_embeddings, family.token_types(config)
        require(all(x is None or len(x.weight) == n for x, n in zip(tables, sizes, strict=True)))
        self._heads = {
            key: self._leaf(x, Leaf.LINEAR)
            for key, x in whole.named_modules()
            if key.partition(".")[0] in family.head_names and hasattr(x, "weight")
        }

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def with_head(self) -> nn.Module:
        """In the shape of the stock model that the checkpoint is of."""
        require(self._heads)
        whole: Any = _Node()
        whole.base_model = self
        for key, layer in self._heads.items():
            *path, last = key.split(".")
            _descend(whole, path).add_module(last, layer)
        return whole

    def as_stock(self) -> Any:
        import transformers

        config = transformers.AutoConfig.for_model(**self.stored)
        config.name_or_path = self.config.name_or_path
        with torch.random.fork_rng([]):
            stock = transformers.AutoModel.from_config(config, dtype=torch.float32)
        lacking = stock.load_state_dict(self.state_dict(), strict=False, assign=True).missing_keys
        assert all(key.startswith("pooler.") for key in lacking), lacking
        return stock.eval()

    def _built(self, stored: Any, part: Part, family: Family) -> Any:
        if isinstance(part, Stack):
            numbers = map(str, range(self.config.num_hidden_layers))
            return nn.ModuleList(
                self._built(getattr(stored, x), part.layer_class, family) for x in numbers
            )
        if isinstance(part, Maybe):
            return stored and self._leaf(stored, part.leaf)
        if isinstance(part, Leaf):
            return self._leaf(stored, part)
        require(stored)
        node: Any = _Node()
        node.attention_head_size = self.config.hidden_size // self.config.num_attention_heads
        for key, child in family.tree[part].items():
            node.add_module(key, self._built(getattr(stored, key, None), child, family))
        return node

    def _leaf(self, stored: Any, leaf: Leaf) -> Any:
        if leaf is Leaf.DROPOUT:
            return nn.Dropout(0.0)
        if leaf is Leaf.ACTIVATION:
            return GELUActivation()
        require(stored and stored.weight.dim() == (1 if leaf is Leaf.NORM else 2))
        shape = stored.weight.shape
        if leaf is Leaf.TABLE:
            return nn.Embedding(shape[0], shape[1], _weight=_own(stored.weight))
        require(stored.bias.shape == shape[:1])
        if leaf is Leaf.NORM:
            module: Any = nn.LayerNorm(shape, self.config.layer_norm_eps)
        else:
            module = nn.Linear(shape[1], shape[0], device="meta")
        module.weight, module.bias = _own(stored.weight), _own(stored.bias)
        return module


def _own(tensor: Tensor) -> nn.Parameter:
    """A copy, as the file's own memory would change with the file."""
    require(tensor.is_floating_point())
    return nn.Parameter(tensor.to(torch.float32, copy=True))


def _config(family: Family, stored: dict[str, Any], name: str | Path) -> Any:
    require(family.config_aliases is not None and not any(map(stored.get, _BEYOND_US)))
    assert family.config_aliases is not None
    require(stored.get("position_embedding_type", "absolute") == "absolute")
    own = {**stored, **family.config_constants}
    own |= {key: stored.get(alias) for key, alias in family.config_aliases.items()}
    require(all(own.get(key) for key in (*_NEEDED, "intermediate_size")))
    require(own.get(family.activation_key) == "gelu")
    unnamed = {place: f"LABEL_{place}" for place in range(own.get("num_labels", 2))}
    labels = {int(key): x for key, x in (own.get("id2label") or unnamed).items()}
    own |= {"id2label": labels, "num_labels": len(labels), "name_or_path": str(name)}
    config = SimpleNamespace(**{"architectures": None, "problem_type": None} | own)
    require(families.of_config(config) is family and family.unsupported(config) is None)
    require(config.hidden_size % config.num_attention_heads == 0)
    return config


def _tree(tensors: Mapping[str, Tensor]) -> Any:
    root = _Node()
    for key, tensor in tensors.items():
        *path, last = key.split(".")
        _descend(root, path).register_buffer(_OLD_NAMES.get(last, last), tensor)
    return root


def _descend(node: Any, path: list[str]) -> Any:
    for step in path:
        if not hasattr(node, step):
            node.add_module(step, _Node())
        node = getattr(node, step)
    return node
