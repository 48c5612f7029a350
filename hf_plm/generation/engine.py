"""Examples to answers, a batch at a time, with each image decoded and prefilled once for all its questions."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import KW_ONLY, dataclass, field, replace
from itertools import islice
from typing import NamedTuple

import torch
from torch import nn

from hf_plm.answers.kind import Expected, Reply, Token
from hf_plm.answers.kinds import details_of
from hf_plm.batching.batch import PackedBatch
from hf_plm.batching.budget import ExampleSizes
from hf_plm.batching.collator import Packer
from hf_plm.batching.feature_cache import FeatureCache
from hf_plm.batching.loader import CollatedDataset, Microbatch, load_in_workers
from hf_plm.core.annotation import LabelKind
from hf_plm.errors import DataError, UsageError
from hf_plm.generation.choosing import Chooser, Spelling
from hf_plm.generation.constraint import Constraint
from hf_plm.generation.decoder import Decoder, Request, groups_in
from hf_plm.generation.plan import plan_batches, plan_rounds
from hf_plm.generation.sampling import AnswerEnd, Completion, Sampling
from hf_plm.generation.stock import needs_stock_generate, stock_generate
from hf_plm.log import with_progress
from hf_plm.models.devices import unused_memory
from hf_plm.models.families import family_of
from hf_plm.models.kv_cache import Group, tokens_held, values_per_token
from hf_plm.processor import PLMProcessor
from hf_plm.processor.example import Example, Row
from hf_plm.ranks import ParallelLayout
from hf_plm.rows.labels import CLASS_PROMPT, OBJECTS_PROMPT


class Answer(NamedTuple):
    index: int  # type: ignore[assignment]  # of its example
    prompt: Example  # with the accepted answers
    question: str  # the text of the last turn
    completion: Completion

    @property
    def expected(self) -> Expected:
        prompt, is_cut_off = self.prompt, self.completion.stop_reason == "length"
        return Expected(
            prompt.answers, self.question, prompt.visuals, is_cut_off=is_cut_off, annotation=prompt.annotation
        )

    @property
    def reply(self) -> Reply:
        """To be kept, so without the bytes of any media."""
        row = self.expected
        visuals = [one._replace(media=one.media._replace(data=None)) if not one.frames else one for one in row.visuals]
        return Reply(self.completion.text, row._replace(visuals=visuals), dict(self.completion.details))


class AnsweredBatch(NamedTuple):
    """Its answers and errors may be those of earlier batches too, or come with a later one."""

    answers: list[Answer]
    errors: list[DataError]  # of rows whose media could not be loaded
    packed: PackedBatch | None = None
    states: torch.Tensor | None = None  # of `packed`, unless `model.generate` answered
    indices: Sequence[int] = ()  # of the examples that were packed


@dataclass
class _PromptPacker:
    pack: Packer
    with_labels: bool

    def __call__(self, rows: Sequence[Row | Example], seed: int) -> tuple[list[Example], PackedBatch]:
        """The prompts, and a batch of them. With labels, the whole examples follow them in it, and share them."""
        examples = list(map(Example.from_row, rows))
        prompts = list(map(self.pack.processor.encoder().as_prompt, examples))
        packed = [*prompts, *examples] if self.with_labels else prompts
        return prompts, self.pack(packed)


@dataclass
class Engine:
    """All answers come from here: those of `generate`, `chat`, evaluations and GRPO. Use it under `inference`."""

    model: nn.Module
    processor: PLMProcessor
    sampling: Sampling
    _: KW_ONLY
    share_prefix: bool = True
    max_tokens: int | None = None  # of one prefill, like the next
    max_tiles: int | None = None
    # For keys and values, though one prefill is always held. By default, it follows from what is free.
    cache_bytes: int | None = None
    compile: bool = False
    layout: ParallelLayout = field(default_factory=ParallelLayout)
    feature_cache: FeatureCache | None = None
    likelihood: bool = False  # Choose among classes and options, unless the sampling asks for something else.
    classes: Sequence[str] = ()  # Those that the user named serve every row that has no answer, too.
    known_classes: Sequence[str] = ()  # of the data; by default, those that the model was trained on

    def __post_init__(self) -> None:
        self.ending, schema = AnswerEnd(self.processor), self.sampling.json_schema
        self.constraint = None if schema is None else Constraint.for_schema(schema, self.processor)
        may_choose = self.likelihood and not (self.sampling.temperature or self.constraint or self.uses_stock_generate)
        self._chooser = Chooser(self.processor) if may_choose else None

    @property
    def device(self) -> torch.device:
        return family_of(self.model).model.device

    @property
    def uses_stock_generate(self) -> bool:
        return needs_stock_generate(self.model, self.sampling)

    def answer(
        self,
        examples: Sequence[Row],
        rows: Iterable[int] | None = None,
        *,
        sizes: ExampleSizes | None = None,
        seed_of: Callable[[int], Sequence[int]] = lambda index: (index,),
        with_labels: bool = False,
    ) -> Iterator[AnsweredBatch]:
        """Answer the last question of this rank's share of the `rows`, or of all the examples.

        Every rank gets as many batches, so the last may be empty. `with_labels` also gives the states for their loss.
        """
        rounds = self._plan(sizes or ExampleSizes.of(examples), rows)[self.layout.rank]
        own = [Microbatch(indices) for batches in rounds for indices in batches if indices]
        feature_cache = None if self.uses_stock_generate else self.feature_cache  # That takes pixels.
        dataset = CollatedDataset(
            examples, _PromptPacker(Packer(self.processor, feature_cache=feature_cache), with_labels)
        )
        with closing(load_in_workers(dataset, self.layout, own)) as loaded:
            packed = iter(with_progress(loaded, "Answering", len(own)))
            for batches in rounds:
                yield from self._answer_round(list(filter(None, batches)), packed, seed_of)
                yield from (AnsweredBatch([], []) for indices in batches if not indices)
            next(packed, None)  # This ends the progress bar.

    def _plan(self, sizes: ExampleSizes, rows: Iterable[int] | None) -> list[list[list[list[int]]]]:
        """The batches do not depend on how many ranks there are."""
        if not self.share_prefix:
            sizes = sizes._replace(prefix_keys=0 * sizes.prefix_keys)
        rows = range(len(sizes.lengths)) if rows is None else rows
        max_tokens = self.max_tokens or self.processor.max_length
        batches = plan_batches(sizes, rows, max_tokens, self.sampling.max_rows, self.max_tiles)
        return plan_rounds(batches, self.layout.world_size, self.sampling.max_rows)

    def _answer_round(
        self,
        batches: list[list[int]],
        loaded: Iterator[tuple[list[Example], PackedBatch]],
        seed_of: Callable[[int], Sequence[int]],
    ) -> Iterator[AnsweredBatch]:
        """Each batch's states are given at once, so that none are held. The last brings all answers and errors."""
        answering, errors = Round(self), list[DataError]()
        for indices, (prompts, packed) in zip(batches, loaded, strict=False):
            present = sorted(sample.row for sample in packed.samples if 0 <= sample.row < len(prompts))
            cut = {row: error for row in present if (error := prompts[row].cut_error)}
            errors += [*packed.errors[: len(prompts) - len(present)], *cut.values()]
            requests = [Request(row, seed_of(indices[row])) for row in present if row not in cut]
            prefilled = AnsweredBatch([], [], *answering.add(packed, prompts, requests), indices)
            if indices is batches[-1]:
                answered = zip(batches, answering.finish(), strict=True)
                answers = [answer._replace(index=rows[answer.index]) for rows, own in answered for answer in own]
                prefilled = prefilled._replace(answers=answers, errors=errors)
            yield prefilled

    def annotated(self, prompt: Example) -> Example:
        """With all the classes. A row with no label is of the training rows' kind, if that suits it."""
        task, annotation = self.processor.task_defaults, prompt.annotation
        if not (annotation.kind or prompt.answers) and prompt.visuals:
            question = self.processor.encoder().layout.last_question(prompt.input_ids).strip()
            suits: dict[str, bool] = {
                LabelKind.CLASS: question == (task.prompt or "").strip(),
                LabelKind.OBJECTS: len(prompt.visuals) == 1,
                LabelKind.MOMENTS: any(visual.frames for visual in prompt.visuals),
            }
            # A model that learned a mixture has no one kind, but the default questions tell.
            by_question = {CLASS_PROMPT: LabelKind.CLASS if task.classes else "", OBJECTS_PROMPT: LabelKind.OBJECTS}
            annotation = annotation._replace(kind=task.kind if suits.get(task.kind) else by_question.get(question, ""))
        if annotation.kind == LabelKind.CLASS or (self.classes and not (annotation.kind or prompt.answers)):
            annotation = annotation._replace(
                kind=LabelKind.CLASS, options=self.classes or self.known_classes or task.classes
            )
        return replace(prompt, annotation=annotation)

    def spellings(self, prompt: Example) -> Sequence[Spelling]:
        """Of the answers that an `annotated` prompt is chosen among; none if it is generated."""
        if not self._chooser or self.processor.encoder().layout.has_started_answer(prompt.input_ids):
            return ()
        if prompt.annotation.kind == LabelKind.OPTIONS and self.processor.task_defaults.kind == LabelKind.OPEN:
            return ()
        return self._chooser.spellings(prompt.annotation, prompt.input_ids)

    def choose(self, decoder: Decoder, prompts: dict[int, Example]) -> dict[int, Completion]:
        """For those of the decoder's rows that are answered by likelihood."""
        spellings = {row: own for row, prompt in prompts.items() if (own := self.spellings(prompt))}
        if not (self._chooser and spellings):
            return {}
        logprobs = iter(decoder.logprobs([(row, one.ids) for row, own in spellings.items() for one in own]))
        return {row: self._chooser.completion(own, list(islice(logprobs, len(own)))) for row, own in spellings.items()}

    def as_answer(self, index: int, prompt: Example, completion: Completion) -> Answer:
        """With its details."""
        tokenizer, pieces = self.processor.tokenizer, self.processor.tokenizer.vocabulary.pieces
        answer = Answer(index, prompt, self.processor.encoder().layout.last_question(prompt.input_ids), completion)
        tokens = [
            Token(pieces[token] if token < len(pieces) else tokenizer.decode([token]).encode(), logprob)
            for token, logprob in zip(completion.ids, completion.logprobs, strict=True)
        ]
        details = {**completion.details, **details_of(completion.text, answer.expected, tokens)}
        if self.constraint and completion.stop_reason == "stop" and details.get("parsed") is None:
            details["parsed"] = json.loads(completion.text)  # A schema may ask for a number, or a list of them.
        return answer._replace(completion=completion._replace(details=details))

    def decoder(self) -> Decoder:
        return Decoder(self.model, self.sampling, self.ending, self.constraint, self.compile)


class _Question(NamedTuple):
    batch: int  # its number in the round
    row: int  # the decoder's number for its prompt
    prompt: Example
    request: Request  # with the row in its batch


class Round:
    """Batches of prompts that are prefilled in turn, and answered together as far as lanes and memory allow."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._decoder = engine, engine.decoder()
        self._answers: list[list[Answer]] = []
        self._waiting: list[_Question] = []
        self._num_prompts = 0
        model, device = family_of(engine.model).model, engine.device
        is_cast = device.type in ("cpu", "cuda") and torch.is_autocast_enabled(device.type)
        dtype = torch.get_autocast_dtype(device.type) if is_cast else model.dtype
        # The other half is for a prefill.
        room = unused_memory(device) // 2 if engine.cache_bytes is None else engine.cache_bytes
        self._room = room // (values_per_token(model.config) * dtype.itemsize)

    def add(
        self, batch: PackedBatch, prompts: Sequence[Example], requests: list[Request], keep_features: bool = False
    ) -> tuple[PackedBatch, torch.Tensor | None]:
        """Returns the batch on the device, with its states; unless `model.generate` answers."""
        engine, layout = self._engine, self._engine.processor.encoder().layout
        for row, *_ in requests if engine.constraint else ():
            if layout.has_started_answer(prompts[row].input_ids):
                raise UsageError(f"{prompts[row].origin} starts its answer, which json_schema does. Leave one out.")
        prompts = list(map(engine.annotated, prompts))
        questions = [
            _Question(len(self._answers), self._num_prompts + one.row, prompts[one.row], one) for one in requests
        ]
        self._answers.append([])
        if engine.uses_stock_generate:
            for question in questions:
                for completion in self._from_stock(batch, question.request):
                    self._record(question, completion)
            return batch, None
        groups = groups_in(batch, {request.row for request in requests}, self._num_prompts)
        needed = self._tokens_held([*self._decoder.groups, *groups], len(self._waiting) + len(requests))
        if len(self._waiting) >= engine.sampling.max_rows or needed > self._room:
            self._decode()
        self._waiting += questions
        self._num_prompts += len(prompts)
        batch = batch.to(engine.device)
        return batch, self._decoder.prefill(batch, groups, keep_features)

    def finish(self) -> list[list[Answer]]:
        """The answers of each batch. An answer's index is its prompt's."""
        self._decode()
        return self._answers

    def _tokens_held(self, groups: Sequence[Group], num_answers: int) -> int:
        sampling = self._engine.sampling
        return tokens_held(groups, min(num_answers, sampling.max_rows), sampling.max_new_tokens)

    def _decode(self) -> None:
        decoder, waiting, found = self._decoder, self._waiting, dict[int, Completion]()
        for turn in self._turns() if waiting else ():
            chosen = self._engine.choose(decoder, {question.row: question.prompt for question in turn.values()})
            requests = [one.request._replace(row=one.row) for one in turn.values() if one.row not in chosen]
            generated = iter(decoder.complete(requests))
            found |= {index: chosen.get(question.row) or next(generated) for index, question in turn.items()}
        for index, question in enumerate(waiting):
            self._record(question, found[index])
        self._decoder, self._waiting = self._engine.decoder(), []

    def _turns(self) -> Iterator[dict[int, _Question]]:
        """Opens as many groups at a time as fit, and gives their questions, by their places among those that wait.

        Only a single prefill may not fit: each group has its own copy of a long prefix that it shares with others.
        """

        def asking(groups: list[Group]) -> dict[int, _Question]:
            rows = {row for group in groups for row in group.rests}
            return {index: question for index, question in enumerate(self._waiting) if question.row in rows}

        room, turns = self._room, [groups := self._decoder.groups]
        if len(groups) > 1 and self._tokens_held(groups, len(self._waiting)) > room:
            room, turns = room - self._decoder.num_prefilled, [groups[:1]]
            for group in groups[1:]:
                if self._tokens_held(more := [*turns[-1], group], len(asking(more))) > room:
                    turns.append([])
                turns[-1].append(group)
        for own in turns:
            counts = range(self._engine.sampling.max_rows, 0, -1)
            lanes = next((count for count in counts if self._tokens_held(own, count) <= room), 1)
            self._decoder.open(lanes, own if len(turns) > 1 else None)
            yield asking(own)

    def _record(self, question: _Question, completion: Completion) -> None:
        engine = self._engine
        if engine.processor.encoder().layout.has_started_answer(question.prompt.input_ids):
            completion = completion._replace(text=engine.ending.text_of(completion.ids, was_started=True))
        self._answers[question.batch].append(engine.as_answer(question.request.row, question.prompt, completion))

    def _from_stock(self, batch: PackedBatch, request: Request) -> list[Completion]:
        engine = self._engine
        sample = next(sample for sample in batch.samples if sample.row == request.row)
        with torch.random.fork_rng([engine.device] if engine.device.type == "cuda" else []):
            torch.manual_seed(hash(tuple(request.seed)))
            return stock_generate(
                engine.model, engine.processor, batch, sample, engine.sampling, engine.ending, engine.constraint
            )
