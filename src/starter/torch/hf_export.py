"""exports/hf and exports/best_hf: the final and the best model, for `from_pretrained`."""

import copy
import json
import logging
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from safetensors.torch import load_file

from starter.torch.probes import is_transformers
from trainkeel.engine import LiveRun

log = logging.getLogger(__name__)


def export_hf(
    run: LiveRun, build: Callable[[], Any] | None = None, padding_side: str | None = None
) -> None:
    """Call it in a task's `on_finish`. It does nothing for a model that isn't from transformers.

    `build` makes a new model on the CPU, as `setup.model` does by default. A classifier gives the
    `padding_side` on which its logits don't depend on the padding.
    """
    if not is_transformers(run.state["model"]):
        return
    for file, folder in export_folders(run, "hf"):
        model = run.state["model"]
        weights: Any = load_file(file)
        if hasattr(model, "merge_and_unload"):
            from starter.torch.pretrained import merged

            # In a new copy, as the run's may be sharded. Half precision would round the sum.
            model = (build or run.task.setup.model)().float()
            model.load_state_dict(weights, strict=False)  # a tied weight is there once
            model, weights = merged(model), None
        tokenizer = trained_tokenizer(run)
        if model.can_generate():
            model.generation_config = _generation_config(model, tokenizer)
        _set_for_inference(model.config)
        model.save_pretrained(folder, state_dict=weights)
        if tokenizer and padding_side:
            padding = model.config.get_text_config().pad_token_id
            tokenizer.pad_token = tokenizer.convert_ids_to_tokens(padding)
            tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = padding_side
        if tokenizer:
            tokenizer.save_pretrained(folder)


def export_folders(run: LiveRun, name: str) -> Iterator[tuple[Path, Path]]:
    """On rank 0, yields the file of the final weights, and then of the best, with a folder to fill.

    Those weights are whole, however the run was sharded. Once filled, the folder takes the place
    of exports/NAME or exports/best_NAME.
    """
    for export, title in (("model", name), ("best", f"best_{name}")) if run.rank == 0 else ():
        file, folder = run.path / f"{export}.safetensors", run.path / "exports" / title
        draft = folder.with_name(f".{title}.next")
        shutil.rmtree(draft, ignore_errors=True)
        if file.exists():
            yield file, draft
            for written in draft.glob("*.safetensors"):  # the library lets only the owner read them
                shutil.copymode(file, written)
        shutil.rmtree(folder, ignore_errors=True)
        if file.exists():
            draft.rename(folder)
            log.info(f"Wrote {folder}, for from_pretrained.")


def trained_tokenizer(run: LiveRun) -> Any:
    """Returns the tokenizer that made the data, with the template that was used, or None."""
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    config = yaml.safe_load((run.path / "config.yaml").read_bytes())
    name = _first(config["data"], "tokenizer")
    if isinstance(name, str) and (path := Path(name).expanduser()).is_file():
        tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(path))
    elif isinstance(name, str):
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    else:  # the data is bytes, or tokens that may be the model's own
        tokenizer = None
        with suppress(OSError, ValueError):
            name = run.state["model"].name_or_path
            tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        if not tokenizer or len(tokenizer) != run.task.setup.data.num_classes:
            return None
    derived = json.loads((run.path / "data.json").read_bytes())["derived"]
    tokenizer.chat_template = _first(derived, "chat_template") or tokenizer.chat_template
    return tokenizer


def _first(tree: Any, key: str) -> Any:
    """Returns the first value under that key, at any depth, as in a mixture's sources."""
    if not isinstance(tree, dict):
        return None
    found = [tree.get(key), *(_first(branch, key) for branch in tree.values())]
    return next(filter(None, found), None)


def _set_for_inference(config: Any) -> None:
    text = config.get_text_config()
    if getattr(text, "output_router_logits", False):  # its loss fails when padded prompts generate
        text.output_router_logits = False
    # from_pretrained would choose sdpa, which leaves out a cap on the attention's scores.
    if getattr(text, "attn_logit_softcapping", None) and config._attn_implementation != "sdpa":
        config.attn_implementation = "eager"


def _generation_config(model: Any, tokenizer: Any) -> Any:
    """Returns the model's, made to stop at the tokens that end a text or an answer."""
    from jinja2 import TemplateError
    from transformers import GenerationConfig

    config = copy.deepcopy(model.generation_config)
    try:
        config.validate(strict=True)
    except ValueError as error:  # some published ones load, and can't be saved
        log.warning(f"The export has default settings for generating: {error}")
        config = GenerationConfig(eos_token_id=config.eos_token_id)
    if not tokenizer:
        return config
    own = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
    special = {n for n, token in tokenizer.added_tokens_decoder.items() if token.special}
    ends = [*(n for n in own if n in special), tokenizer.eos_token_id]
    if tokenizer.chat_template:
        turns = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "ANSWER"}]
        with suppress(TemplateError, ValueError):
            rest = tokenizer.apply_chat_template(turns, tokenize=False).partition("ANSWER")[2]
            ends += [n for n in tokenizer.encode(rest, add_special_tokens=False) if n in special][
                :1
            ]
    ends = [n for n in dict.fromkeys(ends) if n is not None]
    config.eos_token_id = ends or config.eos_token_id
    return config
