"""What scoring costs: its memory, its runs of the model, and its time on batches and on a BERT.

Linux only: it reads /proc. The network is made at random, so nothing is downloaded.
"""

import time
from pathlib import Path

import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from pyro.infer.autoguide import AutoNormal

from benchmarks.common.records import write
from benchmarks.speed.memory import megabytes
from pyro_pac2m import PAC2Bayes, diagnose, evaluate, fit


def regression(x, y):
    regression.runs += 1
    weight = pyro.sample("weight", dist.Normal(0.0, 1.0).expand([x.shape[1]]).to_event(1))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(x @ weight, 1.0), obs=y)


def trained(x):
    pyro.clear_param_store()
    y, guide, regression.runs = x[:, 0] + torch.randn(len(x)), AutoNormal(regression), 0
    fit(regression, guide, (x, y), loss=PAC2Bayes(variance_weight=0), progress=False)
    return guide, y


def seconds(function, *args):
    times = []
    for _ in range(3):
        start = time.process_time()
        function(*args)
        times.append(time.process_time() - start)
    return min(times)


def of_a_regression():
    x = torch.randn(5000, 8)
    guide, y = trained(x)
    evaluate(regression, guide, (x[:9], y[:9]), num_samples=9)  # loads torch's lazy parts
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = megabytes("VmRSS")
    evaluate(regression, guide, (x, y), num_samples=4000)
    yield "evaluate, 5,000 rows and 4,000 draws (MB)", megabytes("VmHWM") - before
    x, y = x[:1000], y[:1000]
    for function in (evaluate, diagnose):
        regression.runs = 0
        function(regression, guide, (x, y))
        yield f"{function.__name__} (runs of the model)", regression.runs
    for count in (1, 50):
        batches = list(zip(x.chunk(count), y.chunk(count), strict=True))
        title = f"diagnose, 1,000 rows in {count} {'batch' if count == 1 else 'batches'} (s)"
        yield title, seconds(diagnose, regression, guide, batches)


def of_a_bert():
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    bert = (
        BertModel(BertConfig(vocab_size=100, intermediate_size=64, **sizes))
        .eval()
        .requires_grad_(False)
    )
    tokens = torch.randint(100, (200, 16))

    def features(tokens):
        return bert(tokens).last_hidden_state.mean(1)

    def model(tokens, y):
        regression(features(tokens), y)

    guide, y = trained(cached := features(tokens))
    yield "one pass of the BERT (s)", seconds(features, tokens)
    yield "evaluate on its cached features (s)", seconds(evaluate, regression, guide, (cached, y))
    yield (
        "evaluate with the BERT inside the model (s)",
        seconds(evaluate, model, guide, (tokens, y)),
    )


def main():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    write("scoring", pd.DataFrame([*of_a_regression(), *of_a_bert()], columns=["what", "value"]))


if __name__ == "__main__":
    main()
