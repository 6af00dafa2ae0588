"""Distributed data parallel training: ranks, their batches, DDP and FSDP, and the device."""
