"""What any server engine shares. Nothing here imports an engine."""
