"""Trains models under several losses, on equal terms."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import islice, product
from typing import Any, Literal

from pyro.infer import Trace_ELBO

from pyro_pac2m._runtime.arguments import LIMITS, checked_count
from pyro_pac2m._runtime.lock import exclusive
from pyro_pac2m._runtime.messages import warn
from pyro_pac2m.data.batches import Batches
from pyro_pac2m.losses import PAC2Bayes, PACmBayes
from pyro_pac2m.points.roles import Selection
from pyro_pac2m.scoring.request import Request
from pyro_pac2m.tools.comparison.folds import Places
from pyro_pac2m.tools.comparison.preflight import folds_of_models
from pyro_pac2m.tools.comparison.result import Comparison
from pyro_pac2m.tools.comparison.runs import Row, Run, Training, trained_and_scored
from pyro_pac2m.tools.comparison.starting import Make
from pyro_pac2m.tools.fit import checked_loss, progress_bar
from pyro_pac2m.training.pipeline import KnownStarts
from pyro_pac2m.training.updates import schedule

#: The particles of each default loss, as of the losses themselves.
DEFAULT_PARTICLES = 16


@exclusive
def compare(
    make: Make | Mapping[str, Make],
    train: Any,
    test: Any = None,
    *,
    folds: Any = None,
    groups: Any = None,
    losses: Mapping[str, Any] | None = None,
    reference: str | None = None,
    num_steps: int | Literal["auto"] | None = None,
    seeds: int | Iterable[int] = 1,
    num_particles: int = DEFAULT_PARTICLES,
    optim: Any = None,
    lr: float | None = None,
    final_lr: float | None = None,
    num_samples: int = 1000,
    local: str = "prior",
    data_plates: Iterable[str] | None = None,
    data_sites: Iterable[str] | None = None,
    progress: bool = True,
    compile: bool = False,
    from_prior: Iterable[str] | None = None,
    convert: bool = True,
    eval_mode: bool = False,
    keep_means: bool = True,
) -> Comparison:
    """Train under each loss from the same start, on the same batches, and score held-out data.

    Each run has a parameter store of its own. Yours, and your random state, stay as they were.
    After Ctrl-C, the exception's ``.comparison`` holds the runs that had finished.

    >>> import pyro, torch
    >>> from pyro.distributions import Normal
    >>> from pyro.infer.autoguide import AutoNormal
    >>> def model(x, y=None):
    ...     slope = pyro.sample("slope", Normal(0.0, 3.0))
    ...     with pyro.plate("rows", len(x)):
    ...         pyro.sample("y", Normal(slope * x, 1.0), obs=y)
    >>> x = torch.linspace(1, 2, 200)
    >>> y = x * (1 + 3 * torch.randn(200))  # the slope varies from row to row
    >>> train, test = (x[::2], y[::2]), (x[1::2], y[1::2])
    >>> result = compare(lambda: (model, AutoNormal(model)), train, test)
    >>> result.winners
    ['PACmBayes', 'PAC2Bayes']

    :param make: Returns a fresh ``(model, guide)`` each time. A dict of such functions gives a row
        for each with each loss, named as in ``"Poisson with PAC2Bayes"``.
    :param train: The model's arguments, as for :func:`fit`, like ``test``. For a model that takes
        none, pass ``()``.
    :param folds: In place of ``test``, cross-validate. This is a number, a scikit-learn splitter,
        or pairs of train and test positions among the rows. The rows are sliced where that leaves
        the model as it is. Otherwise it runs on all its data, with the held-out points masked.
    :param groups: A label for each row, or the name of a column or keyword of ``train``. A Series
        is matched by its index. Rows with the same label stay in one fold, unless you give the
        folds, and count as one unit in the errors.
    :param losses: By name. By default the ELBO (``"Trace_ELBO"``, run on the fast engine),
        ``"PAC2Bayes"`` and ``"PACmBayes"``, each with ``num_particles``.
    :param reference: The row that others are measured against. By default the first model under
        the loss that is, or is named, Trace_ELBO, or else under the first.
    :param seeds: The seeds, or their number.
    :param eval_mode: Score without dropout. Batch norm uses its running statistics in any case.

    The other arguments are those of :func:`fit` and :func:`evaluate`.
    """
    schedule(num_steps, optim, lr, final_lr)  # refuses bad settings before any work
    training = Training(num_steps, optim, lr, final_lr, compile, keep_means)
    num_samples = checked_count("num_samples", num_samples)
    request = Request.of(local, data_plates, data_sites, from_prior, eval_mode=eval_mode)
    check_particles_are_used(num_particles, losses)
    losses = _default_losses(num_particles, request.selection) if losses is None else losses
    rows = crossed(make, losses, compile)
    reference = _reference(rows, losses, reference)
    seed_list = checked_seeds(seeds)

    makes = {row.model_name: row.make for row in rows.values()}
    data = Batches(train, "train", convert)
    folds_of = folds_of_models(makes, data, test, folds, groups, request, seed_list[0])
    places = [fold.places for fold in next(iter(folds_of.values()))]
    jobs = list(product(range(len(places)), seed_list, rows))
    runs: list[Run] = []
    # The ELBO's optimum is the same for all losses on one model, fold and seed.
    starts: defaultdict[Any, KnownStarts] = defaultdict(dict)
    try:
        with progress_bar(len(jobs), progress, "fit") as bar:
            for number, seed, name in jobs:
                bar.set_description(str(name))
                run, row = Run(name, seed, number), rows[name]
                fold = folds_of[row.model_name][number]
                known = starts[row.model_name, number, seed]
                runs.append(trained_and_scored(run, row, fold, training, num_samples, known))
                bar.update()
    except KeyboardInterrupt as interrupt:
        _attach_finished(interrupt, runs, places, list(rows), len(seed_list), reference)
        raise
    if runs[0].error is not None and all(run.error is not None for run in runs):
        raise runs[0].error
    return Comparison(runs, places, list(rows), reference)


def crossed(make: Any, losses: Any, compile: bool) -> dict[Any, Row]:
    """Each model with each loss, by the name of its row. The arguments are those of compare."""
    if not isinstance(losses, Mapping) or not losses:
        raise TypeError(
            "losses must be a dict such as {'ELBO': Trace_ELBO(), 'ours': PAC2Bayes()}."
        )
    ready = {name: checked_loss(loss, compile) for name, loss in losses.items()}
    if not isinstance(make, Mapping):
        return {name: Row(None, make, loss) for name, loss in ready.items()}
    if not make:
        raise ValueError("make is an empty dict. Give it one function for each model.")
    return {
        f"{model_name} with {loss_name}": Row(model_name, function, loss)
        for model_name, function in make.items()
        for loss_name, loss in ready.items()
    }


def check_particles_are_used(num_particles: int, losses: Any) -> None:
    """Warn if the argument ``num_particles`` would have no effect."""
    if losses is not None and num_particles != DEFAULT_PARTICLES:
        warn(
            "num_particles sets the default losses only, so with losses= it is not used. Give it "
            "to each loss, as in PAC2Bayes(num_particles)."
        )


def checked_seeds(seeds: int | Iterable[int]) -> list[int]:
    """The argument ``seeds`` as a list."""
    if not isinstance(seeds, Iterable):
        return list(range(checked_count("seeds", seeds)))
    listed = [
        checked_count("Each of seeds", s, least=0) for s in islice(seeds, LIMITS["seeds"] + 1)
    ]
    if not listed or len(set(listed)) < len(listed):
        raise ValueError(f"seeds must be one or more different numbers, not {listed}.")
    checked_count("seeds", len(listed))
    return listed


def _default_losses(num_particles: int, selection: Selection) -> dict[str, Any]:
    shared: Any = {"data_plates": selection.plates, "data_sites": selection.sites}
    return {
        # Trace_ELBO's value and gradient, without its loop over the particles.
        "Trace_ELBO": PAC2Bayes(num_particles, variance_weight=0, **shared),
        "PAC2Bayes": PAC2Bayes(num_particles, **shared),
        "PACmBayes": PACmBayes(num_particles, **shared),
    }


def _reference(rows: Mapping[Any, Any], losses: Mapping[Any, Any], reference: Any) -> Any:
    """The name of the reference row. The user may name a loss, for the first model under it."""
    if reference is None:
        elbos = (n for n, loss in losses.items() if n == "Trace_ELBO" or type(loss) is Trace_ELBO)
        reference = next(elbos, next(iter(losses)))
    if reference not in rows and reference in losses:
        return list(rows)[list(losses).index(reference)]  # the first model's rows come first
    if reference not in rows:
        raise ValueError(f"reference={reference!r} is not among the rows: {list(rows)}.")
    return reference


def _attach_finished(
    interrupt: Any,
    runs: list[Run],
    places: list[Places],
    names: list[Any],
    num_seeds: int,
    reference: Any,
) -> None:
    """Give the exception a comparison of as many finished runs as are on equal terms.

    Those are the whole folds, or else the first fold's whole seeds, or else the first seed's runs.
    """
    for block_size in (len(names) * num_seeds, len(names), 1):
        if len(runs) >= block_size:
            runs = runs[: len(runs) // block_size * block_size]
            break
    interrupt.comparison = None
    if any(run.fit for run in runs):
        names = [name for name in names if any(run.name == name for run in runs)]
        places = places[: 1 + max(run.fold for run in runs)]
        reference = reference if reference in names else names[0]
        interrupt.comparison = Comparison(runs, places, names, reference)
        interrupt.args = (
            f"{len(runs)} finished runs are in this exception's .comparison, which in a notebook "
            "is sys.last_value.comparison.",
        )
