"""Measure: what each layer costs in each layout and implementation, and what each conversion costs."""
