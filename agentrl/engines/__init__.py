"""Whatever gives replies. An engine samples from the policy, and `clients` ask the models that are not trained."""
