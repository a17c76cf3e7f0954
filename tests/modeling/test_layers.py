import copy

import pytest
import torch
import torch.nn.functional as F

from mapvl.modeling import ProbabilityDistributionEncoder
from mapvl.modeling.layers import Attention
from mapvl.modeling.pde import PDE_VARIANTS
from tests.helpers import perturb_weights

ACTIVATIONS = {
    "softmax": torch.exp,
    "relu": F.relu,
    "relu2": lambda scores: F.relu(scores) ** 2,
    "sigmoid": torch.sigmoid,
}


@pytest.mark.parametrize("variant", ACTIVATIONS)
def test_pde_equals_eq_1_written_as_loops(variant):
    num_heads, hidden_size = 3, 24
    pde, hidden = (
        perturb_weights(ProbabilityDistributionEncoder(hidden_size, num_heads, variant)),
        torch.randn(5, hidden_size),
    )
    d_k, projected = hidden_size // (2 * num_heads), pde.input_projection(hidden)
    expected = []
    for half, path in enumerate((pde.mean_path, pde.log_std_path)):
        outputs = []
        for head in range(num_heads):
            start = (2 * head + half) * d_k
            query, key, value = (projected[:, start : start + d_k] @ weight[head] for weight in path.attention.qkv)
            weights = ACTIVATIONS[variant](query @ key.T / d_k**0.5)
            outputs.append(weights / weights.sum(-1, keepdim=True).clamp_min(1e-6) @ value)
        merged = path.output_projection(torch.cat(outputs, -1)) + (hidden if half == 0 else 0)
        expected.append(merged + path.feed_forward(path.norm(merged)))
    gaussian = pde(hidden[None])
    torch.testing.assert_close([gaussian.mean[0], gaussian.log_std[0]], expected)


@pytest.mark.parametrize("variant", PDE_VARIANTS)
def test_new_pde_returns_its_input_as_mean(variant):
    hidden = torch.randn(2, 5, 24)
    gaussian = ProbabilityDistributionEncoder(24, variant=variant)(hidden)
    assert torch.equal(gaussian.mean, hidden)
    assert torch.equal(gaussian.sample(), hidden) == (variant == "none")


@pytest.mark.parametrize("variant", PDE_VARIANTS)
def test_pde_ignores_padding_and_matches_full_pass_at_selected_positions(variant):
    pde, hidden = perturb_weights(ProbabilityDistributionEncoder(24, 2, variant)), torch.randn(2, 6, 24)
    mask = torch.tensor([[1] * 6, [1] * 3 + [0] * 3])
    full, alone = pde(hidden, mask), pde(hidden[1:, :3])
    torch.testing.assert_close(full.to_coordinates()[1:, :3], alone.to_coordinates())
    selected = (torch.rand(2, 6) < 0.6) & mask.bool()
    torch.testing.assert_close(pde(hidden, mask, selected).to_coordinates(), full.to_coordinates()[selected])
    torch.testing.assert_close(pde(hidden, mask, 0).to_coordinates(), full.to_coordinates()[:, 0])
    if variant != "none":
        pde(hidden, mask, selected).to_coordinates().sum().backward()
        assert all(parameter.grad.isfinite().all() for parameter in pde.parameters())


@pytest.mark.parametrize(("queries", "keys"), [(9, 9), (3, 40), (40, 3)])
def test_attention_matches_torch_in_every_product_order(queries, keys):
    attention, reference = (
        perturb_weights(Attention(32, 2, 0.0, "attentions")),
        torch.nn.MultiheadAttention(32, 2, batch_first=True),
    )
    assert attention.should_reorder(*(torch.zeros(1, length, 32) for length in sorted((queries, keys)))) == (
        queries != keys
    )
    reference.in_proj_weight.data = torch.cat([attention.query.weight, attention.key.weight, attention.value.weight])
    reference.in_proj_bias.data = torch.cat([attention.query.bias, torch.randn(32), attention.value.bias])
    reference.out_proj.load_state_dict(attention.output.state_dict())
    hidden, context, mask = torch.randn(2, queries, 32), torch.randn(2, keys, 32), torch.ones(2, keys)
    mask[1, -1] = 0
    torch.testing.assert_close(attention(hidden, context, mask), reference(hidden, context, context, mask == 0)[0])


@pytest.mark.parametrize(("queries", "keys"), [(3, 40), (40, 3)])
@pytest.mark.parametrize("name", ["query", "key", "value", "output"])
@pytest.mark.parametrize("kind", ["hook", "wrapper", "patched forward"])
def test_modified_linear_is_called_as_module(kind, name, queries, keys):
    attention = perturb_weights(Attention(32, 2, 0.0, "attentions"))
    reference, linear = copy.deepcopy(attention), getattr(attention, name)
    for parameter in getattr(reference, name).parameters():
        parameter.data *= 2
    if kind == "hook":
        linear.register_forward_hook(lambda _, __, output: 2 * output)
    elif kind == "wrapper":
        setattr(attention, name, torch.nn.Sequential(linear, doubling := torch.nn.Linear(32, 32, bias=False)))
        doubling.weight.data = 2 * torch.eye(32)
    else:
        linear.forward = lambda states: 2 * F.linear(states, linear.weight, linear.bias)
    inputs = torch.randn(2, queries, 32), torch.randn(2, keys, 32)
    torch.testing.assert_close(attention(*inputs), reference(*inputs))
