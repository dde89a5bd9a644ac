"""What a sentence-transformers model has besides its encoder: pooling, layers and prompts."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minbert_fast.data.wording import Wording
from minbert_fast.errors import InputError
from minbert_fast.families.views import AnyEncoder
from minbert_fast.model.pooling import POOLINGS, Pooling, membership, weighted_sums

# With the key that earlier versions of the library store, in the order in which they join them.
MODES = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}


class Dense(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None, activation: nn.Module) -> None:
        super().__init__()
        self.linear = nn.Linear(weight.shape[1], len(weight), bias is not None, device="meta")
        self.linear.weight = nn.Parameter(weight.detach().to(torch.float32, copy=True))
        if bias is not None:
            self.linear.bias = nn.Parameter(bias.detach().to(torch.float32, copy=True))
        self.activation = activation

    def forward(self, vectors: Tensor) -> Tensor:
        return self.activation(self.linear(vectors.to(self.linear.weight.dtype)))


class Normalize(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return F.normalize(vectors.float())


@dataclass(frozen=True)
class Layout:
    modes: tuple[str, ...]
    max_length: int
    pools_prompt: bool = True
    lower_case: bool = False
    settings: dict[str, Any] = field(default_factory=dict)  # Its prompts and its similarity.
    prompt_tokens: dict[str, int] = field(default_factory=dict)  # By the prompt's text.

    @property
    def prompts(self) -> dict[str, str]:
        return self.settings.get("prompts") or {}

    def wording(self, prompt_name: str | None = None) -> Wording:
        prompts = self.prompts
        if prompt_name is not None and prompt_name not in prompts:
            known = ", ".join(prompts) or "none"
            raise InputError(f"the model has no prompt named {prompt_name}; it has {known}")
        prompt = prompts.get(prompt_name or self.settings.get("default_prompt_name") or "")
        return Wording(prompt or "", self.lower_case)


class SentenceModules(nn.Module):
    def __init__(self, layout: Layout, layers: Sequence[nn.Module], encoder_width: int) -> None:
        super().__init__()
        self.layout, self.layers = layout, nn.Sequential(*layers)
        widths = [layer.linear.out_features for layer in layers if isinstance(layer, Dense)]
        self.width: int = widths[-1] if widths else len(layout.modes) * encoder_width

    def pooling(self, prompt: str | None = None) -> Pooling:
        """For texts that start with `prompt`, or by default with the model's default one."""
        layout = self.layout
        prompt = layout.wording().prompt if prompt is None else prompt
        if layout.pools_prompt or not prompt:
            return _SentencePooling(self, 0)
        if prompt not in layout.prompt_tokens:
            raise InputError(
                f"this model leaves its prompt out of its pooling, so it takes only its own: "
                f"{', '.join(map(repr, layout.prompt_tokens))}"
            )
        return _SentencePooling(self, layout.prompt_tokens[prompt])


@dataclass(frozen=True)
class _SentencePooling(Pooling):
    modules: SentenceModules
    skipped: int  # Tokens at the start of each sequence.

    def __call__(self, encoder: AnyEncoder, states: Tensor, offsets: Tensor) -> Tensor:
        parts = [self._pool(mode, encoder, states, offsets) for mode in self.modules.layout.modes]
        return self.modules.layers(torch.cat(parts, dim=1) if parts[1:] else parts[0])

    def padded(self, encoder: AnyEncoder, states: Tensor, is_real: Tensor) -> Tensor:
        numbers, counts = torch.ones_like(is_real).long().cumsum(1), is_real.sum(1, keepdim=True)
        first = counts.clamp(max=self.skipped + 1)  # Counted from 1, as `numbers` are.
        is_pooled = is_real & (numbers >= first)
        by_mode = {"cls": numbers == first, "lasttoken": numbers == counts}
        by_mode["weightedmean"] = is_pooled * numbers

        def pool(mode: str) -> Tensor:
            if mode == "max":
                return POOLINGS["max"].padded(encoder, states, is_pooled)
            weights = by_mode.get(mode, is_pooled).float()
            totals = weights.sum(1, keepdim=True)
            divisors = totals.sqrt() if mode == "mean_sqrt_len_tokens" else totals
            return weighted_sums(states, weights) / divisors

        return self.modules.layers(torch.cat(list(map(pool, self.modules.layout.modes)), dim=1))

    def _pool(self, mode: str, encoder: AnyEncoder, states: Tensor, offsets: Tensor) -> Tensor:
        if mode == "mean" and not self.skipped:
            return POOLINGS[mode](encoder, states, offsets)
        # A prompt may fill a sequence that was cut.
        starts, ends = torch.minimum(offsets[:-1] + self.skipped, offsets[1:] - 1), offsets[1:]
        if mode in ("cls", "lasttoken"):
            return states.index_select(0, starts if mode == "cls" else ends - 1)
        weights = membership(starts, ends, len(states))
        if mode == "max":
            masked = states.masked_fill(~weights.any(0)[:, None], -torch.inf)
            return POOLINGS["max"](encoder, masked, offsets)
        if mode == "weightedmean":
            numbers = torch.arange(1, len(states) + 1, device=states.device)
            weights = weights * (numbers - offsets[:-1, None])
        totals = weights.sum(1, keepdim=True).float()
        sums = weights.to(states.dtype) @ states
        return sums / (totals.sqrt() if mode == "mean_sqrt_len_tokens" else totals)
