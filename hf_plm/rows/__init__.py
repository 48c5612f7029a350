"""One row, in any shape, to a `Conversation`. Nothing here opens a data file."""
