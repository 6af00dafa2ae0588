"""Starting a script again, recording it and comparing it: `verify` and `debug`."""
