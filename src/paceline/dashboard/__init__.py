"""The dashboard: a web page over the public `Control`."""
