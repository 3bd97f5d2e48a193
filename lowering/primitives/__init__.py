"""The operators that every rule reduces to. A file holds one's schema, fake, kernel call and derivative."""
