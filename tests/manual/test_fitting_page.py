"""What the manual says of its own code."""

import pytest


def test_fitting(run_page):
    names = run_page("docs/fitting.md")
    result, x, y = names["result"], names["x"][:300], names["y"][:300]
    assert result.converged and result.kept_means
    assert result.predict_rows((x,))["mean"].sum() == pytest.approx(y.sum(), rel=0.01)


def test_predicting(run_page):
    names = run_page("docs/predicting.md")
    noise = (names["rows"]["sd"] ** 2).sum() ** 0.5
    assert names["draws"].shape == (1000, 200) and noise < names["draws"].sum(1).std() < 3 * noise


def test_reporting(run_page):
    names = run_page("docs/reporting.md")
    table, totals = names["effects"].join(names["beside"]).dropna(), names["totals"]
    assert len(table) == 4 and ((table["estimate"] - table["GLM"]).abs() < 0.1 * table["se"]).all()
    assert table["se"].tolist() == pytest.approx(table["GLM se"].tolist(), rel=0.05)
    assert names["visits"].index.equals(names["x"].index[1000:1003]) and len(totals) == 2


def test_networks(run_page):
    names = run_page("docs/networks.md")
    probs, labels = names["rows"].filter(like="prob").to_numpy(), names["test"][1].numpy()
    assert (probs.argmax(1) == labels).mean() > 0.94
    assert (names["probs"].argmax(1).numpy() == labels).mean() > 0.94
