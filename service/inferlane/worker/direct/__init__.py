"""BLS calls that go straight from one worker to another, under a lease from the front end."""
