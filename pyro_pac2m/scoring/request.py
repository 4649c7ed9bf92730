"""What the user wants scored or predicted."""

from dataclasses import dataclass, replace
from typing import Any

from pyro_pac2m.arguments import checked_names
from pyro_pac2m.data.conversion import Batch
from pyro_pac2m.data.origin import batches_for, is_other_data, recall
from pyro_pac2m.structure.roles import Selection


@dataclass(frozen=True, eq=False)
class Request:
    """The public arguments that shape a run on held-out data, and what the caller knows."""

    #: Where local latents come from. "either" takes the guide if that is amortised.
    local: str = "prior"
    selection: Selection = Selection()
    from_prior: tuple[str, ...] = ()
    #: The training data, if the data extend them.
    past: Batch | None = None
    #: Whether to draw from the observed sites, beside scoring them.
    replicates: bool = True
    #: Whether to keep every site's value. The model then need not observe anything.
    predicts: bool = False
    #: Whether the data are the training data, so that every latent keeps the guide's value.
    is_training_data: bool = False
    #: Whether the data's rows are known to be others than those of the training data.
    has_new_rows: bool = False
    #: Whether what was given as the past is known not to be what the guide was trained on.
    has_other_past: bool = False
    #: Whether ``from_prior`` also serves other runs, so that this one may lack some of its names.
    may_lack_names: bool = False

    @classmethod
    def of(
        cls,
        local: str,
        data_plates: Any,
        data_sites: Any,
        from_prior: Any,
        **knowledge: bool,
    ) -> "Request":
        """From the public arguments, checked."""
        if local not in ("prior", "guide", "either"):
            raise ValueError(f"local must be 'prior', 'guide' or 'either', not {local!r}.")
        names = checked_names("from_prior", from_prior, least=0) or ()
        return cls(local, Selection.of(data_plates, data_sites), names, None, **knowledge)

    def with_past(self, past: Any, guide: Any, convert: bool) -> "Request":
        """The request for data that extend ``past``, if that is given."""
        if past is None:
            return self
        batches = batches_for(guide, past, convert, "past")
        if batches.single is None:
            raise TypeError("past must be one call's arguments, a tuple or a dict, not batches.")
        differs = is_other_data(batches, recall(guide))
        return replace(self, past=batches.single, has_other_past=differs)
