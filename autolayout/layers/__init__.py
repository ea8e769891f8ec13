"""Layers: a captured graph cut into the pieces that are planned, with what each piece may and may not do."""
