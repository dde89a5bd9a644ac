"""What the heads on tokens share: the layers of transformers' own, so either loads the other."""

import copy
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

from torch import Tensor, nn

from minbert_fast.errors import InputError
from minbert_fast.families import RUNS_OWN_CODE, of_config
from minbert_fast.families.unlisted import Unlisted
from minbert_fast.kinds.bundles import bundled
from minbert_fast.kinds.head import Choices, Encoded, Exporter, HeadSpec
from minbert_fast.kinds.keeping import ANOTHER_KIND, Unsuited
from minbert_fast.kinds.kind import Task
from minbert_fast.kinds.vector_head import STOCK_WEIGHTS
from minbert_fast.model.heads import HeadShape, Linear
from minbert_fast.model.multitask import MultitaskModel

if TYPE_CHECKING:
    from minbert_fast.model.saving import Saved


class OnTokens(HeadSpec):
    job: ClassVar[str]  # How the names of transformers' classes for it end.

    @property
    @abstractmethod
    def output_names(self) -> Sequence[str]: ...

    @abstractmethod
    def program(self, name: str) -> str:
        """Lines that set `prediction` with the export of that quoted name."""

    @classmethod
    def chosen(cls, task: Task, choices: Choices) -> Self:
        return cls(task)

    def build_head(self, width: int, dropout: float, config: Any) -> Linear:
        activation = of_config(config).token_head_activation
        hidden = (width,) if activation else ()
        outputs = len(self.output_names)
        return Linear(HeadShape(width, outputs, None, hidden, dropout, activation or "gelu"))

    def for_training(self, encoded: Encoded) -> Encoded:
        return bundled(encoded).apart()

    @classmethod
    def check_stock(cls, architecture: str, config: Any) -> None:
        if not architecture.endswith(cls.job):
            raise Unsuited(ANOTHER_KIND)
        if not _has_our_layers(config, cls.job):
            raise Unsuited("its layers have a form that no head of ours has")

    def stock_state(self, name: str, model: MultitaskModel) -> dict[str, Tensor]:
        from minbert_fast.model.stock_loading import load_with_head

        stock = load_with_head(name, self.job, model.bert)
        if model.family.token_head_activation:
            weights = model.family.classifier_weights(stock)
        else:
            weights = list(_own_layers(stock)[0].parameters())
        names = STOCK_WEIGHTS[-len(weights) :]
        return {key: weight.detach() for key, weight in zip(names, weights, strict=True)}

    def exporter(self, saved: "Saved") -> Exporter:
        from minbert_fast.model.saving import save_stock
        from minbert_fast.model.stock import name_outputs, with_our_encoder

        family, config = saved.model.family, copy.deepcopy(saved.model.bert.config)
        family.set_classifier(config, "cls")
        name_outputs(config, self.output_names)
        if not _has_our_layers(config, self.job):
            raise InputError(
                f"{self.task.name} has no stock form: transformers has no {config.model_type} "
                "with such a head"
            )

        def write(folder: Path, name: str) -> str:
            head: Any = saved.model.heads[self.task.name]
            stock = with_our_encoder(saved, config, self.job)
            for layer, ours in zip(_own_layers(stock), [*head.hidden, head.output], strict=True):
                layer.load_state_dict(ours.state_dict())
            save_stock(stock, folder)
            return self.program(name)

        return write


def _own_layers(stock: Any) -> list[nn.Linear]:
    of_the_encoder = set(stock.base_model.modules())
    return [x for x in stock.modules() if isinstance(x, nn.Linear) and x not in of_the_encoder]


def _has_our_layers(config: Any, job: str) -> bool:
    from minbert_fast.model.stock_loading import skeleton

    if not isinstance(family := of_config(config), Unlisted):
        return not family.token_head_activation or family.classifier(config) is not None
    if hasattr(config, RUNS_OWN_CODE) or (stock := skeleton(config, job)) is None:
        return False
    layers, encoder = _own_layers(stock), stock.base_model
    return len(layers) == 1 and {*stock.parameters()} == {
        *encoder.parameters(),
        *layers[0].parameters(),
    }
