"""The example with thousands of groups. It is fenced as ``py``, which the quick suite skips."""

import re
from io import StringIO
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

PAGE = Path(__file__).parents[2] / "docs" / "reporting.md"


@pytest.mark.slow
def test_it_prints_what_the_page_shows_and_agrees_with_mixed_lm(float32):
    blocks = re.findall(r"```py\n(.*?)```\n\n```text\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)
    names = {}
    exec("\n".join(code for code, _ in blocks), names)
    effects, means = (
        pd.read_csv(StringIO(shown.replace("\nlea\n", "\n")), sep=r"\s+") for _, shown in blocks
    )
    found = names["effects"].head(8).drop(columns="spread")
    pd.testing.assert_frame_equal(found, effects.drop(columns="spread"), rtol=0.05, atol=0.02)
    np.testing.assert_allclose(names["means"].head(3), means, atol=0.05)

    features, school, score = names["train"]
    truth = sm.MixedLM(score, features, school).fit()
    expected = [*truth.fe_params, truth.cov_re.iloc[0, 0] ** 0.5, truth.scale**0.5]
    assert ((found["estimate"][:5] - expected).abs() < 0.1 * found["se"][:5]).all()
    assert found["se"].iloc[0] == pytest.approx(truth.bse["one"], rel=0.05)
    assert truth.bse["gcse"] == pytest.approx(0.017, abs=0.0005)
