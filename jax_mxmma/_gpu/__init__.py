"""What the GPU vendors share: a kernel's description, the disk cache and tuned choices."""
