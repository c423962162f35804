"""`convert(fuse_loss=True)`, and the compile backend's pattern for the loss."""

import copy
import gc
import os
import pickle
import weakref
from pathlib import Path

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from support.families import DECODER, FAMILIES, decoder
from support.loss import head, results
from support.oracle import our_ops, profiled, relative_error
from support.workflows import pretrained
from torch import nn

import warpgemm as wg
from warpgemm import _backend

MODELS = {
    **{name: FAMILIES[name].build for name in ("llama", "gpt2", "bert", "t5")},
    "a cap": lambda: hf.Gemma2ForCausalLM(hf.Gemma2Config(**DECODER, final_logit_softcapping=0.2)),
    "a factor": lambda: hf.CohereForCausalLM(hf.CohereConfig(**DECODER, logit_scale=7.0)),
    "a divisor": lambda: hf.GraniteForCausalLM(hf.GraniteConfig(**DECODER, logits_scaling=0.2)),
    "a bias": decoder("Phi"),
    "experts": lambda: hf.MixtralForCausalLM(hf.MixtralConfig(**DECODER, output_router_logits=True)),
}


def pair(name="llama", device="cpu", dtype=torch.float32):
    """The original, its converted copy, and a batch."""
    original = MODELS[name]().eval()
    if (bias := original.get_output_embeddings().bias) is not None:
        nn.init.normal_(bias)
    original.to(device, dtype)
    ids = torch.randint(3, 200, (3, 40), device=device)
    batch = {"input_ids": ids, "labels": ids.masked_fill(ids < 50, -100)}
    return original, wg.convert(copy.deepcopy(original), fuse_loss=True), batch


def gradients(model):
    return torch.cat([one.grad.flatten() for one in model.parameters() if one.grad is not None])


def assert_same_gradients(converted, original, tolerance=1e-5):
    assert relative_error(gradients(converted), gradients(original).double()) < tolerance


def has_computed(logits):
    return logits._call.reader is not None


def loss_line(model):
    return next(line for line in wg.report(model).splitlines() if line.startswith("(the loss"))


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_loss_the_gradients_and_the_logits_stay_the_same(device, dtype, name):
    original, converted, batch = pair(name, device, dtype)
    want, got = original(**batch), converted(**batch)
    want.loss.backward()
    got.loss.backward()
    assert not has_computed(got.logits)
    assert " fused " in loss_line(converted)
    tolerance = 1e-5 if dtype == torch.float32 else 0.03
    assert_same_gradients(converted, original, tolerance)
    for ours, theirs in [(got.loss, want.loss), (got.logits, want.logits)]:
        assert (ours.dtype, ours.shape, ours.requires_grad) == (theirs.dtype, theirs.shape, True)
        assert relative_error(ours, theirs.double()) < tolerance


@pytest.mark.parametrize(
    "keywords",
    [{"num_items_in_batch": 77}, {"ignore_index": 60}, {"return_dict": False}, {"logits_to_keep": 40}],
    ids=str,
)
def test_the_models_own_arguments_keep_their_meaning(keywords):
    original, converted, batch = pair()
    batch["labels"] = batch["input_ids"]
    batch["shift_labels"] = batch["input_ids"].flip(0) if "logits_to_keep" in keywords else None
    want, got = original(**batch, **keywords), converted(**batch, **keywords)
    torch.testing.assert_close(got[0], want[0])
    assert not has_computed(got[1])


def test_without_labels_the_logits_are_plain():
    original, converted, batch = pair()
    assert type(converted(batch["input_ids"]).logits) is torch.Tensor
    ids = batch["input_ids"][:1]
    assert torch.equal(*(model.generate(ids, max_new_tokens=4, do_sample=False) for model in (original, converted)))


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor):
        return tensor.view_as(tensor)

    @staticmethod
    def backward(context, gradient):
        return 2 * gradient


def changed_in_place(logits):
    scaled = logits * 2
    logits[:, 0] = 5
    return scaled + logits


@pytest.mark.parametrize(
    "use",
    [
        lambda logits: logits.logsumexp(-1),
        lambda logits: (logits.float() / 3).tanh()[:, 1:].reshape(-1, 200),
        lambda logits: F.cross_entropy(logits[:, 0], torch.arange(3)),
        lambda logits: torch.cat([logits, logits.detach()]),
        Doubled.apply,
        changed_in_place,
    ],
)
def test_a_further_loss_on_the_logits_gets_its_gradients(use):
    original, converted, batch = pair("a cap")
    for model in (original, converted):
        output = model(**batch)
        (output.loss + use(output.logits).square().mean()).backward()
    assert_same_gradients(converted, original)


@pytest.mark.parametrize(
    "read",
    [
        lambda logits: torch.tensor(logits.tolist()),
        lambda logits: torch.from_numpy(logits.detach().numpy()),
        lambda logits: pickle.loads(pickle.dumps(logits.detach())),
        lambda logits: copy.deepcopy(logits.detach()),
        lambda logits: torch.from_dlpack(logits.detach()),
        lambda logits: torch.compile(lambda values: values + 0, backend="aot_eager")(logits),
    ],
)
def test_every_way_to_read_the_logits_gets_their_values(read):
    original, converted, batch = pair()
    torch.testing.assert_close(read(converted(**batch).logits), original(**batch).logits)


@pytest.mark.parametrize("optimizer", [{}, {"fused": True}, "through data"], ids=str)
def test_logits_that_are_first_read_after_the_step_raise(optimizer):
    _, converted, batch = pair()
    early, late = converted(**batch), converted(**batch)
    want = early.logits + 0
    late.loss.backward()
    if isinstance(optimizer, dict):
        torch.optim.AdamW(converted.parameters(), **optimizer).step()
    else:
        converted.lm_head.weight.data.add_(0.01)
    assert torch.equal(early.logits, want)
    with pytest.raises(RuntimeError, match="Read them before the optimizer's step"):
        late.logits.argmax(-1)


@pytest.mark.parametrize(
    "change",
    [lambda layer: layer.bias.data.add_(0.1), lambda layer: layer.weight.data[-1].add_(0.1), nn.Module.bfloat16],
    ids=["the bias", "one word", "the dtype"],
)
def test_any_change_of_the_output_layer_is_noticed(change):
    _, converted, batch = pair("a bias")
    output = converted(**batch)
    change(converted.lm_head)
    with pytest.raises(RuntimeError, match="Read them before the optimizer's step"):
        output.logits.argmax(-1)


def test_a_detached_copy_outlasts_the_step():
    original, converted, batch = pair()
    kept = converted(**batch).logits.detach().clone()
    converted.lm_head.weight.data.add_(1)
    torch.testing.assert_close(kept + 0, original(**batch).logits)


@pytest.mark.parametrize("name", ["llama", "a cap", "a bias"])
def test_inference_mode_fuses_and_reads(device, name):
    original, converted, batch = pair(name, device)
    want, outside = original(**batch), converted(**batch)
    with torch.inference_mode():
        inside = converted(**batch)
        assert not has_computed(inside.logits)
        torch.testing.assert_close(inside.loss, want.loss)
        torch.testing.assert_close(outside.logits[:, :-1].exp(), want.logits[:, :-1].exp())
    for output in (inside, outside):
        torch.testing.assert_close(output.logits[:, 1:].exp(), want.logits[:, 1:].exp())


def test_a_gradient_hook_before_the_loss_takes_effect_and_a_later_one_warns():
    def own_loss(logits, labels, **_):
        logits.register_hook(lambda gradient: 3 * gradient)
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())

    original, converted, batch = pair()
    for hook in (torch.Tensor.retain_grad, lambda logits: logits.register_hook(print)):
        with pytest.warns(UserWarning, match="does not see the gradient"):
            hook(converted(**batch).logits)
    for model in (original, converted):
        model.loss_function = own_loss
        model(**batch).loss.backward()
    assert_same_gradients(converted, original)
    assert "in register_hook" in loss_line(converted)


def test_the_logits_memory_cannot_be_swapped_or_borrowed():
    _, converted, batch = pair()
    logits, other = converted(**batch).logits, torch.zeros(3, 40, 200)
    with pytest.raises(RuntimeError, match="cannot be assigned"):
        logits.data = other
    other.data = logits
    with pytest.raises(RuntimeError, match="no memory of their own"):
        other.sum()


def test_a_label_out_of_range_raises_on_the_cpu_and_no_tokens_give_nan():
    _, converted, batch = pair("a cap")
    with pytest.raises(IndexError, match="200"):
        converted(batch["input_ids"], labels=torch.full((3, 40), 200))
    converted.loss_function = lambda logits, labels, *_, **__: F.cross_entropy(
        logits[:, :0].flatten(0, 1), labels[0, :0]
    )
    assert converted(**batch).loss.isnan()


def test_report_notices_training_without_labels():
    _, converted, batch = pair()
    converted.train()(batch["input_ids"])
    assert "had no labels" in loss_line(converted)
    converted(**batch)
    assert " fused " in loss_line(converted)


def test_nothing_outlives_the_output():
    _, converted, batch = pair("a cap")
    gc.disable()
    try:
        call = weakref.ref(converted(**batch).logits._call)
        assert call() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("change", "fuses"),
    [
        (lambda logits: logits + torch.linspace(0, 3, 200), True),
        (lambda logits: logits[..., :150], False),
        (lambda logits: logits.clamp(-0.1, 0.1), False),
        (lambda logits: logits.mul_(3), False),
        (lambda logits: logits.tanh().tanh(), False),
        (lambda logits: -2 * logits, False),
        (Doubled.apply, False),
    ],
)
def test_a_model_that_does_anything_else_to_its_logits_stays_right(change, fuses):
    def own_loss(logits, labels, **_):
        return F.cross_entropy(change(logits)[:, :-1].flatten(0, 1), labels[:, 1:].flatten().clamp_max(149))

    original, converted, batch = pair()
    for model in (original, converted):
        model.loss_function = own_loss
        model(**batch).loss.backward()
    assert_same_gradients(converted, original)
    assert (" fused " if fuses else "its latest call read the logits") in loss_line(converted)


def test_report_suggests_the_option_for_a_large_vocabulary_and_names_an_obstacle():
    model = wg.convert(hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER | {"vocab_size": 32000})))
    assert "fuse_loss=True" in loss_line(model)
    assert "(the loss" not in wg.report(wg.convert(MODELS["llama"]()))
    hook = wg.convert(model, fuse_loss=True).lm_head.register_forward_hook(lambda *_: None)
    assert "its output layer has a hook" in loss_line(model)
    hook.remove()
    assert " fused " in loss_line(model)


def test_a_model_without_such_a_loss_is_refused_unchanged():
    model = nn.Sequential(nn.Linear(4, 4))
    with pytest.raises(ValueError, match="fuse_loss needs one of transformers' language models"):
        wg.convert(model, fuse_loss=True)
    assert type(model[0]) is nn.Linear


def test_copies_stay_fused_until_revert():
    original, converted, batch = pair()
    for model in (copy.deepcopy(converted), pickle.loads(pickle.dumps(converted)), wg.convert(converted)):
        assert our_ops(lambda model=model: model(**batch))["linear_cross_entropy"] == 1
    assert type(wg.revert(converted)) is type(original)
    assert vars(converted).keys() == vars(original).keys()


@pytest.mark.parametrize("is_converted_first", [False, True])
def test_lora(is_converted_first):
    original, converted, batch = pair()
    models = []
    for model in (original, converted if is_converted_first else copy.deepcopy(original)):
        torch.manual_seed(1)
        models.append(peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)))
    outputs = models[0](**batch), (models[1] if is_converted_first else wg.convert(models[1], fuse_loss=True))(**batch)
    for output in outputs:
        output.loss.backward()
    assert not has_computed(outputs[1].logits)
    assert_same_gradients(*models)


def test_a_compiled_model_gives_the_same_loss_and_a_compiled_decoder_keeps_the_fusion():
    torch.compiler.reset()
    original, converted, batch = pair()
    want = original(**batch).loss
    torch.testing.assert_close(torch.compile(converted, backend="aot_eager", fullgraph=True)(**batch).loss, want)
    converted.model.compile(backend="aot_eager")
    output = converted(**batch)
    torch.testing.assert_close(output.loss, want)
    assert not has_computed(output.logits)


def test_trainer_in_bf16_never_computes_the_logits(device, tmp_path):
    original, converted, batch = pair()
    data = [{"input_ids": ids, "labels": labels} for ids, labels in zip(*batch.values(), strict=True)] * 4
    losses = []
    for model in (original, converted):
        arguments = hf.TrainingArguments(
            tmp_path,
            max_steps=2,
            per_device_train_batch_size=3,
            gradient_accumulation_steps=2,
            bf16=True,
            use_cpu=device == "cpu",
            report_to=[],
            save_strategy="no",
        )
        with profiled() as events:
            losses.append(hf.Trainer(model, arguments, train_dataset=data).train().training_loss)
    names = [event.name for event in events]
    assert "warpgemm::linear_cross_entropy" in names
    assert "aten::log_softmax" not in names
    assert not has_computed(converted(**{key: one.to(converted.device) for key, one in batch.items()}).logits)
    assert losses[1] == pytest.approx(losses[0], rel=1e-3)


# A folder may stand in for the hub, on a machine with no network.
SMOLLM = os.environ.get("WARPGEMM_TEST_SMOLLM", "HuggingFaceTB/SmolLM2-135M")


@pytest.mark.exhaustive
def test_pretrained_smollm_has_the_same_loss_curve(device):
    text = (Path(__file__).parents[2] / "docs" / "api.md").read_text(encoding="utf-8")
    ids = pretrained(hf.AutoTokenizer, SMOLLM)(text * 2, return_tensors="pt").input_ids.to(device)
    curves = []
    for fuses in (False, True):
        model = pretrained(hf.AutoModelForCausalLM, SMOLLM, dtype=torch.float32).to(device)
        model = wg.convert(model, filter=lambda *_: False, fuse_loss=True) if fuses else model
        optimizer = torch.optim.AdamW(model.parameters(), 5e-5, fused=True)
        curves.append([])
        for batch in ids.split(64, 1)[:50]:
            with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
                loss = model(batch, labels=batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            curves[-1].append(loss.item())
    assert len(curves[0]) == 50
    assert curves[1] == pytest.approx(curves[0], rel=0.02 if device == "cuda" else 1e-4)


def shifted(x, weight, target, bias):
    logits = (F.linear(x, weight, bias) / 3).tanh() * 3
    logits = logits.float()[..., :-1, :].contiguous()
    labels = target[..., 1:].clone()
    labels[:, 0] = -100
    return nn.CrossEntropyLoss(label_smoothing=0.1)(logits.view(-1, logits.size(-1)), labels.view(-1))


def transposed(x, weight, target, bias):
    return F.cross_entropy((0.5 * (x @ weight.T + bias)).transpose(1, 2), target, reduction="none")


def flattened(x, weight, target, bias):
    return F.cross_entropy(wg.linear(x, weight, bias).flatten(0, 1), target.flatten(), reduction="sum")


def returns_logits(x, weight, target, bias):
    logits = F.linear(x, weight, bias)
    return F.cross_entropy(logits.flatten(0, 1), target.flatten()), logits


def weights_words(x, weight, target, bias):
    return F.cross_entropy(F.linear(x, weight, bias).flatten(0, 1), target.flatten(), bias.detach().abs())


def cuts_words(x, weight, target, bias):
    return F.cross_entropy(F.linear(x, weight, bias)[..., 1:].flatten(0, 1), target.flatten().clamp_max(90))


def divides_by_logits(x, weight, target, bias):
    return F.cross_entropy((3 / F.linear(x, weight, bias).tanh().add(2)).flatten(0, 1), target.flatten())


def changes_the_bias_meanwhile(x, weight, target, bias):
    own = bias * 1
    logits = F.linear(x, weight, own)
    own.mul_(5)
    return F.cross_entropy(logits.flatten(0, 1), target.flatten())


def meanwhile(change):
    def function(x, weight, target, bias):
        own = bias.detach() * 1
        logits = F.linear(x, weight, own)
        change(own)
        return F.cross_entropy(logits.flatten(0, 1), target.flatten()) + bias.sum()

    return function


def of_logits(make):
    return lambda x, w, target, b: F.cross_entropy(make(x, w, b).flatten(0, 1), target.flatten()) + b.sum()


OP = torch.ops.warpgemm.linear.default
FUSABLE = [
    shifted,
    transposed,
    flattened,
    of_logits(lambda x, w, b: OP(x, w)),
    of_logits(lambda x, w, b: OP(x, w, bias=b)),
]
UNFUSABLE = [returns_logits, weights_words, cuts_words, divides_by_logits, changes_the_bias_meanwhile]
UNFUSABLE += [
    meanwhile(lambda bias: F.hardtanh(bias, -0.1, 0.1, True)),
    meanwhile(lambda bias: bias.view(torch.int32).zero_()),
    of_logits(lambda x, w, b: OP(x, w, b, residual=b.square())),
    of_logits(lambda x, w, b: F.linear(x, w, b).to(torch.float8_e5m2).float()),
    of_logits(lambda x, w, b: F.linear(x, w, b[:1])),
]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("function", FUSABLE + UNFUSABLE)
def test_the_backend_fuses_the_loss_where_that_changes_nothing(function, dynamic):
    torch.compiler.reset()
    graphs = []

    def backend(module, inputs):
        _backend.rewrite(module)
        graphs.append(module.code)
        return module

    tensors = head((3, 20), 100, 16, "cpu", torch.float32)
    compiled = torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic)
    torch.testing.assert_close(results(compiled, tensors), results(function, tensors), rtol=1e-4, atol=1e-4)
    assert ("linear_cross_entropy" in graphs[0]) == (function in FUSABLE)


@pytest.mark.hopper
@pytest.mark.gpu
def test_the_backend_runs_the_fused_loss_through_inductor():
    torch.compiler.reset()
    tensors = head((3, 200), 1000, 64, "cuda")
    compiled = torch.compile(shifted, backend="warpgemm", dynamic=True)
    with profiled() as events:
        got = results(compiled, tensors)
    assert any(event.name == "warpgemm::_logit_statistics" for event in events)
    assert all(relative_error(*both) < 0.02 for both in zip(got, results(shifted, tensors), strict=True))


def test_it_fuses_under_batch_invariance(device):
    original, converted, batch = pair(device=device)
    with wg.batch_invariant():
        output = converted(**batch)
    assert not has_computed(output.logits)
    output.loss.backward()
    original(**batch).loss.backward()
    assert_same_gradients(converted, original)
