//! The `verbatim` command.

fn main() -> std::process::ExitCode {
    if let Ok(executable) = std::env::current_exe() {
        verbatim::start_ranks_with(executable);
    }
    verbatim::cli::main()
}
