"""What hosting a script takes, whichever server it was written for."""
