"""What the manual says of its own code."""


def test_using_a_fit(run_page):
    names = run_page("docs/using-a-fit.md")
    assert names["draws"].shape == (100, 5)
