"""The two ways in which native code can be missing."""


class BuildError(RuntimeError):
    """A native library could not be built or loaded."""


class Unavailable(BuildError):
    """This machine lacks what a native library needs; the message names the fix."""
