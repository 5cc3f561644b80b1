"""A recording stand-in for `torch.cuda` and NCCL."""
