"""Special functions over their whole range, which OpInfo's samples do not cover, and solvers."""

import pytest
import torch

import torch_kiln

from .checking import check, compiled


@pytest.mark.parametrize(("dtype", "rtol"), [(torch.float32, 2e-5), (torch.float64, 1e-12)])
def test_each_value_is_accurate(dtype, rtol, device):
    special = torch.special

    def functions(x, p, near_minus_one, negative):
        return {
            "erfinv": (special.erfinv(p), special.erfinv(near_minus_one), special.ndtri(p)),
            "scaled": (special.erfcx(x), special.i0e(x), special.i1e(-x)),
            "gamma": (special.digamma(x + 2), special.polygamma(3, negative)),
            "others": (special.zeta(x + 1.5, p * 0 + 1.25), torch.frexp(x)[0]),
        }

    x = torch.logspace(-4, 2, 300, dtype=dtype)
    p = torch.logspace(-30, -0.01, 300, dtype=dtype)
    inputs = x, p, p - 1, -x / 1000 - 20.3
    actual = compiled(functions, inputs, device=device)(*(each.to(device) for each in inputs))
    exact = functions(*(each.double() for each in inputs))
    torch.testing.assert_close(
        actual, exact, rtol=rtol, atol=0, check_device=False, check_dtype=False
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_the_tanh_form_of_gelu_in_16_bits(dtype, device):
    gelu = lambda x: torch.nn.functional.gelu(x, approximate="tanh")
    ends = torch.tensor([0, 6e4, -6e4, 1e30, -1e30, torch.inf, -torch.inf, torch.nan])
    x = torch.cat([torch.linspace(-12, 12, 999), ends]).to(dtype)
    actual, exact = compiled(gelu, (x,), device=device)(x.to(device)).cpu(), gelu(x.double())
    one_step = torch.finfo(dtype).eps
    torch.testing.assert_close(actual.double(), exact, rtol=one_step, atol=1e-7, equal_nan=True)


def test_solvers_take_any_small_order(device):
    def solve(a):
        a = a + 3 * torch.eye(a.shape[1], device=a.device).flip(0)
        return a.inverse(), a.det(), torch.linalg.cholesky(a @ a.mT)

    check(solve, torch.rand(2, 4, 4), torch.rand(2, 11, 11) - 0.5, device=device)


def test_a_singular_matrix_is_an_error_as_in_eager(device):
    module = compiled(torch.linalg.inv, torch.eye(3), device=device)
    with pytest.raises(torch_kiln.InputError, match="not singular"):
        module(torch.ones(3, 3, device=device))


def test_a_wide_output_shows_eagers_rounding(device):
    check(lambda x: (x * 0.3 + x).float(), torch.randn(50).half(), device=device)
