"""What the page on speed says of its own code."""

import torch


def test_the_solver_has_its_roots_and_their_slopes_under_vmap(run_page):
    a = torch.tensor([2.0, 10.0], requires_grad=True)
    roots = torch.vmap(run_page("docs/speed.md")["Root"].apply)(a)
    torch.testing.assert_close(roots, torch.tensor([1.0, 2.0]))
    torch.testing.assert_close(torch.autograd.grad(roots.sum(), a)[0], 1 / torch.tensor([4, 13]))
