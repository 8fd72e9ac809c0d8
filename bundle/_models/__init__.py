"""All that this package knows of the conventions of transformers, peft and diffusers."""
