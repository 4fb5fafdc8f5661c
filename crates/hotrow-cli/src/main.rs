//! The `hotrow` command.

fn main() -> std::process::ExitCode {
    hotrow_cli::run(std::env::args_os()).into()
}
