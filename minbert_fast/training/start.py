"""What the starting model has learnt besides its encoder, and how much of that a run keeps."""

from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor

from minbert_fast.course.tasks import BUILT_IN
from minbert_fast.data.examples import Examples
from minbert_fast.kinds.head import HeadSpec, Model
from minbert_fast.kinds.keeping import ANOTHER_KIND, Kept, Unsuited
from minbert_fast.kinds.kind import Kind, Task
from minbert_fast.model.files import DESCRIPTION, HEADS_FILE, loading, model_file, model_json
from minbert_fast.settings.default_recipe import FIRST_TO_KEEP_HEADS
from minbert_fast.settings.loading import Config
from minbert_fast.settings.task import TaskSettings

_STOCK_HEADS = (
    *("ForSequenceClassification", "ForTokenClassification"),
    *("ForQuestionAnswering", "ForMultipleChoice"),
)


class Start:
    def __init__(self, config: Config) -> None:
        self._settings, name = config.settings, config.settings.model
        self.name = str(Path(name).expanduser()) if name[:1] == "~" else name
        # A run that began under an earlier release goes on as it began.
        self.keeps_parts = config.default_recipe >= FIRST_TO_KEEP_HEADS
        self.kept: dict[str, Kept] = {}  # By the name of the run's task.
        # By an earlier head's name: why it is not kept.
        self._reasons: dict[str, list[str]] = defaultdict(list)

    def widen(self, task: Task, chosen: TaskSettings) -> Kind:
        """Finds the head that the task goes on from. Returns the kind that they share."""
        suited = {}
        for name in [task.name] if task.name in self._heads else self._heads:
            try:
                suited[name] = self._keep(name, task, chosen)
            except Unsuited as reason:
                self._reasons[name].append(f"for {task.name}, {reason}")
        if len(suited) == 1:
            (self.kept[task.name],) = suited.values()
            return self.kept[task.name].labels
        for name in suited:
            self._reasons[name].append(
                f"several suit {task.name}; give the task the name of the one to keep"
            )
        return task.kind

    def notes(self) -> list[str]:
        notes, used = [], set()
        for task, kept in self.kept.items():
            used.add(name := self._name_of(kept))
            notes.append("; ".join([f"{task} goes on from {self._title(name)}", *kept.remarks]))
        for name in self._heads:
            if name not in used:
                reasons = "; ".join(self._reasons.get(name, ["the run has no such task"]))
                notes.append(f"Not kept: {self._title(name)}: {reasons}")
        return notes

    def fill_heads(self, model: Model, train: Mapping[str, Examples], notes: list[str]) -> None:
        for task, spec in model.specs.items():
            if (kept := self.kept.get(task)) is None:
                spec.start(self.name, model, notes)
                if task in train:
                    spec.start_at_frequencies(model.heads[task], train[task])
                continue
            with loading(self.name):
                earlier = self._weights(kept, model)
                model.heads[task].load_state_dict(kept.state(earlier, spec))

    @cached_property
    def _heads(self) -> dict[str, HeadSpec | None]:
        """By their tasks' names. A stock model's has its class's name, and no spec yet."""
        if not self.keeps_parts:
            return {}
        with loading(self.name):
            if path := model_file(self.name, DESCRIPTION):
                # Imported here, as they bring in transformers.
                from minbert_fast.inference.loading import read_spec
                from minbert_fast.model.saving import read_description

                return dict(read_description(path, read_spec)[0])
        classes = self._config.get("architectures") or ()
        return {name: None for name in classes if name.endswith(_STOCK_HEADS)}

    @cached_property
    def _config(self) -> dict[str, Any]:
        """transformers reports a config that is missing or of the wrong form."""
        with loading(self.name):
            config = model_json(self.name, "config.json")
        return config if isinstance(config, dict) else {}

    @cached_property
    def _stock_config(self) -> Any:
        from minbert_fast.model.stock_loading import load_config, quietly

        with loading(self.name), quietly():
            return load_config(self.name, self._settings.trust_remote_code)

    def _keep(self, name: str, task: Task, chosen: TaskSettings) -> Kept:
        if not chosen.keep_head:
            raise Unsuited("keep_head is false")
        if self._settings.layers and self._settings.layers != self._stock_config.num_hidden_layers:
            raise Unsuited("layers leaves out the layer that it reads")
        head_class, is_stock = task.kind.head_class(), self._heads[name] is None
        earlier = self._heads[name] or head_class.of_stock(name, self._stock_config, task)
        if type(earlier) is not head_class:
            raise Unsuited(ANOTHER_KIND)
        if part := earlier.unknown_part():
            raise Unsuited(f"it uses {part}, which is not registered")
        if earlier.task.is_pair != task.is_pair:
            raise Unsuited(f"it reads {'a pair' if earlier.task.is_pair else 'one text'}")
        may_widen = not chosen.classes and task.name not in BUILT_IN
        kept = earlier.kept_for(task, chosen.loss, is_stock, may_widen)
        for key, value in kept.settings.items():
            if chosen.states(key) and getattr(chosen, key) != value:
                raise Unsuited(f"its {key} is {value}, and the settings say {getattr(chosen, key)}")
        return kept

    def _name_of(self, kept: Kept) -> str:
        return next(name for name, spec in self._heads.items() if spec in (None, kept.earlier))

    def _title(self, name: str) -> str:
        return f"the head {'for ' if self._heads[name] else ''}{name} of {self.name}"

    def _weights(self, kept: Kept, model: Model) -> dict[str, Tensor]:
        if not self._heads[name := self._name_of(kept)]:
            return kept.earlier.stock_state(self.name, model)
        if (path := model_file(self.name, HEADS_FILE)) is None:
            raise FileNotFoundError(f"{HEADS_FILE} is missing")
        own = {key: x for key, x in load_file(path).items() if key.startswith(f"{name}.")}
        return {key.removeprefix(f"{name}."): tensor for key, tensor in own.items()}
