//! Child processes that end with this one, even if it is killed outright.

use std::ffi::OsStr;
use std::process::Stdio;

use tokio::process::Command;

/// A watcher kills the child's process group as soon as the pipe on standard input closes.
const SUPERVISOR: &str =
    r#"exec 9<&0; (read -r _ <&9; kill -9 0) >/dev/null 2>&1 & exec "$@" </dev/null 9<&-"#;

/// The program runs until the child's `stdin` is dropped, and has only `PATH` in its environment.
pub fn supervised(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new("/bin/sh");
    command
        .args(["-c", SUPERVISOR, "sh"])
        .arg(program)
        .process_group(0)
        .stdin(Stdio::piped())
        .kill_on_drop(true);
    command
        .env_clear()
        .envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
    command
}
