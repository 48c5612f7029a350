"""Loading, composing, converting and running transformers' PLM."""
