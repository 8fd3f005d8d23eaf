"""Files of data sets that are not on this machine."""

from harness.errors import UserError


class DatasetUnreachable(UserError):
    """A data set's source gave no answer. A dry run goes on without it."""
