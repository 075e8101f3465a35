"""Training recommenders: sharded embedding tables, the input pipeline and the two learners."""
