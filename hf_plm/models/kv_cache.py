"""The keys and values from which answers are decoded, in buffers whose shapes seldom change.

A group of rows holds its common prefix once, in pages, which all its rows read together. A row that is being answered
has a lane, for the rest of its prompt and its answer.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig

from hf_plm.models.attention import KeptKeys
from hf_plm.models.cached_attention import EMPTY, Buffers, StepIndices
from hf_plm.tokenizer.layout import common_length

PAGE = 256  # tokens. A GPU's cores share the pages of one long prompt, as they could not share the prompt.
_SHORTEST_LANE = 64


def bucket(size: int, least: int = 1) -> int:
    return max(1 << (size - 1).bit_length(), least)


def values_per_token(config: PreTrainedConfig) -> int:
    text = config.get_text_config()
    channels = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
    heads = getattr(text, "num_key_value_heads", None) or text.num_attention_heads
    return 2 * text.num_hidden_layers * heads * channels


class Group(NamedTuple):
    """Prompts, as places among the packed tokens."""

    prefix: np.ndarray
    rests: dict[int, np.ndarray]  # by row

    @property
    def num_pages(self) -> int:
        return -(-len(self.prefix) // PAGE)


def group_prompts(prompts: Mapping[int, np.ndarray]) -> list[Group]:
    """A prompt joins the one before it if no prompt of the group is then left with over a page, or over its half."""
    members: list[tuple[int, list[int]]] = []  # the length of the prefix, and the rows
    for row, own in prompts.items():
        if members:
            length, rows = members[-1]
            common = min(common_length(prompts[rows[0]], own), length)
            if max(len(prompts[one]) for one in (*rows, row)) - common <= min(common, PAGE):
                members[-1] = common, [*rows, row]
                continue
        members.append((len(own), [row]))
    return [Group(prompts[rows[0]][:length], {row: prompts[row][length:] for row in rows}) for length, rows in members]


def tokens_held(groups: Sequence[Group], num_lanes: int, max_new_tokens: int) -> int:
    """The most that a cache of these groups takes room for."""
    rests = [len(rest) for group in groups for rest in group.rests.values()]
    lane = bucket(max(rests, default=0) + max_new_tokens, _SHORTEST_LANE)
    return PAGE * sum(group.num_pages for group in groups) + sum(rests) + num_lanes * lane


class LaneToken(NamedTuple):
    """One to add to a lane."""

    lane: int
    parent: int | None = None  # the index in its step of the token before it, or -1; by default, the lane's last


class _Prompt(NamedTuple):
    group: int
    prefix_length: int
    rest: range  # in the store of those


class KVCache:
    """Made of several prefills, each with the groups of its prompts. It takes their keys over, a layer at a time."""

    def __init__(self, prefills: Sequence[tuple[KeptKeys, Sequence[Group]]]) -> None:
        groups = [group for _, own in prefills for group in own]
        self._first_pages = np.cumsum([0, *(group.num_pages for group in groups)])
        self._prompts: dict[int, _Prompt] = {}
        start = 0
        for index, group in enumerate(groups):
            for row, rest in group.rests.items():
                self._prompts[row] = _Prompt(index, len(group.prefix), range(start, start := start + len(rest)))
        self._device = next(iter(prefills[0][0].values())).device
        size = min(bucket(max(len(group.prefix) for group in groups), _SHORTEST_LANE), PAGE)

        def paged(group: Group, values: np.ndarray, blank: int) -> np.ndarray:
            return np.pad(values, (0, group.num_pages * size - len(values)), constant_values=blank).reshape(-1, size)

        self._page_positions = self._sent(
            np.concatenate([paged(one, np.arange(len(one.prefix)), EMPTY) for one in groups])
        )
        places = [
            (
                self._sent(np.concatenate([paged(one, one.prefix, one.prefix[0]) for one in own])),
                self._sent(np.concatenate([rest for one in own for rest in one.rests.values()])),
            )
            for _, own in prefills
        ]
        self._pages: dict[int, list[Tensor]] = {}
        self._rests: dict[int, Tensor] = {}
        for layer in list(prefills[0][0]):
            taken = [kept.pop(layer) for kept, _ in prefills]
            self._rests[layer] = torch.cat([one[:, rests] for one, (_, rests) in zip(taken, places, strict=True)], 1)
            taken = [taken.pop(0)[:, pages].transpose(2, 3) for pages, _ in places]
            self._pages[layer] = list(torch.cat(taken, 1).contiguous())
        self.open_lanes(0)

    def _sent(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self._device, non_blocking=True)

    @property
    def num_lanes(self) -> int:
        return len(self._rows)

    def open_lanes(self, count: int) -> None:
        """Empty ones, in place of any others."""
        self._rows: list[_Prompt | None] = [None] * count
        self._positions = np.full((count, _SHORTEST_LANE), EMPTY)  # of the token in each slot
        self._lanes = {
            layer: [one.new_zeros(count, one.shape[1], _SHORTEST_LANE, one.shape[3]) for one in pages]
            for layer, pages in self._pages.items()
        }
        self._places = self._num_pages = 0  # The most that single tokens have needed, so that their shapes stay.

    def keep_lanes(self, lanes: list[int]) -> None:
        """These become the first, the second and so on."""
        self._rows, self._positions = [self._rows[lane] for lane in lanes], self._positions[lanes]
        index = self._sent(np.array(lanes))
        for layer, store in self._lanes.items():
            self._lanes[layer] = [one.index_select(0, index) for one in store]
        self._places = self._num_pages = 0

    def start_row(self, lane: int, row: int) -> None:
        self._rows[lane] = prompt = self._prompts[row]
        self._make_room(count := len(rest := prompt.rest))
        self._positions[lane] = EMPTY
        self._positions[lane, :count] = prompt.prefix_length + np.arange(count)
        for layer, store in self._lanes.items() if count else ():
            for own, rests in zip(store, self._rests[layer], strict=True):
                own[lane, :, :count] = rests[rest.start : rest.stop].transpose(0, 1)

    def end_row(self, lane: int) -> None:
        self._rows[lane], self._positions[lane] = None, EMPTY

    def _make_room(self, length: int) -> None:
        if (more := bucket(length) - self._positions.shape[1]) > 0:
            self._positions = np.pad(self._positions, ((0, 0), (0, more)), constant_values=EMPTY)
            for layer, store in self._lanes.items():
                self._lanes[layer] = [torch.nn.functional.pad(one, (0, 0, 0, more)) for one in store]

    def step(self, tokens: Sequence[LaneToken], least: int = 1) -> tuple[Buffers, StepIndices]:
        """Give each token a slot. An idle lane may have one too, which reads nothing, to keep the step's shape.

        The numbers of pages and of their places are at least `least`.
        """
        lanes = np.array([token.lane for token in tokens])
        places, used = _ranks(lanes), (self._positions != EMPTY).sum(1)
        slots = used[lanes] + places
        self._make_room(int(slots.max()) + 1)
        seen = self._positions[lanes]  # by each token: a copy of its lane, with itself and its ancestors in this step
        groups, positions, last = np.full(len(tokens), -1), np.zeros(len(tokens), np.int64), dict[int, int]()
        for index, (lane, parent) in enumerate(tokens):
            if (prompt := self._rows[lane]) is None:
                continue
            groups[index], positions[index] = prompt.group, prompt.prefix_length + used[lane]
            if (before := last.get(lane, -1) if parent is None else parent) >= 0:
                seen[index], positions[index] = seen[before], positions[before] + 1
            seen[index, slots[index]] = self._positions[lane, slots[index]] = positions[index]
            last[lane] = index
        readers = np.full((self.num_lanes, bucket(int(places.max()) + 1)), -1)
        readers[lanes, places] = np.arange(len(tokens))
        pages, of_pages = self._read_pages(groups, least, keeps_shape=not places.any())
        indices = positions, lanes, slots, places, *of_pages, readers, (positions[:, None] - seen)[readers]
        in_use = {layer: [one[pages].detach() for one in store] for layer, store in self._pages.items()}
        buffers = Buffers(in_use, self._page_positions[pages].detach(), dict(self._lanes))
        return buffers, StepIndices(*map(self._sent, indices))

    def _read_pages(self, groups: np.ndarray, least: int, keeps_shape: bool) -> tuple[slice, list[np.ndarray]]:
        """A run of pages that has those of each token's group, and what `StepIndices` says of it."""
        starts, counts, (tokens,) = self._first_pages, np.diff(self._first_pages), np.nonzero(groups >= 0)
        own, places = groups[tokens], _ranks(groups) * (groups >= 0)
        first, end = int(starts[own.min()]), int(starts[own.max() + 1])
        width, size = bucket(int(places.max()) + 1, least), min(bucket(end - first, least), int(starts[-1]))
        if keeps_shape:
            width, size = self._places, self._num_pages = max(self._places, width), max(self._num_pages, size)
        first = min(first, int(starts[-1]) - size)
        readers = np.full((len(counts), width), -1)
        readers[own, places[tokens]] = tokens
        offsets = np.arange(max(counts.max(), least))
        pages = np.full((len(groups), len(offsets)), -1)
        pages[tokens] = np.where(offsets < counts[own, None], starts[own, None] - first + offsets, -1)
        return slice(first, first + size), [places, pages, readers.repeat(counts, 0)[first : first + size]]


def _ranks(values: np.ndarray) -> np.ndarray:
    """How many equal ones come before each."""
    counts, ranks = Counter[int](), []
    for value in values.tolist():
        ranks.append(counts[value])
        counts[value] += 1
    return np.array(ranks)
