"""What the manual says of its own code."""


def test_predicting(run_page):
    names = run_page("docs/predicting.md")
    assert names["draws"].sum(1).std() > 3 * names["replicates"].sum(1).std()
