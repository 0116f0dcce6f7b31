//! An exact, fast LLM inference engine and server.
