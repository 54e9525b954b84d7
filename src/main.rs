fn main() -> std::process::ExitCode {
    kedge::cli::main()
}
