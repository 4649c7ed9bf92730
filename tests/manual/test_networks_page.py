"""What the manual says of its own code."""


def test_networks(run_page):
    names = run_page("docs/networks.md")
    assert "accuracy 0.9" in names["out"]
