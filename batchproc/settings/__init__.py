"""Every setting of the library and the daemon, each declared once."""
