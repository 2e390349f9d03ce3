"""The queues that decide which of a model's requests run next, and on which instance."""
