"""Conversations as Arrow rows."""

from typing import Any

import pyarrow as pa
from datasets import Features, List, Value

from hf_plm.conversation import Conversation, conversations_in
from hf_plm.errors import DataError

ROW_FEATURES = Features(
    messages=List({"role": Value("string"), "content": Value("string"), "loss": Value("bool")}),
    media=List(
        {
            "kind": Value("string"),
            "path": Value("string"),
            "data": Value("large_binary"),
            "start_time": Value("float64"),
            "end_time": Value("float64"),
            "bbox_map": Value("string"),
        }
    ),
    regions=Value("string"),
    answers=List(Value("string")),
    origin=Value("string"),
)


def record_batch(conversations: list[Conversation]) -> pa.RecordBatch:
    # Arrow takes a named tuple as a struct, field by field.
    return pa.RecordBatch.from_struct_array(pa.array(conversations, pa.struct(ROW_FEATURES.arrow_schema)))


def saved_conversation(row: dict[str, Any]) -> Conversation:
    """A row that `read_conversations` made, and the user saved."""
    try:
        (conversation,) = conversations_in(pa.Table.from_pylist([row], ROW_FEATURES.arrow_schema).to_pydict())
    except (pa.ArrowException, TypeError) as error:
        problem = f"the row has the columns of read_conversations, but not their types ({error})"
        raise DataError(problem, "Store such rows with save_to_disk or to_parquet.", cause="bad value") from None
    return conversation
