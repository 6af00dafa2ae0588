"""Integer arithmetic: epoch sizes, samplers, the shuffle and intervals. No torch, no I/O."""
