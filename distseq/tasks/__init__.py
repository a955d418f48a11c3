"""The built-in tasks. They use only what `import distseq` offers, so each is also an example."""
