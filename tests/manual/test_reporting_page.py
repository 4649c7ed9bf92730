"""What the manual says of its own code."""


def test_reporting(run_page):
    names = run_page("docs/reporting.md")
    assert (names["effects"]["se"] < names["effects"]["spread"]).all()
