"""A fork copies the locks of all threads, but only one thread, so a held lock stays held."""

import os
import threading

# A fork waits while another thread holds this.
no_fork = threading.RLock()
os.register_at_fork(
    before=no_fork.acquire, after_in_parent=no_fork.release, after_in_child=no_fork.release
)
