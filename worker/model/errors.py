"""Why a model is not served, or not in the way that was tried. Messages are one line each."""


class LoadError(Exception):
    """The model cannot be served as asked."""


class NotPaged(LoadError):
    """The paged engine might answer wrongly for this model. The message says why."""
