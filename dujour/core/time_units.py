"""Conversion factors between units of time."""

HOURS_PER_DAY = 24
SECONDS_PER_HOUR = 3600
SECONDS_PER_DAY = HOURS_PER_DAY * SECONDS_PER_HOUR

# The limits of a day and of a duration that a user passes.
MIN_YEAR = 1971
MAX_DURATION_SECONDS = 1e9
