"""The `tensorflow` backend: SavedModel and GraphDef."""
