"""Rotations, rounding and bit packing in plain PyTorch: the definition of a right answer."""

from oscar_kv.codec.codec import MAX_HEAD_DIM, SIDES, Codec, LayerCodec, fit_group_size, join_heads

__all__ = ["MAX_HEAD_DIM", "SIDES", "Codec", "LayerCodec", "fit_group_size", "join_heads"]
