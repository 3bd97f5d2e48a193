"""The operators that every rule reduces to. Each file holds one's schema, fake, kernel call and derivative."""
