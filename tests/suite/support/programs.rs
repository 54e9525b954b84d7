//! Running kedge and other programs, cut off from the user's own keys and configs.

use std::path::Path;
use std::process::{Command, Output};

/// A program found on PATH, with `home` as its home and nothing else from the environment.
pub fn program(name: &str, home: &Path) -> Command {
    let mut command = Command::new(name);
    command
        .env_clear()
        .current_dir(home)
        .env("HOME", home)
        .env("PATH", std::env::var_os("PATH").unwrap_or_default());
    command.env("SOPS_DISABLE_VERSION_CHECK", "1");
    command
}

pub fn kedge(home: &Path) -> Command {
    program(env!("CARGO_BIN_EXE_kedge"), home)
}

#[derive(Debug)]
pub struct Ran {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

pub trait Run {
    fn run(&mut self) -> Ran;

    /// Standard output of a run that must succeed.
    #[track_caller]
    fn succeed(&mut self) -> String {
        let ran = self.run();
        assert_eq!(
            ran.code,
            Some(0),
            "stdout:\n{}\nstderr:\n{}",
            ran.stdout,
            ran.stderr
        );
        ran.stdout
    }
}

impl Run for Command {
    #[track_caller]
    fn run(&mut self) -> Ran {
        let Output {
            status,
            stdout,
            stderr,
        } = self
            .output()
            .unwrap_or_else(|error| panic!("cannot run {:?}: {error}", self.get_program()));
        let text = |bytes: Vec<u8>| String::from_utf8_lossy(&bytes).into_owned();
        Ran {
            code: status.code(),
            stdout: text(stdout),
            stderr: text(stderr),
        }
    }
}
