"""Trains one model under several losses, on equal terms."""

import copy
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.infer import Trace_ELBO
from pyro.optim import PyroOptim
from tqdm.auto import tqdm

from pyro_pac2m._internals.interrupts import Restoring
from pyro_pac2m._internals.pyro_runtime import fresh_copy
from pyro_pac2m.arguments import checked_count
from pyro_pac2m.comparison.folds import Split, make_splits
from pyro_pac2m.comparison.result import Comparison, Run
from pyro_pac2m.comparison.same_batches import SameBatches, arrange
from pyro_pac2m.data.batches import Batch, Batches
from pyro_pac2m.isolation.random_state import Seeded
from pyro_pac2m.losses import PAC2Bayes, PACmBayes
from pyro_pac2m.messages import first_line
from pyro_pac2m.scoring.evaluate import score
from pyro_pac2m.scoring.stream import Function
from pyro_pac2m.scoring.survey import Request
from pyro_pac2m.structure.minibatch import Minibatch
from pyro_pac2m.structure.program import Call, Program, params_in
from pyro_pac2m.structure.roles import Selection
from pyro_pac2m.training.fit import make_update, prepare_loss, run_training
from pyro_pac2m.training.stores import InStore

Make = Callable[[], tuple[Function, Function]]


def compare(
    make: Make,
    train: Any,
    test: Any = None,
    *,
    folds: int | None = None,
    groups: Any = None,
    losses: Mapping[str, Any] | None = None,
    reference: str | None = None,
    num_steps: int = 2000,
    seeds: int | Iterable[int] = 1,
    num_particles: int = 16,
    optim: Any = None,
    lr: float | None = None,
    final_lr: float | None = None,
    num_samples: int = 1000,
    local: str = "prior",
    data_plates: Iterable[str] | None = None,
    data_sites: Iterable[str] | None = None,
    progress: bool = True,
    compile: bool = False,
) -> Comparison:
    """Train under each loss from the same start, on the same batches, and score held-out data.

    Each run has a parameter store of its own. Yours, and your random state, stay as they were.

    :param make: Returns a fresh ``(model, guide)`` each time.
    :param train: The model's arguments, as for :func:`fit`, like ``test``.
    :param folds: In place of ``test``: cross-validate over the rows of the longest arrays.
    :param groups: A label for each row. Rows with the same label stay in one fold.
    :param losses: By name. By default the ELBO (``"Trace_ELBO"``, run on the fast engine),
        ``"PAC2Bayes"`` and ``"PACmBayes"``, each with ``num_particles``.
    :param reference: The loss that others are measured against. By default the one that is, or is
        named, Trace_ELBO, or else the first.
    :param seeds: The seeds, or their number.

    The other arguments are those of :func:`fit` and :func:`evaluate`.
    """
    num_steps = checked_count("num_steps", num_steps)
    checked_count("num_samples", num_samples)
    make_update(optim, lr, final_lr, num_steps)
    selection = Selection.of(data_plates, data_sites)
    request = Request(local, selection)
    if losses is None:
        losses = _default_losses(num_particles, selection)
    if not isinstance(losses, Mapping) or not losses:
        raise TypeError(
            "losses must be a dict such as {'ELBO': Trace_ELBO(), 'ours': PAC2Bayes()}."
        )
    losses = {name: prepare_loss(loss, compile) for name, loss in losses.items()}
    reference = _reference(losses, reference)
    seed_list = _seeds(seeds)
    splits = make_splits(train, test, folds, groups)
    subsamples = _rehearse(make, splits[0], seed_list[0], request)
    losses, pins_batches = arrange(dict(losses), subsamples)

    def run(name: str, seed: int, fold: int, bar: Any) -> Run:
        split = splits[fold]
        with Restoring(), pyro.get_param_store().scope() as store, Seeded(seed):
            model, guide = make()
            _run_once(model, guide, _first(split.train, seed))  # so that all start alike
            try:
                fit = run_training(
                    *(model, guide, split.train, copy.deepcopy(losses[name])),
                    make_update(
                        fresh_copy(optim) if isinstance(optim, PyroOptim) else optim,
                        lr,
                        final_lr,
                        num_steps,
                    ),
                    *(num_steps, seed, selection, bar),
                    around_step=partial(SameBatches, seed) if pins_batches else None,
                )
                result = score(model, guide, split.test, num_samples, request, seed)
                if result.pointwise.isnan().any():
                    raise FloatingPointError("the held-out score is NaN")
            except Exception as error:
                return Run(name, seed, fold, error=error, failure=first_line(error))
        fit = replace(fit, model=InStore(model, store), guide=InStore(guide, store))
        return Run(name, seed, fold, fit, result)

    jobs = [(n, s, f) for s in seed_list for f in range(len(splits)) for n in losses]
    runs = []
    with tqdm(total=len(jobs) * num_steps, disable=None if progress else True) as bar:
        for done, (name, seed, fold) in enumerate(jobs, 1):
            bar.set_description(str(name))
            runs.append(run(name, seed, fold, bar))
            bar.update(done * num_steps - bar.n)
    if runs[0].error is not None and all(run.error is not None for run in runs):
        raise runs[0].error
    return Comparison(runs, splits, reference)


def _default_losses(num_particles: int, selection: Selection) -> dict[str, Any]:
    shared: Any = {"data_plates": selection.plates, "data_sites": selection.sites}
    return {
        # Trace_ELBO's value and gradient, without its loop over the particles.
        "Trace_ELBO": PAC2Bayes(num_particles, variance_weight=0, **shared),
        "PAC2Bayes": PAC2Bayes(num_particles, **shared),
        "PACmBayes": PACmBayes(num_particles, **shared),
    }


def _reference(losses: Mapping[str, Any], reference: str | None) -> str:
    if reference is None:
        elbos = (n for n, loss in losses.items() if n == "Trace_ELBO" or type(loss) is Trace_ELBO)
        return next(elbos, next(iter(losses)))
    if reference not in losses:
        raise ValueError(f"reference={reference!r} is not among the losses: {list(losses)}.")
    return reference


def _seeds(seeds: int | Iterable[int]) -> list[int]:
    if not isinstance(seeds, Iterable):
        return list(range(checked_count("seeds", seeds)))
    listed = [checked_count("Each of seeds", seed, least=0) for seed in seeds]
    if not listed or len(set(listed)) < len(listed):
        raise ValueError(f"seeds must be one or more different numbers, not {listed}.")
    return listed


def _first(batches: Batches, seed: int) -> Batch:
    stream: Any = batches.forever(seed)
    first = next(stream)
    stream.close()
    return first


def _run_once(model: Function, guide: Function, batch: Batch) -> dict[torch.Tensor, str]:
    """Initialise the parameters, and return their names."""
    with poutine.trace(param_only=True) as params:
        Program().run_until_known(Call(model, guide, *batch))
    return {param: name for name, param in params_in(params.trace).items()}


def _rehearse(make: Make, split: Split, seed: int, request: Request) -> bool:
    """Raise, before any time is spent, what would spoil every run. True if the model subsamples."""
    with Restoring(), pyro.get_param_store().scope(), Seeded(seed):
        pair, batch = _made(make), _first(split.train, seed)
        with Minibatch() as minibatch:
            first = _run_once(*pair, batch)
        _check_scoring(*pair, split, seed, request)
    with Restoring(), pyro.get_param_store().scope(), Seeded(seed):
        second = _run_once(*_made(make), _first(split.train, seed))
    for param, name in first.items():
        if param in second:
            raise ValueError(
                f"make() returns the same parameter '{name}' each time, so one run would leak "
                "into the next. Create the guide and every module inside make, and give "
                "pyro.param a fresh initial tensor."
            )
    return any(size is not None and size < full for _, full, size in minibatch.drawn)


def _made(make: Make) -> tuple[Function, Function]:
    pair = make() if callable(make) else None
    if not (isinstance(pair, tuple | list) and len(pair) == 2 and all(map(callable, pair))):
        raise TypeError(
            "make must be a function that returns a fresh (model, guide), such as "
            "`lambda: (model, AutoNormal(model))`."
        )
    return pair[0], pair[1]


def _check_scoring(
    model: Function, guide: Function, split: Split, seed: int, request: Request
) -> None:
    def num_points(part: Batches) -> int:
        return len(score(model, guide, _first(part, seed), 2, request, seed).pointwise)

    held = num_points(split.test)
    if split.whole is None:
        return
    kept, total = num_points(split.train), num_points(split.whole)
    if held + kept != total:
        raise ValueError(
            f"folds splits the longest arrays by row, which leaves {kept} points to train "
            f"and {held} to test out of {total}, so some would be both. Pass test data "
            "instead, or leave the observations that are not split out of data_sites=[...]."
        )
