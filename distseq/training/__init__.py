"""The one training loop, with its checkpoints and logs. It uses torch.distributed, and knows nothing of Ray."""
