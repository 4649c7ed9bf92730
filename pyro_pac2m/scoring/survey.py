"""Studies a batch of held-out data: its plates, its local latents, and whether a score is fair."""

import re
from dataclasses import replace

import torch

from pyro_pac2m.engines.runner import Plan, Settings, shapes_of
from pyro_pac2m.isolation.sandbox import sandbox
from pyro_pac2m.messages import first_line
from pyro_pac2m.scoring.recipe import HeldOutProgram
from pyro_pac2m.scoring.row_latents import warn_of_latents_by_row
from pyro_pac2m.scoring.whole_data import PlateDoesNotFit, RunMonitor
from pyro_pac2m.structure.dependencies import tensors_in
from pyro_pac2m.structure.enumeration import sum_out
from pyro_pac2m.structure.program import Call
from pyro_pac2m.structure.roles import Layout, Role, Selection, assign_roles
from pyro_pac2m.structure.sites import Kind, Site


class Survey:
    """Sets its ``program`` up to score a batch."""

    def __init__(self, local: str, selection: Selection, replicate: bool) -> None:
        if local not in ("prior", "guide"):
            raise ValueError(f"local must be 'prior' or 'guide', not {local!r}.")
        self._local, self._selection, self._replicate = local, selection, replicate
        self._shapes: object = None
        self.program = HeldOutProgram()
        self.needs_autograd = False
        #: The bytes that one draw allocates.
        self.allocated = 0

    def layout(self, sites: list[Site], count: int) -> Layout:
        for site in sites:
            site.scale = 1.0
            site.plates = tuple(replace(plate, ratio=1.0) for plate in site.plates)
        layout = assign_roles(sum_out(sites, count), self._dependencies, self._selection)
        for placement in layout.placements:
            site = placement.site
            if placement.role is Role.DATA:
                _check_fit(site)
            elif not (site.kind is Kind.LATENT or site.in_guide or site.members):
                placement.group = None  # a regulariser is no part of a score
        return layout

    def update(self, call: Call) -> None:
        """Study ``call``, unless it has the shapes of the last: another size may add sites."""
        if shapes_of(call) == self._shapes:
            return
        self._shapes = shapes_of(call)
        self.program.start_survey()
        self.allocated = self._survey_plates(call)
        with torch.set_grad_enabled(self.needs_autograd):
            self._survey_latents(call, self._local)
        if not self._replicate:
            self.program.replicated.clear()

    def _survey_plates(self, call: Call) -> int:
        monitor, error = self._monitored_run(call)
        if error is not None and "require grad" in str(error):  # the model calls autograd itself
            self.needs_autograd = True
            monitor, error = self._monitored_run(call)
        if error is not None:
            # A plate that only scales a DataLoader's batch must keep its subsample_size.
            self.program.widened = set()
            as_written, failure = self._monitored_run(call)
            self.program.widened = as_written.indexing_plates
            if failure is None:
                monitor, error = self._monitored_run(call)
        for name, (size, length) in monitor.misfits.items():
            raise PlateDoesNotFit(name, size, f"its indices pick from {length} rows")
        if error is not None:
            shapes = [tuple(tensor.shape) for tensor in tensors_in([call.args, call.kwargs])]
            is_about_shapes = re.search("size of tensor|mismatch|broadcastable", str(error))
            for _, name, size in reversed(monitor.plates.values()):
                if is_about_shapes and shapes and not any(size in shape for shape in shapes):
                    raise PlateDoesNotFit(name, size, f"of shapes {shapes}") from error
            raise error
        return monitor.allocated

    def _monitored_run(self, call: Call) -> tuple[RunMonitor, Exception | None]:
        program = self.program
        monitor = program.monitor = RunMonitor()
        program.guide_error = None
        try:
            with sandbox(call), torch.set_grad_enabled(self.needs_autograd):
                sites = program.run(call)
            monitor.allocated += 8 * sum(s.log_prob.nbytes for s in sites if s.log_prob is not None)
        except Exception as error:
            return monitor, error
        finally:
            program.monitor = None
        return monitor, None

    def _survey_latents(self, call: Call, local: str) -> None:
        program = self.program
        survey = Plan(program, Settings(1))
        sites = survey.study(call, [])
        self._dependencies = survey.dependencies
        guided = {site.name for site in sites if site.in_guide}
        if any(s.kind is Kind.LATENT and s.enum_ids for s in sites) and local == "prior":
            # A latent that is drawn given an enumerated one needs a value of it.
            program.may_enumerate = program.enumerates = False
            sites = survey.study(call, [])

        # Whether a latent belongs to one point is for the model to say, whatever the guide.
        placements = self.layout([site for site in sites if not site.in_guide], 1).placements
        data = {p.site.name for p in placements if p.role is Role.DATA}
        if not data:
            raise ValueError("The model observes nothing in these data, so there is no score.")
        latents = [p for p in placements if p.site.kind is Kind.LATENT]
        local_names = {p.site.name for p in latents if p.role is Role.LOCAL}
        parameters = {p.site.name for p in latents} - local_names
        self._check_guide_finished(parameters - guided, local_names)
        self._check_parameters(parameters, guided, data, sites)
        warn_of_latents_by_row(program, call, parameters & guided, data)

        program.is_survey = False
        program.replicated &= data
        if local == "guide" and local_names:
            self._check_proposals(local_names, guided, sites)
            program.replicated.clear()  # the proposal has seen the answer
            return
        program.from_prior, program.keeps_auxiliary = local_names, False
        if program.guide_error is not None:
            program.stop_after = parameters

    def _check_guide_finished(self, missing: set[str], local_names: set[str]) -> None:
        error = self.program.guide_error
        if error is None or not missing:
            return
        if not local_names:
            raise error
        raise ValueError(
            f"The guide failed on these data before it drew '{min(missing)}' ({first_line(error)})"
            f". If that is because its '{min(local_names)}' belongs to the training points, let "
            f"it draw '{min(missing)}' and the other global latents first."
        ) from error

    def _check_parameters(
        self, parameters: set[str], guided: set[str], data: set[str], sites: list[Site]
    ) -> None:
        for name in sorted(parameters):
            if read := self._dependencies.reads.get(name, set()) & data:
                raise ValueError(
                    f"The guide computes '{name}' from the values observed at '{min(read)}', "
                    "which are the very values being scored, so the score would not be held-out. "
                    "Let the guide keep what it learned in parameters, or name the plates in "
                    f"which '{name}' is local in data_plates=[...]."
                )
        shapes = {(s.name, s.in_guide): {p.name: p.size for p in s.plates} for s in sites}
        for name in sorted(parameters & guided):
            trained, needed = shapes[name, True], shapes[name, False]
            for plate in trained.keys() & needed.keys():
                if trained[plate] != needed[plate]:
                    raise ValueError(
                        f"The guide has {trained[plate]} values of '{name}' in plate '{plate}', "
                        f"and these data need {needed[plate]}. To score new groups, pass "
                        f"data_plates=['{plate}']; to score known ones, keep the plate's size."
                    )

    def _check_proposals(self, local_names: set[str], guided: set[str], sites: list[Site]) -> None:
        placements = self.layout(sites, 1).placements
        joined = {p.site.name for p in placements if p.role is Role.LOCAL}
        error = self.program.guide_error
        for name in sorted(local_names if error else local_names & guided):
            parents = self._dependencies.parents.get((True, name), frozenset())
            is_encoded = self._dependencies.amortised & ({name} | (parents & local_names))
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
            raise PlateDoesNotFit(plate.name, plate.size, f"'{site.name}' has one value")
