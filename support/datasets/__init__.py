"""From files on disk, downloads or generators to cached arrays."""
