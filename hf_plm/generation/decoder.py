"""The one way to generate: packed batches are prefilled in turn, and answers go on from all their prompts together."""

import math
from collections import deque
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from hf_plm.batching.batch import PackedBatch
from hf_plm.generation.constraint import Constraint
from hf_plm.generation.sampling import AnswerEnd, Completion, Sampling, logits_not_finite
from hf_plm.generation.step import CompiledStep, decode_step
from hf_plm.models.attention import KeptKeys, use_packed_attention
from hf_plm.models.families import family_of
from hf_plm.models.forward import hidden_states
from hf_plm.models.kv_cache import Group, KVCache, LaneToken, group_prompts

_TOKENS_AT_ONCE = 256  # Each has a result for every page and, in a tree, logits for the whole vocabulary.


class Request(NamedTuple):
    """One answer to make."""

    row: int  # that of its prompt
    seed: Sequence[int] = (0,)
    more_ids: Sequence[int] = ()  # text that follows the prompt, such as the later turns of a chat


@dataclass
class _Answer:
    random: np.random.Generator
    constraint: Constraint | None
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)


def groups_in(batch: PackedBatch, rows: Collection[int], first_row: int = 0) -> list[Group]:
    """Of these rows of the batch, which a decoder is to know by numbers that are higher by `first_row`."""
    assert batch.packing is not None
    prompts = zip(batch.samples, batch.packing.token_indices(), strict=True)
    return group_prompts({first_row + sample.row: own for sample, own in prompts if sample.row in rows})


def _uncompiled() -> AbstractContextManager[object]:
    """Blocks that were compiled for training would be compiled again for each layer's keys."""
    return torch.compiler.set_stance("force_eager")


class Decoder:
    """`prefill` some batches, `open` their prompts, and then ask about those. Use it under `inference`."""

    def __init__(
        self, model: nn.Module, sampling: Sampling, ending: AnswerEnd, constraint: Constraint | None, compile: bool
    ) -> None:
        self._model, self._sampling, self._ending, self._constraint = model, sampling, ending, constraint
        self._family, self._compiled_step = family_of(model), CompiledStep() if compile else None
        self._least = 2 if compile else 1  # A size of 1 would be compiled apart.
        self._prefills: list[tuple[KeptKeys, list[Group]]] = []
        self._last_states: dict[int, torch.Tensor] = {}  # of each prompt, in the order of the groups

    @property
    def groups(self) -> list[Group]:
        return [group for _, own in self._prefills for group in own]

    @property
    def num_prefilled(self) -> int:
        """The tokens whose keys are held."""
        return sum(next(iter(kept.values())).shape[1] for kept, _ in self._prefills)

    def open(self, max_lanes: int, some: list[Group] | None = None) -> None:
        """All the groups, which uses the prefills up; or `some` of a single prefill's, in place of any others."""
        self._max_lanes, prefills = max_lanes, self._prefills
        if some is not None:
            prefills = [(dict(prefills[0][0]), some)]
            vars(self).pop("_cache", None)  # before the next takes its memory
        self._cache = KVCache(prefills)

    def prefill(self, batch: PackedBatch, groups: list[Group], keep_features: bool = False) -> torch.Tensor:
        """The batch must be on the model's device. Returns its states."""
        with use_packed_attention(self._family.model), _uncompiled():
            states = hidden_states(self._model, batch, kept := KeptKeys(), keep_features)
        self._prefills += [(kept, groups)] if groups else []
        for group in groups:
            for row, rest in group.rests.items():
                self._last_states[row] = states[int((rest if len(rest) else group.prefix)[-1])].clone()
        return states

    def logprobs(self, continuations: Sequence[tuple[int, Sequence[int]]]) -> list[float]:
        """That of some tokens after a row's prompt, for each. Those that start alike are computed once."""
        totals: list[float] = []
        with use_packed_attention(self._family.model):
            while len(totals) < len(continuations):
                # A node is a row and the tokens so far. The last token is only predicted, and needs none.
                nodes: dict[tuple[int, ...], int] = {}
                end = len(totals)
                while end < len(continuations) and len(nodes) < _TOKENS_AT_ONCE:
                    row, ids = continuations[end]
                    for length in range(1, len(ids)):
                        nodes.setdefault((row, *ids[:length]), len(nodes))
                    end += 1
                totals += self._logprobs_in_tree(nodes, continuations[len(totals) : end])
        if not all(map(math.isfinite, totals)):
            raise logits_not_finite()
        return totals

    def _logprobs_in_tree(
        self, nodes: dict[tuple[int, ...], int], continuations: Sequence[tuple[int, Sequence[int]]]
    ) -> list[float]:
        lanes = {row: lane for lane, row in enumerate(dict.fromkeys(row for row, _ in continuations))}
        states = torch.stack([self._last_states[row] for row in lanes])
        if nodes:
            self._cache.open_lanes(len(lanes))
            for row, lane in lanes.items():
                self._cache.start_row(lane, row)
            tokens = [LaneToken(lanes[node[0]], nodes.get(node[:-1], -1)) for node in nodes]
            states = torch.cat([self._feed(tokens, self._sent([node[-1] for node in nodes])), states])
        places = nodes | {(row,): len(nodes) + lane for row, lane in lanes.items()}
        steps = [(places[row, *own[:index]], token) for row, own in continuations for index, token in enumerate(own)]
        before, ids = self._sent(steps).T
        values = iter(self._family.head(states).float().log_softmax(-1)[before, ids].tolist())
        return [math.fsum(islice(values, len(own))) for _, own in continuations]

    def complete(
        self, requests: Sequence[Request], on_token: Callable[[list[int]], None] | None = None
    ) -> list[Completion]:
        """A finished answer gives its lane to one that waits. `on_token` gets an answer's ids whenever they grow."""
        if not requests:
            return []
        constraint, order = self._constraint, {row: index for index, row in enumerate(self._last_states)}
        answers = [_Answer(np.random.default_rng(one.seed), constraint and constraint.copy()) for one in requests]
        # In the order of the pages, so that a step needs only a short run of those.
        waiting = deque(sorted(zip(requests, answers, strict=True), key=lambda pair: order[pair[0].row]))
        lanes: list[_Answer | None] = [None] * min(len(requests), self._max_lanes)
        self._cache.open_lanes(len(lanes))
        states = torch.stack([self._last_states[requests[0].row]] * len(lanes))
        with use_packed_attention(self._family.model):
            while waiting or any(lanes):
                for lane in [lane for lane, answer in enumerate(lanes) if not answer][: len(waiting)]:
                    request, lanes[lane] = waiting.popleft()
                    states[lane] = self._start(request, lane)
                ids, unfed = self._choose(states, lanes, on_token)
                needed = max(len(unfed), self._least)
                if unfed and not waiting and 2 * needed <= len(lanes):  # So a step has one of only a few widths.
                    kept = sorted(range(len(lanes)), key=lambda lane: lane not in unfed)
                    kept = kept[: len(lanes) >> ((len(lanes) // needed).bit_length() - 1)]
                    self._cache.keep_lanes(kept)
                    lanes, ids = [lanes[lane] for lane in kept], ids[self._sent(kept)]
                    unfed = {new: unfed[old] for new, old in enumerate(kept) if old in unfed}
                states = self._advance(ids, unfed) if unfed else states
        return [self._ending.completion(answer.ids, answer.logprobs) for answer in answers]

    def _start(self, request: Request, lane: int) -> torch.Tensor:
        """Returns the state that predicts the first token."""
        self._cache.start_row(lane, request.row)
        state = self._last_states[request.row]
        for start in range(0, len(request.more_ids), _TOKENS_AT_ONCE):
            ids = request.more_ids[start : start + _TOKENS_AT_ONCE]
            state = self._feed([LaneToken(lane)] * len(ids), self._sent(ids))[-1]
        return state

    def _choose(
        self, states: torch.Tensor, lanes: list[_Answer | None], on_token: Callable[[list[int]], None] | None
    ) -> tuple[torch.Tensor, dict[int, list[int]]]:
        """A token for each lane, still on the device; and the new tokens of each lane that goes on. Ends the others."""
        logits = self._family.head(states)
        if self._constraint:
            allowed = torch.ones(logits.shape, dtype=torch.bool)
            for lane, answer in enumerate(lanes):
                if answer and answer.constraint:
                    allowed[lane] = answer.constraint.allowed(logits.shape[1])
            logits = logits.where(allowed.to(logits.device, non_blocking=True), -torch.inf)
        ids, logprobs = self._sampling.choose(logits, [answer.random.random() if answer else 0 for answer in lanes])
        chosen = torch.stack([ids.to(logprobs.dtype), logprobs], 1).tolist()  # the step's one wait for the device
        unfed = {}
        for lane, (answer, (token, logprob)) in enumerate(zip(lanes, chosen, strict=True)):
            if not answer:
                continue
            if not math.isfinite(logprob):  # One such logit spoils its whole row.
                raise logits_not_finite()
            new_ids = self._extend(answer, int(token), logprob)
            if on_token:
                on_token(answer.ids)
            if new_ids[-1] in self._ending.stop_ids or len(answer.ids) == self._sampling.max_new_tokens:
                lanes[lane] = None
                self._cache.end_row(lane)
            else:
                unfed[lane] = new_ids
        return ids, unfed

    def _extend(self, answer: _Answer, token: int, logprob: float) -> list[int]:
        """Add the token, and any that a schema forces after it, which then take one pass together."""
        new_ids = [token]
        if answer.constraint and token not in self._ending.stop_ids:
            answer.constraint.advance(new_ids)
            new_ids = (new_ids + answer.constraint.take_forced())[: self._sampling.max_new_tokens - len(answer.ids)]
        answer.ids += new_ids
        answer.logprobs += [logprob] + [0.0] * (len(new_ids) - 1)
        return new_ids

    def _advance(self, ids: torch.Tensor, unfed: dict[int, list[int]]) -> torch.Tensor:
        """The next state of every lane. That of an idle one means nothing."""
        if any(len(own) > 1 for own in unfed.values()):
            tokens = [LaneToken(lane) for lane, own in unfed.items() for _ in own]
            ends = {token.lane: index for index, token in enumerate(tokens)}
            states = self._feed(tokens, self._sent([one for own in unfed.values() for one in own]))
            return states[self._sent([ends.get(lane, 0) for lane in range(len(ids))])]
        tokens = list(map(LaneToken, range(len(ids))))
        if self._compiled_step:
            return self._compiled_step(self._family.language_model, ids, *self._cache.step(tokens, self._least))
        return self._feed(tokens, ids)

    def _feed(self, tokens: Sequence[LaneToken], ids: torch.Tensor) -> torch.Tensor:
        with _uncompiled():
            return decode_step(self._family.language_model, ids, *self._cache.step(tokens))

    def _sent(self, values: Sequence[object]) -> torch.Tensor:
        return torch.tensor(values).to(self._family.model.device, non_blocking=True)
