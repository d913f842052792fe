"""What the end-to-end tests share: the real binary, a raw client and certificates."""
