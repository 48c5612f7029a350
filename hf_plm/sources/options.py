"""How sources are read."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from hf_plm.config.shared import DataConfig, OnErrorConfig, require_encoding
from hf_plm.config.train import EvaluateConfig
from hf_plm.core.conversation import RowKind
from hf_plm.log import get_logger
from hf_plm.processes import is_main_process
from hf_plm.rows.columns import COLUMNS, ColumnMapping
from hf_plm.rows.fields import normalize_key
from hf_plm.rows.labels import LABEL_COLUMNS
from hf_plm.rows.parser import ParseOptions
from hf_plm.rows.row_formats import PAIR_COLUMNS, TEXT_COLUMNS
from hf_plm.sources.spec import require_no_split
from hf_plm.sources.splits import OTHER_SPLIT_COLUMNS, SPLIT_COLUMN
from hf_plm.sources.text import KnownColumns
from hf_plm.storage import PathLike

logger = get_logger(__name__)


@dataclass(frozen=True, kw_only=True)
class ReadOptions(ParseOptions):
    """The repr is part of the cache key, so it leaves out what cannot change the cache."""

    media_root: PathLike | None = field(default=None, repr=False)  # The key has each shard's own.
    encoding: str | None = None
    split: str | None = None
    allow_urls: bool = False
    skip_broken_files: bool = False  # Count a file that cannot be read to its end as one more bad row, for a report.
    skip_bad_rows: bool = field(default=False, repr=False)
    for_pairs: bool = field(default=False, repr=False)  # A row that is no usable preference pair is a bad row.
    teaches: bool = field(default=True, repr=False)  # as in `Encoder`
    retry_downloads: bool = field(default=True, repr=False)  # those that failed when the cache was made
    num_proc: int | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_encoding(self.encoding)

    @property
    def kind(self) -> RowKind:
        if self.for_pairs:
            return RowKind.PAIRS
        return RowKind.PROMPTS if self.for_prompts else RowKind.ANSWERS

    @property
    def known_columns(self) -> KnownColumns:
        mapped = self._mapped_columns
        text_columns = TEXT_COLUMNS | {*PAIR_COLUMNS, "ground_truth", *mapped}
        return KnownColumns(COLUMNS | LABEL_COLUMNS | mapped, text_columns, self.prompt is not None)

    @property
    def reads_split_column(self) -> bool:
        return bool(self.split_columns)

    @property
    def split_columns(self) -> list[str]:
        """Without `split`, none is read."""
        hidden = {*map(normalize_key, self.ignore_columns), *self._mapped_columns}
        return (
            [] if SPLIT_COLUMN in hidden else [one for one in (SPLIT_COLUMN, *OTHER_SPLIT_COLUMNS) if one not in hidden]
        )

    @property
    def _mapped_columns(self) -> set[str]:
        return ColumnMapping(self.columns, self.ignore_columns, self.used_columns).mapped_columns

    def using(self, columns: Iterable[str]) -> "ReadOptions":
        """These columns are read by something else, such as a reward, and so are not reported as unused."""
        others = [name for name in columns if name.lower() not in COLUMNS and name not in (self.columns or {}).values()]
        return replace(self, used_columns=others)

    def require_no_reading(self, name: str) -> None:
        """For rows that are parsed already."""
        require_no_split(self.split, name)
        for setting in ("columns", "ignore_columns", "encoding", "prompt", "system"):
            if getattr(self, setting) and setting not in self.from_model:
                logger.warning("%s is prepared already, so %s does nothing to it.", name, setting)

    @staticmethod
    def from_config(config: DataConfig, kind: RowKind) -> "ReadOptions":
        """A command with no `on_error` is a report, and reads all that it can."""
        return ReadOptions(
            media_root=config.media_root,
            columns=config.columns,
            ignore_columns=config.ignore_columns or (),
            box_format=config.box_format,
            prompt=config.prompt,
            system=config.system,
            encoding=config.encoding,
            split=config.split,
            allow_urls=config.allow_urls,
            for_prompts=kind is RowKind.PROMPTS,
            for_pairs=kind is RowKind.PAIRS,
            keep_columns=kind is RowKind.PROMPTS
            or isinstance(config, EvaluateConfig)
            or bool(getattr(config, "metrics", None)),
            skip_broken_files=not isinstance(config, OnErrorConfig),
            skip_bad_rows=not isinstance(config, OnErrorConfig) or config.on_error == "skip",
            retry_downloads=is_main_process(),  # If another rank's try worked, the two would read different rows.
            num_proc=config.num_proc,
        )
