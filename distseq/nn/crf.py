"""A linear-chain conditional random field."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from distseq.kernels import crf
from distseq.nn.labels import IGNORED, checked_labels, count_labels
from distseq.ragged import Ragged


class CRF(nn.Module):
    """A criterion over whole tag sequences. A tag of -100 is unknown, and summed over.

    `allowed` is a boolean table [num_tags + 1, num_tags + 1], from by to, whose last row and column stand for the
    start and the end of a row. It binds `decode` and `marginals` but not the loss, which so stays finite on any tags.
    """

    forbidden: Tensor | None

    def __init__(self, num_tags: int, allowed: Sequence[Sequence[bool]] | Tensor | None = None) -> None:
        super().__init__()
        if num_tags < 1:
            raise ValueError(f"num_tags must be 1 or more, got {num_tags}")
        table = None if allowed is None else torch.as_tensor(allowed, dtype=torch.bool)
        if table is not None and table.shape != (num_tags + 1, num_tags + 1):
            raise ValueError(f"allowed must have shape {[num_tags + 1] * 2}, got {list(table.shape)}")
        self.num_tags = num_tags
        self.allowed = None if table is None else table.tolist()
        self.register_buffer("forbidden", None if table is None else ~table, persistent=False)
        self.transitions = nn.Parameter(torch.empty(num_tags, num_tags))
        self.start = nn.Parameter(torch.empty(num_tags))
        self.end = nn.Parameter(torch.empty(num_tags))
        self.reset_parameters()

    @classmethod
    def bio(cls, tag_names: Sequence[str]) -> "CRF":
        """A CRF that decodes only whole spans, for BIO, BIOES or BILOU names such as "B-PER".

        Each rule holds only where the tags can meet it: with no "B-PER", a span may open with "I-PER".
        """
        matches = (re.fullmatch(r"([BIESLU])(?:[-_](.*))?", name) for name in tag_names)
        roles = {"L": "E", "U": "S"}
        tags = [(roles.get(match[1], match[1]), match[2]) if match else ("O", None) for match in matches]
        known = set(tags)

        def may_follow(before: tuple[str, str | None], after: tuple[str, str | None]) -> bool:
            if before[0] in "BI" and after[0] in "IE" and before[1] == after[1]:
                return True
            left_open = before[0] in "BI" and ("E", before[1]) in known
            never_opened = after[0] in "IE" and ("B", after[1]) in known
            return not (left_open or never_opened)

        tags.append(("O", None))  # the start and the end
        return cls(len(tag_names), [[may_follow(before, after) for after in tags] for before in tags])

    def reset_parameters(self) -> None:
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -0.1, 0.1)

    def forward(self, emissions: Ragged, tags: Ragged) -> Tensor:
        """The negative log-likelihood of tags [rows, steps] under emissions [rows, steps, num_tags], over all rows."""
        chain = self._chain(emissions, constrained=False)
        if not isinstance(tags, Ragged) or tags.layouts != emissions.layouts or tags.flat.dim() != 1:
            raise ValueError(f"tags must be a Ragged with one tag for each step of the emissions, {IGNORED} if unknown")
        labels = checked_labels(tags.flat, self.num_tags, "tags")
        return crf.negative_log_likelihood(chain, emissions.layouts[-1], labels)

    def total(self, output: Ragged, target: Ragged) -> Tensor:
        return self(output, target)

    def count(self, target: Ragged) -> Tensor:
        return count_labels(target)

    def decode(self, emissions: Ragged) -> Ragged:
        """The most likely allowed tags, [rows, steps]."""
        chain = self._chain(emissions, constrained=True)
        return emissions.with_flat(crf.best_paths(chain, emissions.layouts[-1]))

    def marginals(self, emissions: Ragged) -> Ragged:
        """The probability of each tag at each step among allowed paths, [rows, steps, num_tags], with no gradient."""
        chain = self._chain(emissions, constrained=True)
        return emissions.with_flat(crf.marginals(chain, emissions.layouts[-1]))

    def _chain(self, emissions: Ragged, constrained: bool) -> crf.Chain:
        if not isinstance(emissions, Ragged):
            raise TypeError(f"emissions must be a Ragged, got {type(emissions).__name__}; see Ragged.from_padded")
        if emissions.flat.shape[1:] != (self.num_tags,):
            raise ValueError(f"emissions must have shape [rows, steps, {self.num_tags}], got {list(emissions.shape)}")
        dtype = torch.promote_types(torch.promote_types(emissions.dtype, self.start.dtype), torch.float32)
        flat, *scores = (part.to(dtype) for part in (emissions.flat, self.transitions, self.start, self.end))
        if constrained and self.forbidden is not None:
            masks = self.forbidden[:-1, :-1], self.forbidden[-1, :-1], self.forbidden[:-1, -1]
            scores = [part.masked_fill(mask, crf.IMPOSSIBLE) for part, mask in zip(scores, masks, strict=True)]
        return crf.Chain(flat, *scores)

    def extra_repr(self) -> str:
        return f"{self.num_tags}{', constrained' * (self.allowed is not None)}"
