"""Training a run's replicas on stored tokens, and scoring with them."""
