"""Device memory that other processes read or own: that of other workers, and of clients."""
