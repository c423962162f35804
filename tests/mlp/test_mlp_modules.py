"""`MLP` and `GatedMLP`, alone and in a model that is trained."""

import copy
from pydoc_data.topics import topics

import pytest
import torch
import torch.nn.functional as F
from support.oracle import profiled
from torch import nn
from torch.nn.utils import parametrize

import warpgemm as wg

each_module = pytest.mark.parametrize("kind", [wg.MLP, wg.GatedMLP])


def by_its_layers(block, x):
    if isinstance(block, wg.MLP):
        return block.fc2(F.gelu(block.fc1(x)))
    return block.down_proj(F.silu(block.gate_proj(x)) * block.up_proj(x))


def test_the_parameters_have_the_usual_names():
    shapes = {name: value.shape for name, value in wg.MLP(4, 8, 6).state_dict().items()}
    assert shapes == {"fc1.weight": (8, 4), "fc1.bias": (8,), "fc2.weight": (6, 8), "fc2.bias": (6,)}
    shapes = {name: value.shape for name, value in wg.GatedMLP(4, 8, device="meta").state_dict().items()}
    assert shapes == {"gate_proj.weight": (8, 4), "up_proj.weight": (8, 4), "down_proj.weight": (4, 8)}


@each_module
def test_a_plain_block_is_one_op(device, kind):
    block, x = kind(16, 24, bias=True, device=device), torch.randn(5, 16, device=device)
    with profiled() as events:
        y = block(x, residual=x)
    assert not any(event.name == "warpgemm::linear" for event in events)
    torch.testing.assert_close(y, by_its_layers(block, x) + x)


@each_module
def test_an_unknown_activation_is_refused_at_once(kind):
    with pytest.raises(ValueError, match=f"{kind.__name__}: activation 'swish' is unknown"):
        kind(4, 8, activation="swish")


class Doubled(nn.Module):
    def __init__(self, layer=None):
        super().__init__()
        self.layer = layer or nn.Identity()

    def forward(self, x):
        return 2 * self.layer(x)


def replace_forward(layer):
    inner = layer.forward
    layer.forward = lambda x: 2 * inner(x)


@each_module
@pytest.mark.parametrize(
    "change",
    [
        lambda block, name, layer: setattr(block, name, Doubled(layer)),
        lambda block, name, layer: replace_forward(layer),
        lambda block, name, layer: parametrize.register_parametrization(layer, "weight", Doubled()),
        lambda block, name, layer: layer.register_forward_hook(lambda *call: 2 * call[2]),
        lambda block, name, layer: layer.register_forward_pre_hook(lambda _, inputs: 2 * inputs[0]),
        lambda block, name, layer: layer.register_full_backward_hook(lambda _, gradients, __: (2 * gradients[0],)),
        lambda block, name, layer: layer.register_full_backward_pre_hook(lambda _, gradients: (2 * gradients[0],)),
    ],
    ids=["adapter", "forward", "parametrization", "hook", "pre-hook", "backward hook", "backward pre-hook"],
)
def test_what_is_put_on_a_layer_takes_effect(kind, change):
    plain, x = kind(16, 24), torch.randn(5, 16, requires_grad=True)
    for name, _ in plain.named_children():
        block = copy.deepcopy(plain)
        change(block, name, getattr(block, name))
        ours, theirs, before = (
            torch.autograd.grad(y.sum(), x)[0] for y in (block(x), by_its_layers(block, x), plain(x))
        )
        torch.testing.assert_close(ours, theirs)
        assert not torch.allclose(ours, before, atol=1e-4)


@each_module
def test_a_global_hook_sees_the_layers(kind):
    seen, block = [], kind(4, 8)
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        block(torch.randn(4))
    assert seen == [*block.children(), block]


class SmallGpt(nn.Module):
    """Over bytes, with both kinds of block."""

    def __init__(self, width=128, length=128):
        super().__init__()
        self.is_fused = False
        self.tokens, self.places, self.head = (
            nn.Embedding(256, width),
            nn.Embedding(length, width),
            nn.Linear(width, 256),
        )
        self.attentions = nn.ModuleList(nn.MultiheadAttention(width, 4, batch_first=True) for _ in range(4))
        self.blocks = nn.ModuleList(kind(width, 4 * width) for kind in [wg.MLP, wg.GatedMLP] * 2)
        for block in self.blocks:
            for layer in block.children():
                layer.__class__ = nn.Linear  # so that by_its_layers is eager PyTorch

    def forward(self, text):
        x = self.tokens(text) + self.places.weight
        mask = nn.Transformer.generate_square_subsequent_mask(text.shape[1], text.device)
        for attention, block in zip(self.attentions, self.blocks, strict=True):
            normed = F.layer_norm(x, x.shape[-1:])
            x = x + attention(normed, normed, normed, attn_mask=mask, is_causal=True, need_weights=False)[0]
            normed = F.layer_norm(x, x.shape[-1:])
            x = block(normed, residual=x) if self.is_fused else x + by_its_layers(block, normed)
        return self.head(F.layer_norm(x, x.shape[-1:]))


@pytest.mark.gpu
def test_training_follows_eager_as_closely_as_eager_follows_fp32():
    text = torch.tensor(list("".join(topics.values()).encode()), device="cuda")  # Python's reference manual
    starts = torch.randint(len(text) - 129, (300, 32, 1), device="cuda")
    initial = SmallGpt().cuda()

    def losses(is_fused, autocasts):
        model = copy.deepcopy(initial)
        model.is_fused = is_fused
        optimizer, curve = torch.optim.AdamW(model.parameters(), 3e-4, fused=True), []
        for batch in text[starts + torch.arange(129, device="cuda")]:
            with torch.autocast("cuda", torch.bfloat16, enabled=autocasts):
                loss = F.cross_entropy(model(batch[:, :-1]).flatten(0, 1).float(), batch[:, 1:].flatten())
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            curve.append(loss.detach())
        return torch.stack(curve)

    ours, theirs, exact = losses(True, True), losses(False, True), losses(False, False)
    from_eager, from_fp32 = (ours - theirs).abs().mean(), (theirs - exact).abs().mean()
    print(f"loss {ours[0]:.3f} to {ours[-1]:.3f}; ours from eager {from_eager:.1e}, eager from fp32 {from_fp32:.1e}")
    assert ours[-10:].mean() < ours[0] / 2
    assert from_eager <= from_fp32
