"""LoRA adapters: reading them, and folding them into a model."""
