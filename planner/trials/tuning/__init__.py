"""`planner tune`: tries plans for real, recalibrates after each, and settles on the fastest that was measured."""
