"""Sparse matrices that a model holds."""

import pytest
import torch
import torch.nn.functional as F

import torch_kiln
from comparing import Function, assert_same
from whole_modules import check_whole

pytestmark = pytest.mark.filterwarnings("ignore:Sparse (CSR tensor support|invariant checks)")


def matrix(seed=0):
    """Not coalesced: it has one place twice, and no entry in row 1 or column 3."""
    places = torch.tensor([[4, 0, 2, 0, 3, 4], [1, 2, 0, 2, 2, 0]])
    values = torch.randn(6, generator=torch.Generator().manual_seed(seed))
    return torch.sparse_coo_tensor(places, values, (5, 4))


def products(x, edges):
    y = torch.sparse.mm(edges, x)
    return (
        y,
        edges.t() @ y,
        y.t() @ edges,
        edges @ x[:, 0],
        torch.sparse.addmm(y, edges, x, beta=0.5, alpha=2),
        F.linear(x.t(), edges),
        edges.double() @ x.double(),
        edges.to_dense() * 2,
    )


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_products_at_any_width(layout, device):
    model = Function(products, edges=matrix().to_sparse(layout=layout))
    calls = [torch.randn(4, width) for width in (3, 1, 8)]
    calls[0][3] = torch.nan  # No entry reads it.
    check_whole(model, *calls, device=device)


@torch.no_grad()
def test_saving_and_refitting(device, tmp_path):
    old, new = (Function(lambda x, edges: edges @ x, edges=matrix(k)).to(device) for k in range(2))
    x = torch.randn(4, 2, device=device)
    torch_kiln.save(check_whole(old, x, device=device), tmp_path / "graph.kiln")
    loaded = torch_kiln.load(tmp_path / "graph.kiln", device=device)
    assert torch_kiln.verify(loaded, old, [x])
    torch_kiln.refit(loaded, new.state_dict())
    assert_same(loaded(x), new(x))
    with pytest.raises(torch_kiln.InputError, match="edges"):
        torch_kiln.refit(loaded, {"edges": torch.ones(5, 4).to_sparse()})


@torch.no_grad()
def test_a_plain_attribute_stays_in_a_file_without_weights(device, tmp_path):
    class Graph(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.edges = torch.nn.Linear(2, 2), matrix().to(device)

        def forward(self, x):
            return torch.spmm(self.edges, self.layer(x))

    model, x = Graph(), torch.randn(4, 2, device=device)
    torch_kiln.save(check_whole(model, x, device=device), tmp_path / "graph.kiln", weights=False)
    loaded = torch_kiln.load(tmp_path / "graph.kiln", device=device)
    torch_kiln.refit(loaded, model.state_dict())
    assert_same(loaded(x), model(x))


@torch.no_grad()
def test_other_uses_run_in_pytorch(device, warnings):
    model = Function(lambda x, edges: (edges * edges) @ x + edges @ x, edges=matrix()).to(device)
    x = torch.randn(4, 2, device=device)
    assert_same(torch_kiln.compile(model, inputs=[x], device=device)(x), model(x))
    assert "run in PyTorch" in warnings()[0]
