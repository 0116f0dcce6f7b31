//! Checkpoint files, the Hugging Face hub and the quantiser.
