"""From a config to a finished run. Nothing below this package knows a config or a run folder."""
