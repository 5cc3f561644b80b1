"""A recording stand-in for CUDA and NCCL, and the tests that run the real GPU code on it. It is not hardware."""
