"""What the commands share: their arguments, the pipeline that those name, and printing."""
