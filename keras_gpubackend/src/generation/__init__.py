"""Text generation with KerasHub's causal language models, which would otherwise run op by op."""
