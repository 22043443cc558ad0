"""What the backbones that run in this process share."""
