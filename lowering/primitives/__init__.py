"""The operators that every rule reduces to. A file holds one's schema, fake, kernel call and derivative."""

from sparse_dispatch.lowering.primitives import derivatives  # noqa: F401  (importing it registers them)
