"""Small random models of any family, and runs that start from them."""

import transformers

from tests.models import randomised, tiny_config
from tests.training.jobs import Run


def stock_model(model_type, head="", **config):
    auto = getattr(transformers, f"AutoModel{head}")
    return randomised(auto.from_config(tiny_config(model_type, **config))).eval()


def run_from(model_type, tiny_bert, folder, head="ForMaskedLM", **config):
    """With the vocabulary of `tiny_bert`."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_bert)
    config |= {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id}
    model = stock_model(model_type, head, **config)
    if getattr(model.config, "type_vocab_size", 0) < 2:
        tokenizer.model_input_names = ["input_ids", "attention_mask"]
    tokenizer.init_kwargs["model_input_names"] = tokenizer.model_input_names
    for each in (tokenizer, model):
        each.save_pretrained(folder / "start")
    return Run(folder / "start", folder / "run", config=None, is_fixed=True)
