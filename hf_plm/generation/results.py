"""From a record for each answer to the figures of an evaluation."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from hf_plm.generation.estimates import Estimate, estimate_mean
from hf_plm.storage import JsonDict

NO_VALUE = "(none)"


@dataclass
class Results:
    """A record may hold the scores of another answer to its row, under `baseline` or `swapped`."""

    records: Sequence[JsonDict]
    pictures: Sequence[int]  # for each record, a number that the rows of one picture share
    names: Sequence[str]  # of the scores; the first is the one that answers are ranked by
    groups: Sequence[object] | None = None  # each record's value in the column `group_by`

    def estimates(self, rows: Sequence[int] | None = None, of: str | None = None) -> dict[str, Estimate]:
        """Each score that applies to any of these records, or of all; with `of`, that of their other answers."""
        rows = range(len(self.records)) if rows is None else rows
        scores = [self.records[row].get(of, {}) if of else self.records[row] for row in rows]
        pictures = [self.pictures[row] for row in rows]
        found = {name: estimate_mean([one.get(name) for one in scores], pictures) for name in self.names}
        return {name: estimate for name, estimate in found.items() if estimate}

    def by_group(self) -> dict[str, list[int]]:
        """The records that have each value, the largest group first."""
        rows: dict[str, list[int]] = {}
        for row, value in enumerate(self.groups or ()):
            label = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            rows.setdefault(NO_VALUE if value in (None, "") else label, []).append(row)
        return dict(sorted(rows.items(), key=lambda item: (-len(item[1]), item[0])))

    def gains(self, over: str) -> list[float | None]:
        """For each record, how much higher its first score is than that of its other answer."""
        pairs = [(record.get(self.names[0]), record.get(over, {}).get(self.names[0])) for record in self.records]
        return [None if own is None or other is None else own - other for own, other in pairs]

    def is_looking(self) -> bool:
        """Whether swapping the pictures costs more than chance would explain."""
        cost = estimate_mean(self.gains("swapped"), self.pictures, is_share=False)
        return cost is not None and cost.low is not None and cost.low > 0

    def as_dict(self) -> JsonDict:
        figures = self._flat(None)
        for other in ("baseline", "swapped"):
            figures |= {f"{other}_{name}": estimate.mean for name, estimate in self.estimates(of=other).items()}
        if gains := [gain for gain in self.gains("baseline") if gain is not None]:
            figures |= {"better": sum(gain > 0 for gain in gains), "worse": sum(gain < 0 for gain in gains)}
        if self.groups is not None:
            figures["groups"] = {
                label: {"rows": len(rows), **self._flat(rows)} for label, rows in self.by_group().items()
            }
        return figures

    def _flat(self, rows: Sequence[int] | None) -> JsonDict:
        figures: JsonDict = {}
        for name, (mean, low, high, count) in self.estimates(rows).items():
            figures[name] = mean
            if low is not None:
                figures |= {f"{name}_low": low, f"{name}_high": high}
            if count < len(self.records if rows is None else rows):
                figures[f"{name}_rows"] = count
        return figures
