"""BERT's tokenizer, from the `tokenizers` library alone."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, processors

from minbert_fast.data.tokenising import Bare
from minbert_fast.model.bare import require
from minbert_fast.model.files import model_file, model_json

_SPECIAL = {f"{name}_token": f"[{name.upper()}]" for name in ("pad", "unk", "cls", "sep", "mask")}
_CLASSES = [
    f"{name}Tokenizer{end}" for name in ("Bert", "DistilBert", "Electra") for end in ("", "Fast")
]
_NORMALISING: dict[str, Any] = {
    "do_lower_case": True,
    "tokenize_chinese_chars": True,
    "strip_accents": None,
}
# Every key that its config may have, with the values that change nothing.
_USUAL: dict[str, Any] = {
    **{key: [token] for key, token in _SPECIAL.items()},
    **{key: [None, [], {}] for key in ("extra_special_tokens", "never_split", "init_inputs")},
    "model_specific_special_tokens": [{}],
    "tokenizer_class": _CLASSES,
    "truncation_side": ["right"],
    "padding_side": ["right"],
    "backend": ["tokenizers"],
}
_HARMLESS = {
    *("model_max_length", "max_len", "name_or_path", "is_local", "local_files_only"),
    *("do_basic_tokenize", "clean_up_tokenization_spaces", "model_input_names"),
    *("max_length", "stride", "truncation_strategy", "pad_to_multiple_of", "pad_token_type_id"),
}
_PLAIN = dict.fromkeys(("lstrip", "rstrip", "single_word", "normalized"), False)
_NO_LIMIT = int(1e30)  # As in transformers.


class _Encoded(NamedTuple):
    encodings: list[Any]

    @property
    def input_ids(self) -> list[int]:
        (encoding,) = self.encodings
        return encoding.ids


class BareTokenizer(Bare):
    """What prediction uses of transformers' tokenizer, under the same names."""

    is_fast, truncation_side = True, "right"

    def __init__(self, name: str | Path) -> None:
        self.settings = settings = _settings(name)
        self.model_max_length = settings.get("model_max_length", settings.get("max_len", _NO_LIMIT))
        vocabulary, marks = _vocabulary(name), list(_SPECIAL.values())
        require(all(mark in vocabulary for mark in marks) and len(vocabulary) > len(marks))
        for place, token in settings.pop("added_tokens_decoder", {}).items():
            _require_usual_token(token, int(place), vocabulary)
        lower_case, chinese, accents = (settings.get(key, x) for key, x in _NORMALISING.items())
        own = self.backend_tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
        own.normalizer = normalizers.BertNormalizer(True, chinese, accents, lower_case)
        own.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        own.post_processor = processors.TemplateProcessing(
            "[CLS] $A [SEP]",
            "[CLS] $A [SEP] $B:1 [SEP]:1",
            [(mark, vocabulary[mark]) for mark in ("[CLS]", "[SEP]")],
        )
        own.add_special_tokens([AddedToken(mark, normalized=False) for mark in marks])

    def __len__(self) -> int:
        return self.backend_tokenizer.get_vocab_size(with_added_tokens=False)

    def __call__(
        self,
        text: str | list[str],
        second: str | None = None,
        *,
        add_special_tokens: bool = True,
        truncation: bool = False,
        max_length: int = 0,
        verbose: bool = False,
    ) -> _Encoded:
        own = self.backend_tokenizer
        if truncation:
            own.enable_truncation(max_length)
        else:
            own.no_truncation()
        if isinstance(text, str):
            return _Encoded([own.encode(text, second, add_special_tokens=add_special_tokens)])
        return _Encoded(own.encode_batch(text, add_special_tokens=add_special_tokens))

    def as_stock(self) -> Any:
        import transformers

        own = {key: x for key, x in self.settings.items() if key in _NORMALISING}
        vocabulary = self.backend_tokenizer.get_vocab()
        return transformers.BertTokenizer(vocabulary, model_max_length=self.model_max_length, **own)


def _settings(name: str | Path) -> dict[str, Any]:
    settings = model_json(name, "tokenizer_config.json")
    require(isinstance(settings, dict))
    for key in settings.keys() - {*_HARMLESS, *_NORMALISING, "added_tokens_decoder"}:
        require(settings[key] in _USUAL.get(key, ()))
    require(not model_json(name, "added_tokens.json"))
    for key, token in (model_json(name, "special_tokens_map.json") or {}).items():
        given = token if isinstance(token, dict) else {"content": token, **_PLAIN}
        require(given == {"content": _SPECIAL.get(key), **_PLAIN})
    return settings


def _vocabulary(name: str | Path) -> dict[str, int]:
    if path := model_file(name, "tokenizer.json"):
        stored = json.loads(path.read_bytes())
        require(stored["model"].get("type", "WordPiece") == "WordPiece")
        require((stored.get("truncation") or {}).get("direction", "Right") == "Right")
        vocabulary = stored["model"]["vocab"]
        for token in stored["added_tokens"]:
            _require_usual_token(token, token.pop("id"), vocabulary)
        return vocabulary
    require(path := model_file(name, "vocab.txt"))
    return models.WordPiece.read_file(str(path))


def _require_usual_token(token: dict[str, Any], place: int, vocabulary: dict[str, int]) -> None:
    content = token["content"]
    require(content in _SPECIAL.values() and vocabulary.get(content) == place)
    require(token == {"content": content, "special": True, **_PLAIN})
