"""The suite that serves real text models."""
