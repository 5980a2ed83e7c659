"""The exceptions that callers may catch."""


class PlannerError(Exception):
    """Base of every error that the planner raises on purpose."""


class InputError(PlannerError):
    """A file, flag or value is wrong. The message names the cause."""


class NothingFitsError(PlannerError):
    """The input is sound, but no plan fits in memory. The message says how near one came."""
