"""Names → files → records → conversations → cached datasets of examples."""
