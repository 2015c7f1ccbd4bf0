"""The spool folder, which many processes and destinations share. docs/stored-formats.md specifies it.

<folder>/v1/<signal>-<key>/          a queue directory, for one destination
                           <owner>/  a process directory: one process's files, and its lock
                           dead/     dead letters
                           damaged/  damaged files, set aside
"""
