"""LoRA adapters and soft prompts, from PEFT's files to the bank on the devices."""
