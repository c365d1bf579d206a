"""The private names of torch, transformers and peft that normfast uses, and where it uses them."""

import ast
import inspect
import re
from pathlib import Path

import peft
import pytest
import torch
from transformers import GenerationMixin, XLNetLMHeadModel

import normfast
from normfast.models import internals
from tests import tiny

PACKAGE = Path(normfast.__file__).parent
HOOKS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")


def compiled_in_place():
    module = torch.nn.Identity()
    module.compile()
    return module


def after_load_adapter():
    model = tiny.model("llama")
    model.add_adapter(peft.LoraConfig())
    return model


OWNERS = {
    **{f"_{kind}": torch.nn.Identity for kind in HOOKS},
    **{f"_global_{kind}": lambda: torch.nn.modules.module for kind in HOOKS},
    **dict.fromkeys(["_modules", "_buffers", "_parameters"], torch.nn.Identity),
    **dict.fromkeys(["_version", "_base"], lambda: torch.empty(1)),
    "_cdata": lambda: torch.empty(1).untyped_storage(),
    "_storage_Use_Count": lambda: torch._C,
    "_compiled_call_impl": compiled_in_place,
    "_orig_mod": lambda: torch.compile(torch.nn.Identity()),
    "_python_dispatch": lambda: torch.utils,
    "_to_copy": lambda: torch.ops.aten,
    "_pytree": lambda: torch.utils,
    "_hf_peft_config_loaded": after_load_adapter,
    "_attn_implementation": lambda: tiny.model().config,
    "_extract_generation_mode_kwargs": lambda: GenerationMixin,
    **dict.fromkeys(["_sample", "_beam_search"], lambda: GenerationMixin),
    "_prefill": lambda: GenerationMixin,
    "_update_model_kwargs_for_generation": lambda: GenerationMixin,
    "_reorder_cache": lambda: XLNetLMHeadModel,
}


@pytest.mark.parametrize("name", OWNERS)
def test_the_private_name_still_exists(name):
    owner = OWNERS[name]()
    assert hasattr(owner, name), f"{name} is gone from {owner!r:.60}: mend models/internals.py"


def test_transformers_still_notes_its_renamings_of_weights(tmp_path):
    model = type(tiny.model()).from_pretrained(tiny.save_model(tmp_path))
    assert "_weight_conversions" in vars(model), "mend forget_adapter in models/internals.py"


def test_the_private_methods_take_the_arguments_that_they_are_given():
    inspect.signature(GenerationMixin._prefill).bind(*"abcd", is_first_iteration=True)
    assert internals.needs_synced_steps(tiny.model(), True)
    update = GenerationMixin._update_model_kwargs_for_generation
    assert inspect.signature(update).bind(*"abc", is_encoder_decoder=False)


def private_names(path):
    """Return the private names that a file reads from other objects, and those that it defines."""
    used, defined = set(), set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute):
            is_own = getattr(node.value, "id", None) == "self" and isinstance(node.ctx, ast.Store)
            (defined if is_own else used).add(node.attr)
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            defined.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            defined.add(node.id)
        elif isinstance(node, ast.Constant):
            used.add(str(node.value))
        elif isinstance(node, ast.ImportFrom):
            used |= {*node.module.split("."), *(alias.name for alias in node.names)}
    named_tuples = {"_replace", "_asdict", "_fields"}
    return {x for x in used if re.fullmatch(r"_[a-z]\w*[a-z]", x)} - named_tuples, defined


def test_one_file_has_them_all_and_each_is_tested():
    found = {path: private_names(path) for path in PACKAGE.rglob("*.py")}
    own = {"_cpu", "_cuda", "_meanings", "_normfast_reward"}  # which are defined by a string
    own |= {"_reward", "_second_judge", "_type"}  # the ends of columns' names, and Parquet's key
    own = own.union(*(defined for _, defined in found.values()))
    foreign = {path: used - own for path, (used, _) in found.items() if used - own}
    assert foreign.pop(Path(internals.__file__)) <= {*OWNERS, "_weight_conversions", "_mask_length"}
    assert not foreign
