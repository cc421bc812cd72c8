"""What our worker processes share."""

import multiprocessing
import os
import signal
import threading


def end_with_parent() -> None:
    """Send this worker SIGTERM once the process that started it is gone, by SIGKILL too."""
    parent = multiprocessing.parent_process()

    def watch() -> None:
        if parent is not None:
            parent.join()
            os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()
