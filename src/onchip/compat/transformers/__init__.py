"""Attention for Hugging Face models: call `register()`, then load with `attn_implementation="onchip"`."""

__all__ = ["register"]


def register() -> None:
    """Adds "onchip" to transformers' attention implementations. Calling it again is harmless."""
    try:
        from transformers import AttentionInterface, AttentionMaskInterface
    except ImportError as error:
        raise ImportError("this needs transformers 5.17 or newer: pip install --upgrade transformers") from error

    from onchip.compat.transformers.attend import attend
    from onchip.compat.transformers.mask import describe

    AttentionInterface.register("onchip", attend)
    # With no mask function under the same name, transformers drops padding without a word.
    AttentionMaskInterface.register("onchip", describe)
