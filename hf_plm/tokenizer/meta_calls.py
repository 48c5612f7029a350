"""The calls of Meta's tokenizer classes that transformers' do not have, so that code written for those runs on ours."""

from collections.abc import Iterable
from typing import Any

from hf_plm.errors import UsageError
from hf_plm.tokenizer.calling import CallableTokenizer


class MetaCalls(CallableTokenizer):
    def encode(self, *args: Any, add_bos: bool | None = None, add_eos: bool | None = None, **kwargs: Any) -> list[int]:
        """transformers' `encode`. `add_bos` and `add_eos` choose the two ends, as in Meta's."""
        if args[1:] and isinstance(args[1], bool):
            raise UsageError(
                "encode's second argument is text_pair, and cannot be true or false. "
                "Name them: encode(text, add_bos=…, add_eos=…)."
            )
        if "s" in kwargs:
            args = (kwargs.pop("s"), *args)
        if add_bos is None and add_eos is None:
            return super().encode(*args, **kwargs)
        adds_own = kwargs.pop("add_special_tokens", True)
        if others := [*(["text_pair"] if args[1:] else []), *kwargs.keys() - {"text", "split_special_tokens"}]:
            raise UsageError(f"encode cannot take {others[0]} together with add_bos or add_eos. Leave one out.")
        add_bos = adds_own and self.add_bos_token if add_bos is None else add_bos
        add_eos = adds_own and self.add_eos_token if add_eos is None else add_eos
        ids = super().encode(*args, add_special_tokens=False, **kwargs)
        return ([self.bos_id] if add_bos else []) + ids + ([self.eos_id] if add_eos else [])

    def decode_batch(self, tokens: Iterable[Any]) -> list[str]:
        """The text of each row, with its control tokens."""
        return [self.decode(row) for row in tokens]

    @property
    def n_words(self) -> int:
        """The size of the vocabulary, with its control tokens."""
        return len(self)

    @property
    def bos_id(self) -> int:
        return self.bos_token_id

    @property
    def eos_id(self) -> int:
        return self.eos_token_id

    @property
    def pad_id(self) -> int:
        return self.pad_token_id

    @property
    def special_tokens(self) -> dict[str, int]:
        """The id of each control token, by its name."""
        return {token.content: index for index, token in self.added_tokens_decoder.items() if token.special}
