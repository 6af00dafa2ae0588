"""The error for a script that runs again in each worker, for lack of a `__main__` guard."""

import multiprocessing

ADVICE = (
    "Under the start methods spawn and forkserver, each worker imports the script again, so put "
    'its training code under `if __name__ == "__main__":`, or use workers=0.'
)


def check_main_guard() -> None:
    """Raise in a new process that has come here while it imports its parent's script."""
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        raise RuntimeError(f"a new process is running the script from its top. {ADVICE}")
