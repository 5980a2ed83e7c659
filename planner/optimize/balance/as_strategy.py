"""Writes the balancer's answer into a strategy."""

from simulator.cost.table import Split
from simulator.spec import Model, Strategy


def with_split(strategy: Strategy, split: Split, model: Model) -> Strategy:
    """The strategy with the balancer's answer written into it, in its shortest form."""
    sizes = [sum(segments) for segments in split]
    recomputed = [segments[0] for segments in split]

    # A sub-model's layers come first.
    encoder_sizes = []
    encoder_layers_left = model.encoder_layers
    for size in sizes:
        encoder_sizes.append(min(size, encoder_layers_left))
        encoder_layers_left -= encoder_sizes[-1]
    strategy = strategy.replace(
        layers_per_stage=tuple(size - other for size, other in zip(sizes, encoder_sizes, strict=True)),
        encoder_layers_per_stage=tuple(encoder_sizes) if model.encoders else None,
    )

    if recomputed == sizes:
        # No layer is left for the modules, unless the head has MTP layers.
        modules = strategy.recompute_modules if model.mtp_layers else ()
        return strategy.replace(recompute_layers="all", recompute_modules=modules)
    most = max(recomputed)
    if recomputed == [min(most, size) for size in sizes]:
        return strategy.replace(recompute_layers=most)
    return strategy.replace(recompute_layers=tuple(recomputed))
