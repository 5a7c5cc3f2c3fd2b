"""What a packed cache costs, measured against the model's own 16-bit cache."""
