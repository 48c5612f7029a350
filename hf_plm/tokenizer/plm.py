"""The tokenizer for conversations with pictures and video."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

from jinja2 import TemplateError

from hf_plm.conversation import FORMAT_NAMES, IGNORE_INDEX, LOSS_FLAGS, Message, standard_role
from hf_plm.errors import DataError, UsageError, quoted, require_at_least, require_choice
from hf_plm.tokenizer.formats import CHATML, PLM_SFT, WARMUP, ConversationFormat, chat_template
from hf_plm.tokenizer.layout import Folded, Layout
from hf_plm.tokenizer.llama3 import Llama3Tokenizer, PathLike
from hf_plm.tokenizer.turns import arrange
from hf_plm.tokenizer.vocabulary import END_OF_TEXT, END_OF_TURN, IMAGE, VIDEO

Turns = Sequence[Mapping[str, Any]]


@dataclass
class PLMTokenizedSample:
    """Ids, and the positions in them that hold image tokens and that carry loss.

    `reason` says why a sample is not valid, or why a valid one was shortened.
    """

    text_ids: list[int] = field(default_factory=list)
    image_pos: list[int] = field(default_factory=list)
    response_pos: list[int] = field(default_factory=list)
    num_media_chunks: int = 0
    is_valid: bool = True
    reason: str = ""


class PLMTokenizer(Llama3Tokenizer):
    """`Llama3Tokenizer`, with PLM's conversations.

    `conversation_format` is the default for `encode_conversation`: `chatml` where the vocabulary comes with a ChatML
    template, and otherwise `plm_sft`. Control tokens that the vocabulary lacks are added after it.
    """

    _saved_settings: ClassVar = (*Llama3Tokenizer._saved_settings, "conversation_format", "chatml_system")

    def __init__(
        self,
        vocab_file: PathLike | None = None,
        *,
        conversation_format: str | None = None,
        chatml_system: str | None = None,
        source_chat_template: str | dict[str, str] | None = None,
        **kwargs: Any,
    ) -> None:
        named = {"image_token": IMAGE, "video_token": VIDEO, **kwargs.pop("model_specific_special_tokens", {})}
        named |= {role: kwargs.pop(role) for role in named if kwargs.get(role)}
        self.chatml_system = chatml_system
        super().__init__(vocab_file, model_specific_special_tokens=named, **kwargs)

        speaks_chatml = self._has_chatml_tokens() and END_OF_TURN not in self._added_tokens_encoder
        self.conversation_format = conversation_format or ("chatml" if speaks_chatml else "plm_sft")
        if self.conversation_format == "chatml" and source_chat_template:
            self._follow_template(source_chat_template)
        plm_sft = self.resolve_format("plm_sft")
        self.add_tokens(
            [plm_sft.opening, plm_sft.closing, plm_sft.header_start, plm_sft.header_end, plm_sft.turn_end],
            special_tokens=True,
        )
        self.pad_token = self.pad_token or self.eos_token or END_OF_TEXT
        self.chat_template: Any = self.chat_template or self.template_for(self.conversation_format)
        self._settle()

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: PathLike, *args: Any, **kwargs: Any) -> Self:
        # Arguments are merged with the saved settings before we see them again, so the caller's are kept apart.
        own = {name: kwargs.pop(name) for name in ("chat_template", "conversation_format") if name in kwargs}
        return super().from_pretrained(pretrained_model_name_or_path, *args, callers_settings=own, **kwargs)

    @classmethod
    def convert_to_native_format(cls, callers_settings: dict[str, Any], **saved: Any) -> dict[str, Any]:
        if "conversation_format" not in saved:
            # Another tokenizer's template knows no pictures or, like the official one, drops plain-string messages.
            saved["source_chat_template"] = saved.pop("chat_template", None)
        elif callers_settings.get("conversation_format", saved["conversation_format"]) != saved["conversation_format"]:
            saved.pop("chat_template", None)
        return saved | callers_settings

    def _has_chatml_tokens(self) -> bool:
        return {CHATML.header_start, CHATML.turn_end} <= self._added_tokens_encoder.keys()

    def _follow_template(self, template: str | dict[str, str]) -> None:
        """Take the default system text from the model's own template, and check that ours renders as it does."""
        source = template["default"] if isinstance(template, dict) else template
        roles = ("system", "user", "assistant", "user", "assistant")
        messages = [{"role": role, "content": f" {role} text\n"} for role in roles]

        def render(jinja: str) -> list[str]:
            cases = ((messages[1:2], True), (messages[1:], False), (messages, False))
            return [
                self.apply_chat_template(turns, chat_template=jinja, add_generation_prompt=prompt, tokenize=False)
                for turns, prompt in cases
            ]

        try:
            theirs = render(source)
        except TemplateError as error:
            theirs = [str(error)]
        opening, _, _ = theirs[0].partition(CHATML.turn_end)
        system_header = f"{CHATML.header_start}system{CHATML.header_gap}"
        self.chatml_system = opening.removeprefix(system_header) if opening.startswith(system_header) else None
        if render(self.template_for("chatml")) != theirs:
            raise UsageError(
                f"The chat template of {self.name_or_path} is not plain ChatML: it gives {quoted(theirs[0])}. "
                'Pass conversation_format="plm_sft" to train it in PLM\'s own format.'
            )

    def resolve_format(self, name: str | None = None) -> ConversationFormat:
        """The named format, or the default one, with this tokenizer's BOS, EOS and system text."""
        name = name or self.conversation_format
        require_choice("conversation_format", name, FORMAT_NAMES)
        if name == "warmup":
            return WARMUP
        if name == "chatml":
            if not self._has_chatml_tokens():
                raise UsageError("This vocabulary has no <|im_start|> and <|im_end|> for chatml. Use plm_sft.")
            return replace(CHATML, default_system=self.chatml_system)
        # transformers' checkpoints call the end of a turn EOS, but their conversations end as Meta's do.
        closing = self.eos_token if self.eos_token not in (None, END_OF_TURN, CHATML.turn_end) else PLM_SFT.closing
        opening = self.bos_token if self.bos_token not in (None, CHATML.header_start) else PLM_SFT.opening
        return replace(PLM_SFT, opening=opening, closing=closing)

    def template_for(self, name: str) -> str:
        """A format's chat template. `warmup` is no chat, so it gets that of the stage that follows it."""
        chat = self.resolve_format(name)
        return chat_template(self.resolve_format("plm_sft") if chat.captions_only else chat)

    @property
    def eot_id(self) -> int:
        return self.convert_tokens_to_ids(self.resolve_format().turn_end or END_OF_TURN)

    @property
    def stop_tokens(self) -> list[int]:
        return self.stop_tokens_for(self.conversation_format)

    def stop_tokens_for(self, name: str | None) -> list[int]:
        chat = self.resolve_format(name)
        tokens = (chat.closing, self.eos_token, chat.turn_end) if chat.turn_end else (self.eos_token, END_OF_TURN)
        return self.convert_tokens_to_ids([token for token in dict.fromkeys(tokens) if token])

    def encode_conversation(
        self,
        turns: Turns,
        media_type: str = "text",
        num_tiles: int = 0,
        tokens_per_tile: int = 256,
        max_length: int | None = None,
        conversation_format: str | None = None,
    ) -> PLMTokenizedSample:
        """A training sample from `{"from", "value"}` or `{"role", "content"}` turns.

        `num_tiles` counts an image's tiles, a video's frames or, for `multi_image`, the images. A conversation with
        nothing to learn from within `max_length` comes back empty and not valid; a malformed one raises `DataError`.
        """
        kinds, sizes = _media(media_type, num_tiles, tokens_per_tile)
        arranged = arrange(_messages(turns), kinds, in_place=media_type == "multi_image")
        try:
            folded = Layout(self, self.resolve_format(conversation_format)).conversation(arranged, sizes, max_length)
        except DataError as error:
            return PLMTokenizedSample(is_valid=False, reason=str(error))
        return self._unfold(folded, sizes, tokens_per_tile)

    def encode_prompt(
        self,
        question: str | Turns,
        media_type: str = "text",
        num_tiles: int = 0,
        tokens_per_tile: int = 256,
        *,
        conversation_format: str | None = None,
    ) -> PLMTokenizedSample:
        """A question, or the turns so far, laid out as in training up to where the answer starts."""
        kinds, sizes = _media(media_type, num_tiles, tokens_per_tile)
        messages = [Message("user", question)] if isinstance(question, str) else _messages(question)
        arranged = arrange(messages, kinds, in_place=media_type == "multi_image")
        folded = Layout(self, self.resolve_format(conversation_format)).prompt(arranged, sizes)
        folded.loss_spans.clear()
        return self._unfold(folded, sizes, tokens_per_tile)

    def _unfold(self, folded: Folded, sizes: list[int], tokens_per_tile: int) -> PLMTokenizedSample:
        sample = PLMTokenizedSample(reason=folded.shortened)
        ids, media, image_id = sample.text_ids, iter(folded.media), self.image_token_id
        for index, label in zip(folded.ids, folded.labels(), strict=True):
            if index == image_id:
                size = sizes[next(media)]
                sample.image_pos += range(len(ids), len(ids) + size)
                ids += [index] * size
            else:
                if label != IGNORE_INDEX:
                    sample.response_pos.append(len(ids))
                ids.append(index)
        sample.num_media_chunks = len(sample.image_pos) // tokens_per_tile
        return sample


def _media(media_type: str, num_tiles: int, tokens_per_tile: int) -> tuple[list[str], list[int]]:
    """Each item's kind, and its size in tokens."""
    require_choice("media_type", media_type, ("image", "multi_image", "video", "text"))
    require_at_least(1, tokens_per_tile=tokens_per_tile, num_tiles=None if media_type == "text" else num_tiles)
    if media_type == "text":
        return [], []
    if media_type == "multi_image":
        return ["image"] * num_tiles, [tokens_per_tile] * num_tiles
    return [media_type], [num_tiles * tokens_per_tile]


def _messages(turns: Turns) -> list[Message]:
    messages = []
    for index, turn in enumerate(turns):
        content = turn.get("value", turn.get("content")) if isinstance(turn, Mapping) else None
        if not isinstance(content, str):
            raise DataError(
                f"message {index + 1} is {quoted(turn)}",
                'Write it as {"from": role, "value": text} or {"role": role, "content": text}.',
            )
        role = standard_role(turn.get("from", turn.get("role")), index)
        messages.append(Message(role, content, all(turn.get(flag) not in (False, 0) for flag in LOSS_FLAGS)))
    return messages


def build_tokenizer(name: str, path: PathLike, **options: Any) -> Llama3Tokenizer:
    """A tokenizer by Meta's name for it: `llama3` for text alone, `plmchat` for conversations."""
    require_choice("The tokenizer's name", name, ("llama3", "plmchat"))
    tokenizer_class = PLMTokenizer if name == "plmchat" else Llama3Tokenizer
    return tokenizer_class.from_pretrained(path, **options)
