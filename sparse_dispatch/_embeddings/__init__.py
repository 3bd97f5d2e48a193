"""Embedding lookups with sparse gradients."""
