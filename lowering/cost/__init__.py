"""The cost model: what work costs (`formula`, `dense`), how long that takes (`machine`), and `choices`."""
