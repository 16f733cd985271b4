"""Tells a model's PEFT adapters from the model under them."""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from transformers import PreTrainedModel

from kvtrie.transformers.attributes import plain_attributes

# With these, a token's KV depends only on the tokens up to it and on what the adapter's layers hold.
_KNOWN_KINDS = frozenset(
    {"LORA", "ADALORA", "IA3", "LOHA", "LOKR", "OFT", "BOFT", "HRA", "VERA", "VBLORA", "RANDLORA", "FOURIERFT"}
    | {"C3A", "MISS", "ROAD", "SHIRA", "LN_TUNING", "TRAINABLE_TOKENS"}
)


def unwrapped(model: Any) -> Any:
    """The transformers model inside a wrapper, such as PEFT's or that of `torch.compile`."""
    refuse_unknown_kinds(model)
    if inner := [module for module in model.modules() if isinstance(module, PreTrainedModel)]:
        return inner[0]
    raise TypeError(f"the model must be a transformers PreTrainedModel, not {type(model).__name__}")


def refuse_unknown_kinds(model: Any) -> None:
    for name, config in _configs(model).items():
        kind = config.peft_type.name
        if kind == "LORA" and config.alora_invocation_tokens:
            kind = "activated LoRA"
        if kind not in _KNOWN_KINDS:
            raise ValueError(f"the adapter {name!r} is of the kind {kind}, whose KV may depend on more than its prefix")


def base_modules(module: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """As `named_modules` would be with no adapter loaded."""
    while (inner := _under(module)) is not None:
        module = inner
    yield path, module
    for name, child in module.named_children():
        yield from base_modules(child, f"{path}.{name}")


def base_tensors(root: Any) -> dict[str, torch.Tensor]:
    """As `state_dict` would be with no adapter loaded."""
    if (inner := _under(root)) is not None:
        return base_tensors(inner)
    layers = {path: module for path, module in root.named_modules() if _under(module) is not None}
    tensors: dict[str, torch.Tensor] = {}
    done = set()
    for name, tensor in root.state_dict(keep_vars=True).items():
        prefixes = (name[:end] for end, letter in enumerate(name) if letter == ".")
        if (path := next(filter(layers.__contains__, prefixes), None)) is None:
            tensors[name] = tensor
        elif path not in done:
            done.add(path)
            tensors |= {f"{path}.{rest}": x for rest, x in base_tensors(layers[path]).items()}
    return tensors


def active_adapters(model: Any) -> tuple[list[Any], dict[str, torch.Tensor]]:
    """The settings and the tensors of the adapters that a pass would apply, whatever they are called."""
    refuse_unknown_kinds(model)
    names = set(_configs(model))
    settings: list[Any] = []
    tensors: dict[str, torch.Tensor] = {}
    for path, layer in model.base_model.named_modules():
        if (inner := _under(layer)) is None or (layer.disable_adapters and not layer.merged_adapters):
            continue
        if not names:
            raise ValueError(f"{path} is an adapter's layer, but the model has no peft_config to tell its kind")
        used = [*layer.active_adapters, *layer.merged_adapters]
        # An adapter in use goes by its place in that list, and any other is left out.
        aliases = dict.fromkeys(names) | {name: f"#{used.index(name)}" for name in used}
        parts = list(_parts(layer, inner, aliases, path))
        own = {
            f"{where}.{alias}": tensor
            for where, part in parts
            for name, tensor in (*part.named_parameters(recurse=False), *part.named_buffers(recurse=False))
            if (alias := aliases.get(name, name))
        }
        if any("#" in name for name in own):
            tensors |= own
            settings.append((layer.disable_adapters, len(layer.merged_adapters)))
            settings += [(where, _settings(part, aliases)) for where, part in parts]
    return settings, tensors


def _configs(model: Any) -> dict[str, Any]:
    return {name: x for module in (model, model.base_model) for name, x in getattr(module, "peft_config", {}).items()}


def _under(module: Any) -> Any:
    """The module that an adapter's layer wraps, or None for any other."""
    if "peft" not in sys.modules:
        return None
    if isinstance(module, sys.modules["peft.tuners.tuners_utils"].BaseTunerLayer):
        return module.base_layer
    if isinstance(module, sys.modules["peft.utils.other"].AuxiliaryTrainingWrapper):
        return module.original_module
    return None


def _parts(module: Any, inner: Any, aliases: dict[str, str | None], path: str) -> Iterator[tuple[str, Any]]:
    yield path, module
    for name, child in module.named_children():
        if child is not inner and (alias := aliases.get(name, name)):
            yield from _parts(child, inner, aliases, f"{path}.{alias}")


def _settings(module: Any, aliases: dict[str, str | None]) -> dict[str, Any]:
    def renamed(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {alias: x for name, x in value.items() if (alias := aliases.get(name, name))}

    # `kwargs` is what the layer of whichever adapter came first was made with.
    attributes = plain_attributes(module).items()
    return {name: renamed(value) for name, value in attributes if name not in ("merged_adapters", "kwargs")}
