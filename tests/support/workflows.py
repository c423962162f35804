"""Steps that several tests take with a model: loading it, comparing a training step, adding LoRA, and compiling it."""

import copy
import statistics
from collections import Counter

import peft
import pytest
import torch
import torch._inductor.config

import warpgemm as wg
from support.families import build
from warpgemm import _backend


def assert_same_step(ours, theirs, tolerance):
    assert ours.keys() == theirs.keys()
    largest = max(value.norm() for value in theirs.values())
    for name, want in theirs.items():  # softmax ignores a key's bias, so that gradient is rounding noise
        assert (ours[name] - want).norm() <= tolerance * max(want.norm(), 1e-3 * largest), name


def assert_as_accurate(ours, theirs, exact):
    """Softmax ignores a key's bias, so that gradient is rounding noise."""
    floor = 1e-6 * exact["output"].norm()
    errors = [
        {name: (result[name].double() - want).norm() + floor for name, want in exact.items()}
        for result in (ours, theirs)
    ]
    ratios = {
        name: float(errors[0][name] / errors[1][name])
        for name in exact
        if not name.endswith(("k_proj.bias", "key.bias"))
    }
    assert statistics.geometric_mean(ratios.values()) <= 1.2
    assert max(ratios.values()) <= 2.5, max(ratios, key=ratios.get)


def pretrained(kind, name, **keywords):
    try:
        return kind.from_pretrained(name, **keywords)
    except OSError as error:
        pytest.skip(f"cannot fetch {name}: {error}")


def adapt(model, targets="all-linear", **settings):
    torch.manual_seed(3)
    config = peft.LoraConfig(r=4, lora_alpha=12, target_modules=targets, init_lora_weights=False, **settings)
    return peft.get_peft_model(model, config)


def pair(family, device, converts_first=True, dtype=torch.float32, **settings):
    """An adapted model that is converted, one that is not, and their input."""
    model, x = build(family, device, dtype)
    theirs = adapt(copy.deepcopy(model), **settings)
    if converts_first:
        return adapt(wg.convert(model, force=True), **settings), theirs, x
    return wg.convert(adapt(model, **settings), force=True), theirs, x


def rewritten(function, **settings):
    """The function on the backend's graph, without Inductor, and a count of that graph's ops."""
    ops = Counter()

    def backend(module, inputs):
        _backend.rewrite(module)
        for inner in module.modules():
            names = [str(node.target) for node in inner.graph.nodes] if isinstance(inner, torch.fx.GraphModule) else []
            ops.update(name.split(".")[1] for name in names if name.startswith("warpgemm."))
        return module

    return torch.compile(function, backend=backend, fullgraph=True, **settings), ops


def settings():
    return {name: repr(value) for name, value in torch._inductor.config.get_config_copy().items()}
