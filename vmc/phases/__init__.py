"""Phase diagrams from a sweep: crossings, scaling collapses, and m(h) or n(μ)."""
