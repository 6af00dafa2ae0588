"""From YAML to objects: `files.load` reads, `schema.read` validates, and `objects` builds.

Every command imports `errors`, so this file imports nothing.
"""
