"""What a call can raise, whatever the transport."""


class RemoteError(Exception):
    """The base of this package's errors. Its text is the server's, if the server gave one."""

    request_id = ""
    """In a session, the request that failed. Empty if the session itself did."""


class InvalidRequest(RemoteError, ValueError):
    """The URL, an option or an input is wrong."""


class NotFound(RemoteError):
    """The server has no such model."""


class Unavailable(RemoteError):
    """The server cannot be reached, is too busy or is stopping. A later try may work."""


class DeadlineExceeded(RemoteError, TimeoutError):
    """The timeout passed."""


class AccessDenied(RemoteError):
    """The token is missing or wrong, or does not allow this."""


class Unsupported(RemoteError):
    """The model, the server or the transport cannot be used in this way."""


class Cancelled(RemoteError):
    """The call was cancelled, or its connection closed."""


class ModelError(RemoteError):
    """The model or the server failed while it handled the request."""
