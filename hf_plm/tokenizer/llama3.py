"""The text-only tokenizer: loading, saving, the vocabulary, decoding and Meta's calls."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar, Self

import xxhash
from tokenizers import AddedToken

from hf_plm.errors import UsageError, require_at_least
from hf_plm.hub import fetch_tokenizer_files, hub_options_in
from hf_plm.storage import PathLike, expand_user
from hf_plm.tokenizer.batch_encoding import CallableTokenizer
from hf_plm.tokenizer.text_encoder import TextEncoder
from hf_plm.tokenizer.tokenizer_json import TokenizerFile, read_tokenizer_json, write_tokenizer_json
from hf_plm.tokenizer.vocabulary import (
    BEGIN_OF_TEXT,
    CONTROL_TOKENS,
    END_OF_TEXT,
    END_OF_TURN,
    read_tokenizer_model,
    unspell,
    write_tokenizer_model,
)


class Llama3Tokenizer(CallableTokenizer):
    """A transformers tokenizer that encodes in tiktoken.

    Args:
        vocab_file (`str` or `os.PathLike`, *optional*): A `tokenizer.model`, or a byte-level BPE `tokenizer.json`.
        tokenizer_file (`str` or `os.PathLike`, *optional*): A `tokenizer.json`, which wins over `vocab_file`.
        original_vocab_file (`str` or `os.PathLike`, *optional*): Meta's `original/tokenizer.model`, as a last resort.
        add_bos_token (`bool`, *optional*): Whether to put BOS before each text; by default, as the file says.
        add_eos_token (`bool`, *optional*): Whether to put EOS after each text; by default, as the file says.
        model_path (`str` or `os.PathLike`, *optional*): Meta's name for `vocab_file`.
        seq_len (`int`, *optional*): Meta's name for `model_max_length`.
        **kwargs: The arguments of `transformers.PreTrainedTokenizer`.
    """

    # `datasets` fingerprints a tokenizer by its `__dict__`, so the path lives outside it.
    __slots__ = ("name_or_path",)

    _special_tokens_map: dict[str, str | AddedToken]
    SPECIAL_TOKENS_ATTRIBUTES: list[str]
    pad_token: str | None

    vocab_files_names: ClassVar = {
        "vocab_file": "tokenizer.model",
        "tokenizer_file": "tokenizer.json",
        "original_vocab_file": "original/tokenizer.model",
    }
    _saved_settings: ClassVar[tuple[str, ...]] = (
        "padding_side",
        "truncation_side",
        "clean_up_tokenization_spaces",
        "split_special_tokens",
        "model_input_names",
    )

    def __init__(
        self,
        vocab_file: PathLike | None = None,
        *,
        tokenizer_file: PathLike | None = None,
        original_vocab_file: PathLike | None = None,
        add_bos_token: bool | None = None,
        add_eos_token: bool | None = None,
        model_path: PathLike | None = None,
        seq_len: int | None = None,
        **kwargs: Any,
    ) -> None:
        path = tokenizer_file or vocab_file or model_path or original_vocab_file
        require_at_least(1, seq_len=seq_len)
        if seq_len:
            kwargs["model_max_length"] = seq_len
        kwargs["name_or_path"] = name = str(kwargs.get("name_or_path") or path or "")
        if path is None:
            raise UsageError(
                f"No tokenizer.model, original/tokenizer.model or tokenizer.json was found in {name!r}. "
                "Give one of these files, or a folder or Hub repository that holds one."
            )
        if kwargs.get("add_prefix_space"):
            raise UsageError(f"The tokenizer of {name} adds a space before the text, which tiktoken does not.")
        file = _read(Path(path), name)
        self.vocabulary = file.vocabulary
        self.add_bos_token = file.prefix is not None if add_bos_token is None else add_bos_token
        self.add_eos_token = file.suffix is not None if add_eos_token is None else add_eos_token
        added = {**file.added_tokens, **kwargs.pop("added_tokens_decoder", {})}
        self._add_roles(file, kwargs)
        # A token that is given with flags, such as `lstrip`, replaces the stored one of its name.
        given = {one.content: one for one in kwargs.values() if isinstance(one, AddedToken) and _has_flags(one)}
        super().__init__(added_tokens_decoder=dict(sorted(added.items())), **kwargs)
        self.add_tokens(list(given.values()), special_tokens=True)
        self._normalize_state()

    def _add_roles(self, file: TokenizerFile, kwargs: dict[str, Any]) -> None:
        """Name, among the base class's arguments, the special tokens that they leave open."""
        for role, token in _default_roles(file).items():
            kwargs[role] = kwargs.get(role) or token

    def _normalize_state(self) -> None:
        """Put the state in one form, however it was loaded, so that equal tokenizers hash equally."""
        flagged = {token.content: token for token in self.added_tokens_decoder.values() if _has_flags(token)}
        roles = {role: str(token) for role, token in self._special_tokens_map.items() if token}
        self._special_tokens_map = {role: flagged.get(name, name) for role, name in roles.items()}
        self.SPECIAL_TOKENS_ATTRIBUTES = sorted(set(self.SPECIAL_TOKENS_ATTRIBUTES))
        named = set(roles.values())
        special = (token.content for token in self.added_tokens_decoder.values() if token.special)
        self._extra_special_tokens = [token for token in special if token not in named]
        self.init_kwargs = {name: getattr(self, name, None) for name in self._saved_settings}
        self._processor_class = None

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: PathLike, *args: Any, **kwargs: Any) -> Self:
        """Open a `tokenizer.model` or `tokenizer.json`, or a folder or Hub repository that holds one."""
        path = Path(source := expand_user(pretrained_model_name_or_path))
        if path.name == "tokenizer.json" and path.is_file():
            source = str(path.parent)  # Its settings lie beside it.
        elif path.suffix in (".model", ".json") and not path.exists():
            raise UsageError(f"The tokenizer file {path} does not exist. Check the path.")
        kwargs |= fetch_tokenizer_files(source, hub_options_in(kwargs))
        return super().from_pretrained(source, *args, **kwargs)

    def save_vocabulary(self, save_directory: str, filename_prefix: str | None = None) -> tuple[str, ...]:
        stem = Path(save_directory, f"{filename_prefix}-tokenizer" if filename_prefix else "tokenizer")
        json_path, model_path = Path(f"{stem}.json"), Path(f"{stem}.model")
        prefix = self.bos_token if self.add_bos_token else None
        suffix = self.eos_token if self.add_eos_token else None
        file = TokenizerFile(self.vocabulary, self.added_tokens_decoder, prefix, suffix)
        write_tokenizer_json(file, json_path, self._dropped)
        if not self.vocabulary.fits_tokenizer_model:
            return (str(json_path),)
        write_tokenizer_model(self.vocabulary, model_path)
        return str(json_path), str(model_path)

    def _save_pretrained(self, save_directory: str, file_names: tuple[str, ...], **options: Any) -> tuple[str, ...]:
        # The base class would also write the legacy added_tokens.json, which tokenizer.json supersedes.
        return file_names + self.save_vocabulary(save_directory, options.get("filename_prefix"))

    @property
    def fingerprint(self) -> str:
        """A digest of how text becomes ids. Prepared datasets and checkpoints store it, so it may not change."""
        added = [
            (index, token.content, token.special, token.normalized, token.single_word, token.lstrip, token.rstrip)
            for index, token in sorted(self.added_tokens_decoder.items())
        ]
        return xxhash.xxh3_64_hexdigest(json.dumps([self.vocabulary.digest, added]).encode())

    @property
    def vocab_size(self) -> int:
        return len(self.vocabulary)

    @property
    def eot_id(self) -> int:
        """The id that ends a turn."""
        return self._added_tokens_encoder.get(END_OF_TURN, self.eos_token_id)

    @property
    def stop_tokens(self) -> list[int]:
        """The ids on which generation stops."""
        ids = (self._added_tokens_encoder.get(END_OF_TEXT), self.eos_token_id, self.eot_id)
        return [index for index in dict.fromkeys(ids) if index is not None]

    def get_vocab(self) -> dict[str, int]:
        return {**self.vocabulary.ids, **self._added_tokens_encoder}

    def _update_trie(self, unique_no_split_tokens: list[str] | None = None) -> None:
        # The base class calls this whenever the added tokens change.
        self.encoder = TextEncoder(self.vocabulary, self._added_tokens_decoder)
        self._special_ids = frozenset(index for index, token in self._added_tokens_decoder.items() if token.special)

    def _convert_token_to_id(self, token: str) -> int | None:
        return self.vocabulary.ids.get(token, self._added_tokens_encoder.get(self.unk_token))

    def _convert_id_to_token(self, index: int) -> str | None:
        return self.vocabulary.names[index] if 0 <= index < len(self.vocabulary) else None

    def convert_ids_to_tokens(self, ids: Any, skip_special_tokens: bool = False) -> Any:
        """Token names; None for −100 and any other id outside the vocabulary."""
        ids = ids.tolist() if hasattr(ids, "tolist") else ids
        if skip_special_tokens and not isinstance(ids, int):
            ids = [index for index in ids if int(index) not in self._special_ids]
        return super().convert_ids_to_tokens(ids)

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        added = self._added_tokens_encoder
        pieces = (token.encode() if token in added else unspell(token) for token in tokens if token is not None)
        return b"".join(pieces).decode(errors="replace")

    def _decode(self, token_ids: int | list[int], skip_special_tokens: bool = False, **kwargs: Any) -> str:
        """Text, leaving out −100 and any other id outside the vocabulary."""
        added, pieces = self._added_tokens_decoder, self.vocabulary.pieces
        skipped = self._special_ids if skip_special_tokens else ()
        text = b"".join(
            added[index].content.encode() if index in added else pieces[index]
            for index in ([token_ids] if isinstance(token_ids, int) else token_ids)
            if index not in skipped and (0 <= index < len(pieces) or index in added)
        ).decode(errors="replace")
        # A saved setting is not followed: it would eat spaces that a byte-level vocabulary encodes on purpose.
        return self.clean_up_tokenization(text) if kwargs.get("clean_up_tokenization_spaces") else text

    # The calls of Meta's classes that transformers' lack, so that code written for those runs on this one.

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


def _has_flags(token: AddedToken) -> bool:
    return token.lstrip or token.rstrip or token.single_word


def _read(path: Path, name: str) -> TokenizerFile:
    if not path.is_file():
        raise UsageError(f"{path} is not a file. For a folder or a Hub repository, use from_pretrained.")
    with path.open("rb") as stream:
        if stream.read(64).lstrip(b"\xef\xbb\xbf \r\n\t").startswith(b"{"):
            return read_tokenizer_json(path, name)
    vocabulary = read_tokenizer_model(path)
    control = {
        len(vocabulary) + offset: AddedToken(token, special=True, normalized=False)
        for offset, token in enumerate(CONTROL_TOKENS)
    }
    return TokenizerFile(vocabulary, control, prefix=BEGIN_OF_TEXT, suffix=None)


def _default_roles(file: TokenizerFile) -> dict[str, str | None]:
    present = {token.content for token in file.added_tokens.values()}
    end = next((token for token in (END_OF_TEXT, "<|im_end|>", "<|endoftext|>") if token in present), None)
    begin = BEGIN_OF_TEXT if BEGIN_OF_TEXT in present else None
    return {"bos_token": file.prefix or begin, "eos_token": file.suffix or end, "pad_token": end}
