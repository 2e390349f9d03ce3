"""The executor pool: places lanes in workers, supervises them and carries their work."""
