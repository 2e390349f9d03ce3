"""The executor pool: places instances in workers, talks to them and keeps them alive."""
