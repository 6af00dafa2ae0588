"""From a validated `Config` to a model, an optimizer and plans, and training with them."""
