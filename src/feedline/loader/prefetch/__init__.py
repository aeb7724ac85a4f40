"""Working ahead of the caller: `batches` reads the next steps, and `blocks` fetches what later reads will need."""
