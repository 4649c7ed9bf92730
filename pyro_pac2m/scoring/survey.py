"""Studies a batch of held-out data: its plates, its local latents, and whether a score is fair."""

from dataclasses import dataclass, replace

import torch

from pyro_pac2m.isolation.sandbox import sandbox
from pyro_pac2m.messages import first_line
from pyro_pac2m.scoring.recipe import Recipe, Trial
from pyro_pac2m.scoring.row_latents import warn_of_latents_by_row
from pyro_pac2m.structure.analysis import Recording, record
from pyro_pac2m.structure.description import Description
from pyro_pac2m.structure.enumeration import sum_out
from pyro_pac2m.structure.minibatch import Minibatch
from pyro_pac2m.structure.program import Call, Program
from pyro_pac2m.structure.roles import Layout, Role, Selection, assign_roles
from pyro_pac2m.structure.sites import Kind, Site, aligned


class PlateDoesNotFit(ValueError):
    """A plate has the size of the training data."""

    @classmethod
    def named(cls, name: str, size: int, found: str) -> "PlateDoesNotFit":
        """The error for this plate, where ``found`` says what the data are like."""
        return cls(
            f"Plate '{name}' has size {size}, which does not fit the data being scored ({found}). "
            f"Take its size from the data, as in pyro.plate('{name}', len(x))."
        )


@dataclass(frozen=True)
class Request:
    """What the user wants scored."""

    local: str = "prior"
    selection: Selection = Selection()
    #: Whether to draw from the observed sites, beside scoring them.
    replicates: bool = True

    def __post_init__(self) -> None:
        if self.local not in ("prior", "guide"):
            raise ValueError(f"local must be 'prior' or 'guide', not {self.local!r}.")


@dataclass(frozen=True)
class Survey:
    """How to score batches of one shape."""

    program: Program
    description: Description
    needs_autograd: bool
    #: The bytes that one draw allocates.
    allocated: int


def layout_of(sites: list[Site], count: int, description: Description, request: Request) -> Layout:
    """The points to score. Scales and regularisers are no part of a score."""
    for site in sites:
        site.scale = 1.0
        site.plates = tuple(replace(plate, ratio=1.0) for plate in site.plates)
    layout = assign_roles(sum_out(aligned(sites), count), description, request.selection)
    for placement in layout.placements:
        site = placement.site
        if placement.role is Role.DATA:
            _check_fit(site)
        elif not (site.kind is Kind.LATENT or site.in_guide or site.members):
            placement.group = None
    return layout


def survey(call: Call, request: Request) -> Survey:
    """Learn how to score ``call``, or raise why no score would be fair."""
    trial, allocated = _fitting_plates(call)
    needs_autograd = trial.monitors[-1].calls_autograd
    with sandbox(call), Minibatch(), torch.set_grad_enabled(needs_autograd):
        seen = record(Program(trial := replace(trial)), call)
        if request.local == "prior" and any(
            s.kind is Kind.LATENT and s.enum_ids for s in seen.run.sites
        ):
            # A latent that is drawn given an enumerated one needs a value of it.
            seen = record(Program(trial := replace(trial, may_enumerate=False)), call)
    recipe = _recipe(request, trial, seen)
    program = replace(seen.run.program, tracer=recipe)
    return Survey(program, seen.description, needs_autograd, allocated)


def _fitting_plates(call: Call) -> tuple[Trial, int]:
    """A trial whose plates fit the data, and the bytes that its run allocated."""
    trial = Trial()
    allocated = _attempt(trial, call)
    if isinstance(allocated, Exception):
        # A plate that only scales a DataLoader's batch must keep its subsample_size.
        as_written = Trial(whole_plates=frozenset())
        if not isinstance(_attempt(as_written, call), Exception):
            trial = Trial(whole_plates=frozenset(as_written.monitors[-1].indexing_plates))
            allocated = _attempt(trial, call)
    monitor = trial.monitors[-1]
    for name, length in monitor.misfits.items():
        found = f"its indices pick from {length} rows"
        raise PlateDoesNotFit.named(name, monitor.plates[name][0], found)
    if not isinstance(allocated, Exception):
        return trial, allocated
    # A plate is to blame if the model runs once that plate has a size of the data.
    lengths = {length for shape in call.shapes() for length in shape if length > 1}
    for name, (size, _) in reversed(monitor.plates.items()):
        for length in sorted(lengths) if size not in lengths else ():
            if not isinstance(_attempt(Trial(sizes={name: length}), call), Exception):
                found = f"of shapes {list(call.shapes())}"
                raise PlateDoesNotFit.named(name, size, found) from allocated
    raise allocated


def _attempt(trial: Trial, call: Call) -> int | Exception:
    try:
        with sandbox(call), torch.enable_grad():
            sites = Program(trial).run_until_known(call).sites
    except Exception as error:
        return error
    densities = sum(site.log_prob.nbytes for site in sites if site.log_prob is not None)
    return trial.monitors[-1].allocated + 8 * densities


def _recipe(request: Request, trial: Trial, seen: Recording) -> Recipe:
    sites, description = seen.run.sites, seen.description
    error = trial.guide_errors[-1] if trial.guide_errors else None
    guided = {site.name for site in sites if site.in_guide}
    # Whether a latent belongs to one point is for the model to say, whatever the guide.
    layout = layout_of([site for site in sites if not site.in_guide], 1, description, request)
    data = {p.site.name for p in layout.placements if p.role is Role.DATA}
    if not data:
        raise ValueError("The model observes nothing in these data, so there is no score.")
    latents = [p for p in layout.placements if p.site.kind is Kind.LATENT]
    local = frozenset(p.site.name for p in latents if p.role is Role.LOCAL)
    parameters = frozenset(p.site.name for p in latents) - local
    if error is not None and parameters - guided:
        _raise_guide_failure(error, min(parameters - guided), local)
    _check_parameters(parameters & guided, data, seen)
    warn_of_latents_by_row(seen, layout, parameters & guided)

    recipe = Recipe(whole_plates=trial.whole_plates, may_enumerate=trial.may_enumerate)
    if request.local == "guide" and local:  # no replicates, since the proposal has seen the answer
        _check_proposals(local if error else local & guided, local, error, seen, request)
        return recipe
    plain = {s.name for s in sites if s.value is not None and not s.enum_ids}
    return replace(
        recipe,
        from_prior=local,
        keeps_auxiliary=False,
        stop_after=None if error is None else parameters,
        replicated=frozenset(trial.replicable & data & plain if request.replicates else ()),
    )


def _raise_guide_failure(error: Exception, missing: str, local: frozenset[str]) -> None:
    if not local:
        raise error
    raise ValueError(
        f"The guide failed on these data before it drew '{missing}' ({first_line(error)}). If "
        f"that is because its '{min(local)}' belongs to the training points, let it draw "
        f"'{missing}' and the other global latents first."
    ) from error


def _check_parameters(parameters: frozenset[str], data: set[str], seen: Recording) -> None:
    shapes = {(s.name, s.in_guide): {p.name: p.size for p in s.plates} for s in seen.run.sites}
    for name in sorted(parameters):
        if read := seen.description.amortised.get(name, frozenset()) & data:
            raise ValueError(
                f"The guide computes '{name}' from the values observed at '{min(read)}', "
                "which are the very values being scored, so the score would not be held-out. "
                "Let the guide keep what it learned in parameters, or name the plates in "
                f"which '{name}' is local in data_plates=[...]."
            )
        trained, needed = shapes[name, True], shapes[name, False]
        for plate in trained.keys() & needed.keys():
            if trained[plate] != needed[plate]:
                raise ValueError(
                    f"The guide has {trained[plate]} values of '{name}' in plate '{plate}', "
                    f"and these data need {needed[plate]}. To score new groups, pass "
                    f"data_plates=['{plate}']; to score known ones, keep the plate's size."
                )


def _check_proposals(
    proposed: frozenset[str],
    local: frozenset[str],
    error: Exception | None,
    seen: Recording,
    request: Request,
) -> None:
    placements = layout_of(seen.run.sites, 1, seen.description, request).placements
    joined = {p.site.name for p in placements if p.role is Role.LOCAL}
    for name in sorted(proposed):
        parents = seen.description.parents.get((True, name), frozenset())
        is_encoded = seen.description.amortised.keys() & ({name} | (parents & local))
        if error or not is_encoded or name not in joined:
            raise ValueError(
                f"local='guide' needs a guide that draws '{name}' from a density computed "
                "from each point's data, as an encoder does. This one's values belong to the "
                "training points, or have no density. Use local='prior'."
            ) from error


def _check_fit(site: Site) -> None:
    """One test row against a plate of the training size broadcasts without an error."""
    shape = site.value_shape or ()
    for plate in site.plates:
        if plate.dim and -plate.dim <= len(shape) and shape[plate.dim] < plate.size:
            raise PlateDoesNotFit.named(plate.name, plate.size, f"'{site.name}' has one value")
