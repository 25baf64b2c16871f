"""The `vlm` captioner: a pretrained vision-language model."""
