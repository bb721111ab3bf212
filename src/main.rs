fn main() -> std::process::ExitCode {
    tierfs::run()
}
