import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from unpatch.kernels import sae
from unpatch.kernels.linear import linear
from unpatch.kernels.sae_training import SaeSettings, Training, dense_loss, sparse_loss, train

SETTINGS = SaeSettings(k=2, steps=1200, batch=128, learning_rate=1e-2, seed=0)


@pytest.fixture(scope="module")
def planted():
    """Sparse sums of eight known directions, and an SAE trained on them."""
    random = torch.Generator().manual_seed(0)
    directions = torch.randn(8, 24, generator=random)
    directions -= directions.mean(1, keepdim=True)
    directions /= directions.norm(dim=1, keepdim=True)
    amounts = (torch.rand(2000, 8, generator=random) < 0.12) * (
        2 + torch.rand(2000, 8, generator=random)
    )
    data = 3 + amounts @ directions + 0.01 * torch.randn(2000, 24, generator=random)
    return (
        directions,
        data,
        *train(data, SETTINGS),
    )


def test_the_sae_finds_planted_directions(planted):
    directions, data, trained, explained = planted
    assert (directions @ trained.W_dec.T).amax(1).min() > 0.95
    assert explained > 0.9
    torch.testing.assert_close(trained.W_dec.norm(dim=1), torch.ones(24))
    assert (sae.encode(trained, data).z > 0).sum(1).max() == 2


def test_strength_one_removes_the_feature_in_the_streams_own_units(planted):
    directions, _, trained, _ = planted
    feature = int((trained.W_dec @ directions[0]).argmax())
    hidden = (3 + 40 * directions[0]).expand(3, 5, 24)
    shift = sae.contribution(trained, hidden.mean(1), feature)
    edited = sae.suppress(
        hidden, shift, torch.tensor([True, True, False]), torch.tensor([1, 0.5, 1])
    )
    assert (edited @ directions[0])[:2].mean(1).tolist() == pytest.approx([0, 20], abs=4)
    assert torch.equal(edited[2], hidden[2])


def test_pooling_leaves_out_padding():
    hidden = torch.tensor([[[1.0], [3.0], [torch.nan]]])
    assert sae.pool(hidden, torch.tensor([[True, True, False]])).item() == 2


def test_training_block_by_block_explains_as_much(planted):
    _, data, _, explained = planted
    state = {}
    for visit in range(12):
        training = Training(data[visit % 4 :: 4], SETTINGS, state)
        training.advance(100 * (visit + 1))
        state = training.state()
    training.sample = data
    assert training.explained_variance() > explained - 0.02


@given(
    st.integers(0, 2**32),
    st.sampled_from([16, 600]),
    st.integers(1, 8),
    st.sampled_from([0, 0.3, 0.95]),
)
def test_the_sparse_loss_and_its_gradients_are_the_dense_ones(seed, width, k, share_dead):
    random = torch.Generator().manual_seed(seed)
    shapes = [(width,), (width, width), (width, width), (20, width)]
    *weights, x = (torch.randn(shape, generator=random, dtype=torch.float64) for shape in shapes)
    own = sae.SAE(*(weight.requires_grad_() for weight in weights), k)
    dead = torch.rand(width, generator=random) < share_dead
    results = []
    for loss_of in (sparse_loss, dense_loss):
        loss, active = loss_of(own, x, torch.tensor(2.0), dead)
        results.append((loss, active, *torch.autograd.grad(loss, weights)))
    torch.testing.assert_close(*results, rtol=1e-9, atol=1e-12)


def test_the_fast_linear_layer_has_torchs_gradients():
    parts = [torch.randn(shape, requires_grad=True) for shape in [(2, 5, 7), (3, 7), (3,)]]
    layers = (linear, torch.nn.functional.linear)
    torch.testing.assert_close(
        *(torch.autograd.grad(f(*parts).square().sum(), parts) for f in layers)
    )
