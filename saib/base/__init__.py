"""What every layer shares: errors, argument checks, the compiler's settings and the file format."""
