"""From files to Ragged batches: sources, fields, shards, the plan and loaders."""
