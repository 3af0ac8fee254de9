"""Running a user's function on tracers, with Python's aliases, branches and errors."""
