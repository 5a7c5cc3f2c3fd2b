"""The cache across all layers. Engines translate their requests and steps into calls here."""
