"""For the processes that distseq owns: its command's, and the workers of an embedded Ray."""

import gc


def defer_full_collections() -> None:
    """They take a fifth of the time of importing torch and Ray, and find nothing. Young garbage goes as before."""
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, 1000)
