"""Watches one plain run, and notes all that the analyses need to know of it.

It follows whole tensors through torch's functions, where ``locs[z]`` with a scalar ``z`` and
``torch.tensor([a, b])`` still show what they read. Its tape follows their elements, one level
down. ``pyro.ops.provenance`` uses a tensor subclass, which would stay behind in the model.
"""

import inspect
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from pyro.poutine.markov_messenger import MarkovMessenger
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from pyro_pac2m._runtime.containers import arrays_in, column_digests, is_array
from pyro_pac2m._runtime.dispatch import base_of, without_dispatch_modes, without_function_modes
from pyro_pac2m._runtime.messages import calling_module
from pyro_pac2m._runtime.pyro_runtime import HANDLERS
from pyro_pac2m._runtime.tensors import READS_VALUES, tensors_in
from pyro_pac2m.points.call import Call
from pyro_pac2m.points.description import Description
from pyro_pac2m.points.distributions import own_mask
from pyro_pac2m.points.minibatch import picks_rows
from pyro_pac2m.points.run import RunSetup, unconstrained_of
from pyro_pac2m.points.sites import Kind, Site
from pyro_pac2m.points.tape import Tape

#: Names of latents, ids of the tensors that existed before the run, and digests of the columns
#: that came into torch during it.
Tags = frozenset[str | int | bytes]
#: The tags of indices, and of any numbers, that are drawn outside a sample site.
RANDOM_INDEX, _NOISE = -1, -2

#: The functions that read no tensor's values.
_READS_ONLY_SHAPES = {"new", "new_zeros", "new_ones", "new_empty", "new_full"} | {
    f"{stem}_like" for stem in ("zeros", "ones", "empty", "full", "rand", "randn")
}
#: The arguments whose values these functions read. The other lends its shape, dtype or device.
_READ_ARGUMENTS = {
    **dict.fromkeys(["expand_as", "view_as", "reshape_as", "type_as", "to"], slice(1)),
    "new_tensor": slice(1, None),
}
#: The functions that bring an array of another library into torch.
_CONVERSIONS = {torch.tensor, torch.as_tensor, torch.asarray}


class Statement(NamedTuple):
    """The ``pyro.sample`` call that last made a site."""

    #: Equal for the sites that one line of a loop makes.
    place: Hashable
    #: Whether it lies inside ``pyro.markov``.
    is_markov: bool
    is_enumerated: bool
    fn: Any


class Recorder(TorchFunctionMode):
    """Tags each tensor of a run with what it was computed from.

    Run the call inside :meth:`watching`, and then ask :meth:`describe` or read the attributes.

    :param follows_rows: Whether the tape also follows each array of the arguments.
    """

    def __init__(self, call: Call, follows_rows: bool = False) -> None:
        super().__init__()
        self.tape = Tape()
        #: By a site's name.
        self.statements: dict[str, Statement] = {}
        #: The latents whose values the user's own code reads in Python, and those read as numbers.
        self.steering: set[Any] = set()
        self.read_as_numbers: set[Any] = set()
        #: The plates whose indices were used, and for those that picked from a tensor of another
        #: size than their own, both sizes.
        self.indexing_plates: set[str] = set()
        self.misfits: dict[str, tuple[int, int]] = {}
        #: The bytes that were allocated for what differs from draw to draw.
        self.allocated = 0
        #: Whether the model takes a derivative itself.
        self.calls_autograd = False
        #: Set by scoring, if it has made a subsampled plate cover all its rows.
        self.has_widened_plate = False
        #: The sites that have a density in the guide or in the model.
        self.unmasked: set[str] = set()
        #: Set by scoring, if the guide could not run to its end on these data.
        self.guide_error: Exception | None = None
        #: The unconstrained tensors of the parameters that the guide and the model have read.
        self.parameters: dict[str, Tensor] = {}
        #: The tape's keys for the arguments.
        self.row_keys: list[int] = []
        self._call, self._follows_rows = call, follows_rows
        self._tags = WeakIdKeyDictionary()
        self._roots: list[Tensor] = []  # kept alive, so that their ids stay their own
        #: By a latent's name: what its value was computed from.
        self._sources: dict[str, Tags] = {}
        #: By the id of a plate's indices: its name, its size and those indices.
        self._plates: dict[int, tuple[str, int, Tensor]] = {}
        foreign = [
            array for array in arrays_in((call.args, call.kwargs)) if not isinstance(array, Tensor)
        ]
        self._has_foreign = bool(foreign)
        self._columns = frozenset(d for array in foreign for d in column_digests(array))
        for tensor in call.tensors():
            self._follow_rows(tensor)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Record the run inside this block. The caller provides a sandbox."""
        with _Listener(self), self.tape, self:
            yield

    def tags(self, value: Any) -> Tags:
        """All that the tensors in ``value`` were computed from."""
        found: Tags = frozenset()
        for tensor in tensors_in(value):
            if tensor not in self._tags:
                self._roots.append(tensor)
                self._tags[tensor] = frozenset(() if tensor.requires_grad else [id(tensor)])
                if self._has_foreign and _is_of_numpy(tensor):
                    self._tags[tensor] |= self._imported(tensor)
            found |= self._tags[tensor]
        return found

    def latents_in(self, value: Any) -> frozenset[str]:
        """The latents that the tensors in ``value`` were computed from."""
        return _latents(self.tags(value))

    def note_plate(self, name: str, size: int, indices: Tensor) -> None:
        """From here on, see what the plate's indices pick from."""
        self._plates[id(indices)] = name, size, indices

    def note_site(self, message: Any) -> None:
        """Tag a sample site's value as that latent alone, or a plate's indices as nothing.

        What reads the value then counts as reading the latent, and not the latent's own parents.
        """
        name, value = message["name"], message["value"]
        if site_is_subsample(message):
            if picks_rows(message):
                self._tags.update(dict.fromkeys(tensors_in(value), frozenset()))
            return
        is_markov = any(isinstance(handler, MarkovMessenger) for handler in HANDLERS)
        is_enumerated = not message["is_observed"] and bool(message["infer"].get("enumerate"))
        self.statements[name] = Statement(place(), is_markov, is_enumerated, message["fn"])
        if not message["is_observed"] and isinstance(value, Tensor):
            if message["mask"] is not False and own_mask(message["fn"], value) is not False:
                self.unmasked.add(name)
            self._sources.setdefault(name, self.tags(value))
            self._tags[value] = frozenset([name])
            self.tape.follow(name, value)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, draws_before = getattr(func, "__name__", ""), self.tape.num_draws
        self.calls_autograd |= name in ("grad", "backward")
        if self._plates and name not in ("__get__", "size", "__len__", "dim"):
            self._note_indices(name, args, kwargs)
        read = args[_READ_ARGUMENTS[name]] if name in _READ_ARGUMENTS else [args, kwargs]
        tags = frozenset() if name in _READS_ONLY_SHAPES else self.tags(read)
        result = func(*args, **(kwargs or {}))
        outputs = list(tensors_in(args[0] if name == "__setitem__" else result))
        if func in READS_VALUES and not calling_module().startswith(("torch.", "pyro.")):
            self.steering |= tags
            if func is not Tensor.__bool__:
                self.read_as_numbers |= tags
        elif name == "broadcast_tensors":
            for output, source in zip(outputs, tensors_in(args), strict=True):
                self._tags[output] = self.tags(source)
        elif outputs:
            if func in (torch.randint, torch.randperm, torch.multinomial):
                tags |= {RANDOM_INDEX}
            if self.tape.num_draws > draws_before:
                tags |= {_NOISE}
            if func in _CONVERSIONS and self._has_foreign and args and not tags:
                tags = self._imported(result) if is_array(args[0]) else tags
            for output in outputs:
                self._tag(output, tags, is_written=bool(args) and output is args[0])
        return result

    def describe(self, sites: list[Site]) -> Description:
        """The description of the run that gave these sites, but for ``mixed`` and ``indices``."""
        in_model = {site.name for site in sites if not site.in_guide}
        observed = {s.name: _roots(self.tags(s.value)) for s in sites if s.value is not None}
        tensors = self._call.tensors()
        inputs = _roots(self.tags([t for t in tensors if t.is_floating_point()])) | self._columns
        data = inputs.union(*observed.values())
        parents, amortised, roots_read = {}, {}, dict[str, Tags]()
        for site in sites:
            tags = self.tags(site.log_prob)
            is_draw = site.in_guide and site.kind is Kind.LATENT
            if is_draw:
                tags |= self._sources.get(site.name, frozenset())
            read = parents[site.in_guide, site.name] = _latents(tags) - {site.name}
            if is_draw:
                # An auxiliary site is a step in drawing the latent that follows it.
                roots = _roots(tags).union(*(roots_read.get(p, ()) for p in read - in_model))
                roots_read[site.name] = roots
                if roots & data:
                    amortised[site.name] = frozenset(n for n in observed if observed[n] & roots)
        readers = self._readers_of_arguments(sites)
        return Description(parents, {}, amortised, readers, _latents(self.steering))

    def _readers_of_arguments(self, sites: list[Site]) -> frozenset[str]:
        """The model's sites whose densities read any of the call's arguments, other than masks."""
        tensors = [tensor for tensor in self._call.tensors() if tensor.dtype is not torch.bool]
        arguments = _roots(self.tags(tensors))
        return frozenset(
            site.name
            for site in sites
            if not site.in_guide
            and any(tag in arguments or isinstance(tag, bytes) for tag in self.tags(site.log_prob))
        )

    def _tag(self, output: Tensor, tags: Tags, is_written: bool) -> None:
        """Tag the result of a function. A write through a view tags its base too."""
        self._tags[output], base = tags, base_of(output)
        if base is not None and is_written:
            self._tags[base] = tags | self.tags(base)
        is_new = base is None and not is_written and output.layout is torch.strided
        if is_new and (_NOISE in tags or _latents(tags)):
            self.allocated += output.nbytes

    def _imported(self, tensor: Tensor) -> Tags:
        """The tags of a tensor that has come from NumPy or a frame.

        Torch cannot see what is done to a frame, so its columns are known by their contents.
        """
        with without_function_modes(), without_dispatch_modes():
            digests = frozenset(column_digests(tensor))
            if digests and digests <= self._columns:
                self._follow_rows(tensor)
        return digests

    def _follow_rows(self, tensor: Tensor) -> None:
        if self._follows_rows and tensor.dim():
            self.row_keys.append(len(self.row_keys))
            self.tape.follow(self.row_keys[-1], tensor)

    def _note_indices(self, operation: str, args: Any, kwargs: Any) -> None:
        """Note each plate whose indices this function takes, and whether they fit their target."""
        for given in self._plates.keys() & map(id, tensors_in([args, kwargs])):
            plate, size, indices = self._plates[given]
            self.indexing_plates.add(plate)
            length = _indexed_length(operation, args, indices)
            if length is not None and length != size:
                self.misfits[plate] = size, length


def _roots(tags: Tags) -> Tags:
    """The tags of tensors and columns that came from outside the run."""
    return frozenset(tag for tag in tags if not isinstance(tag, str)) - {RANDOM_INDEX, _NOISE}


def _latents(tags: Any) -> frozenset[str]:
    """The tags that are names of latents."""
    return frozenset(tag for tag in tags if isinstance(tag, str))


def _is_of_numpy(tensor: Tensor) -> bool:
    """Whether the memory is NumPy's, as after ``torch.from_numpy``, which no mode sees."""
    with without_function_modes():
        return tensor.layout is torch.strided and not tensor.untyped_storage().resizable()


def place() -> Hashable:
    """From inside a handler: the lines of the user's code that have led to this site."""
    frame: Any = inspect.currentframe()
    lines = set()
    while frame is not None and frame.f_code is not RunSetup.run.__code__:
        if not frame.f_globals.get("__name__", "").startswith(("pyro.", "pyro_pac2m.")):
            lines.add((frame.f_code, frame.f_lineno))
        frame = frame.f_back
    return frozenset(lines)


def _indexed_length(operation: str, args: Any, index: Tensor) -> int | None:
    """The length of the dim that ``index`` picks from, or None if the function is no such pick."""
    if operation == "index_select" and len(args) == 3:
        return int(args[0].shape[args[1]])
    if operation != "__getitem__" or args[0] is index:
        return None
    keys = [k for k in (args[1] if isinstance(args[1], tuple) else [args[1]]) if k is not None]
    at = next((i for i, key in enumerate(keys) if key is index), None)
    if at is None:
        return None
    return int(args[0].shape[at - len(keys) if any(k is ... for k in keys[:at]) else at])


class _Listener(Messenger):
    """Tells a recorder of each sample site and each parameter."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def _pyro_post_sample(self, msg: Any) -> None:
        with without_function_modes():
            self._recorder.note_site(msg)

    def _pyro_post_param(self, msg: Any) -> None:
        self._recorder.parameters[msg["name"]] = unconstrained_of(msg["value"])
