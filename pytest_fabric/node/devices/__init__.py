"""The small interface that probes are written over, for CUDA with NCCL and for CPU with gloo."""
