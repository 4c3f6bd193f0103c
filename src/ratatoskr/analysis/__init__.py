"""Draw conclusions from a timeline: findings, differences, timing and cost, and inferred profiles."""
