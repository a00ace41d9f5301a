"""Every patch of another library, and every use of its private names. This is what an upgrade may break."""
