"""Starting a script again, recording it and comparing it: `verify` and `debug`.

Each has two sides. The command's side imports no torch: it starts the script (`launch.py`) and
reads what that recorded (`records.py`). The script's side is a `Recorder`, which the run loads.
"""
