//! Tokenizers, chat templates and reply parsing.
