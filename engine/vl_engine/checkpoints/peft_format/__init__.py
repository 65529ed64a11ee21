"""The files in which PEFT saves a LoRA adapter."""
