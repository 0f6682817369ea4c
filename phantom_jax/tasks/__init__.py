"""Everything that differs between classification and re-identification. See `base.Task`."""
