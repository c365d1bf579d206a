"""The one writer of language models. Plain transformers opens its result, with the same logits."""

import copy
import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import GenerationConfig

from normfast import storage
from normfast.models import adapters
from normfast.models.load import quietly
from normfast.models.tokens import eos_ids
from normfast.notices import warn


def _save_for_generation(folder: Path, model: Any, tokenizer: Any) -> None:
    """Save the tokenizer, and a generation config that ends a text where training did."""
    config = copy.deepcopy(model.generation_config)
    listed = config.eos_token_id
    listed = [x for x in (listed if isinstance(listed, list) else [listed]) if x is not None]
    if unlisted := sorted(eos_ids(model, tokenizer) - set(listed)):
        config.eos_token_id = [*listed, *unlisted]
    # Not save_pretrained, which refuses what generate accepts, such as a temperature while greedy.
    config.to_json_file(folder / "generation_config.json", keys_to_pop=["compile_config"])
    tokenizer.save_pretrained(folder)


def _write(folder: Path, model: Any, tokenizer: Any, **options: Any) -> None:
    inner = adapters.unwrapped(model)
    own, inner.generation_config = inner.generation_config, GenerationConfig()
    with quietly():
        try:
            model.save_pretrained(folder, **options)
        finally:
            inner.generation_config = own
        _save_for_generation(folder, inner, tokenizer)


def _unshared_state(model: Any) -> dict[str, Tensor]:
    """Return the state, with a copy of each shared tensor that the architecture does not tie.

    LoRA's `layer_replication` makes those, and `save_pretrained` refuses them.
    """
    state, seen = model.state_dict(), set()
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if name in state and name not in model.all_tied_weights_keys:
            state[name] = parameter.detach().cpu().clone() if parameter in seen else state[name]
            seen.add(parameter)
    return dict(state)


def save_model(folder: Path, model: Any, tokenizer: Any) -> None:
    """Save `model`, with any adapter merged in, and its tokenizer. `model` is left as it is."""
    plain = adapters.merged(model, to_cpu=True)
    _write(folder, plain, tokenizer, state_dict=_unshared_state(plain))


def _is_loaded_from(weight: Tensor, stored: Tensor) -> bool:
    """Whether `weight` has the stored values, perhaps rounded to half precision on the way."""
    weight, dtypes = weight.cpu(), (stored.dtype, torch.bfloat16, torch.float16)
    return any(torch.equal(stored.to(dtype).to(weight.dtype), weight) for dtype in dtypes)


def _changed_weights(model: Any) -> dict[str, Tensor] | None:
    """Return the base model's weights that are not as in its files, or None if those are not here.

    Resizing the embeddings changes some, and so does training the loaded model in place.
    """
    inner, config = adapters.unwrapped(model), next(iter(model.peft_config.values()))
    options = {"revision": config.revision, "local_files_only": True, "use_safetensors": True}
    if not (name := config.base_model_name_or_path or inner.name_or_path):
        return None
    try:
        with torch.random.fork_rng(devices=[]), quietly():
            base = type(inner).from_pretrained(name, dtype="auto", **options)
    except (OSError, RuntimeError, ValueError):
        return None
    stored = {adapters.plain_name(key): p.detach() for key, p in base.named_parameters()}
    if adapters.rewrites_base(inner):  # it does so again when it is loaded
        tables = {base.get_input_embeddings().weight, base.get_output_embeddings().weight}
        stored = {key: p.detach() for key, p in base.named_parameters() if p in tables}
    trained = set(adapters.trained_names(inner))
    return {
        adapters.PREFIX + key: p.detach().cpu().contiguous()
        for key, p in inner.named_parameters()
        if key not in trained
        and (own := stored.get(adapters.plain_name(key))) is not None
        and not _is_loaded_from(p.detach(), own)
    }


def save_adapter(folder: Path, model: Any, tokenizer: Any) -> None:
    """Save the adapter for peft, with each weight of the base model that has changed in memory.

    A base model in a folder is named by its absolute path.
    """
    changed = _changed_weights(model)
    _write(folder, model, tokenizer, save_embedding_layers="auto" if changed is None else False)
    for path in folder.rglob(adapters.WEIGHTS) if changed else ():
        with storage.atomic(path) as draft:
            save_file((changed or {}) | load_file(path), draft, metadata={"format": "pt"})
    for path in folder.rglob("adapter_config.json"):
        config = json.loads(path.read_text(encoding="utf-8"))
        if (base := config.get("base_model_name_or_path")) and Path(base).is_dir():
            config["base_model_name_or_path"] = str(Path(base).resolve())
            path.write_text(json.dumps(config, indent=2), encoding="utf-8")


def rehearse_saving(model: Any, tokenizer: Any, adapter: Any = None) -> None:
    """Do all of `save_model` but write the weights, so as to fail before training and not after."""
    try:
        plain = adapters.merged(model, to_cpu=True)
        with tempfile.TemporaryDirectory() as folder, quietly():
            _write(Path(folder), plain, tokenizer, state_dict={})
            GenerationConfig.from_pretrained(folder)
            if adapter is not None:
                save_adapter(Path(folder, "adapter"), adapter, tokenizer)
            with torch.device("meta"):
                reopened = type(plain)(type(plain.config).from_pretrained(folder))
    except (ValueError, TypeError, NotImplementedError, RuntimeError) as error:
        raise ValueError(f"the model could not be saved after training: {error}") from error
    if extra := plain.state_dict().keys() - reopened.state_dict().keys():
        warn(
            f"{type(plain).__name__} has no {min(extra)} of its own, so from_pretrained will "
            "leave that out of the saved model",
        )
