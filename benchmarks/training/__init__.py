"""One DDP job as three programs, each run as its user would: ours, torchrun's and Monarch's."""
