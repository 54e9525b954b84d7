//! Running helm: in a home of its own, with secrets in memory files, and never outliving kedge.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use command_fds::CommandFdExt;
use rustix::fs::{MemfdFlags, Mode, fchmod, memfd_create};
use tempfile::TempDir;
use tokio::process::Command;

use kedge_base::problem::Problem;
use kedge_model::{Version, is_passing_error};
use kedge_sys::child_process::supervised;

/// The first that keeps `--labels` through a rollback.
const OLDEST: Version = Version::new(3, 13, 2);
/// `supervised` runs a shell script, which takes a descriptor below this for itself.
const FIRST_FREE_DESCRIPTOR: i32 = 10;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Helm's own message, which may quote values.
    #[error("{0}")]
    Refused(String),
    /// Nothing is known to be wrong with what helm was given.
    #[error("{0}")]
    Interrupted(String),
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::Interrupted(format!("cannot run helm: {error}"))
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        Problem::new(error.to_string())
    }
}

pub fn is_installed() -> bool {
    which::which("helm").is_ok()
}

pub struct Program {
    path: PathBuf,
    home: TempDir,
    pub version: Version,
}

pub struct Run {
    command: Command,
    limit: Duration,
    files: io::Result<Vec<OwnedFd>>,
}

impl Program {
    pub async fn find() -> Result<Self, Problem> {
        let path = which::which("helm").map_err(|_| Problem::new("helm is not on PATH"))?;
        let home = tempfile::Builder::new()
            .prefix("kedge-helm-")
            .permissions(PermissionsExt::from_mode(0o700))
            .tempdir();
        let program = Self {
            path,
            home: home.map_err(Error::from)?,
            version: OLDEST,
        };
        let reported = program
            .run(Duration::from_secs(60))
            .args(["version", "--template={{.Version}}"])
            .output()
            .await?;
        match reported.parse::<Version>() {
            Ok(version) if version >= OLDEST => Ok(Self { version, ..program }),
            _ => Err(Problem::new(format!(
                "helm is at `{reported:.40}`, and kedge needs {OLDEST} or later"
            ))),
        }
    }

    /// Holds only charts and indexes, and goes when this is dropped.
    pub fn home(&self) -> &Path {
        self.home.path()
    }

    pub fn run(&self, limit: Duration) -> Run {
        let mut command = supervised(&self.path);
        command
            .env("HOME", self.home())
            .env("TMPDIR", self.home())
            .current_dir(self.home());
        Run {
            command,
            limit,
            files: Ok(Vec::new()),
        }
    }
}

impl Run {
    pub fn arg(self, argument: impl AsRef<OsStr>) -> Self {
        self.args([argument])
    }

    pub fn args(mut self, arguments: impl IntoIterator<Item: AsRef<OsStr>>) -> Self {
        self.command.args(arguments);
        self
    }

    /// Passes these variables on from kedge's own environment.
    pub fn inherit(mut self, names: &[&str]) -> Self {
        self.command.envs(
            names
                .iter()
                .filter_map(|name| Some((name, std::env::var_os(name)?))),
        );
        self
    }

    /// Gives a flag a file that exists only in memory, and only for this run.
    pub fn private(mut self, flag: &str, content: &str) -> Self {
        self.files = self.files.and_then(|mut files| {
            let mut file = File::from(memfd_create("kedge", MemfdFlags::CLOEXEC)?);
            fchmod(&file, Mode::RUSR)?;
            file.write_all(content.as_bytes())?;
            let descriptor = rustix::io::fcntl_dupfd_cloexec(file, FIRST_FREE_DESCRIPTOR)?;
            self.command
                .arg(format!("{flag}=/proc/self/fd/{}", descriptor.as_raw_fd()));
            files.push(descriptor);
            Ok(files)
        });
        self
    }

    pub async fn finish(self) -> Result<(), Error> {
        self.output().await.map(drop)
    }

    pub async fn output(mut self) -> Result<String, Error> {
        let mut child = self
            .command
            .preserved_fds(self.files?)
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()?;
        let _supervisor_pipe = child.stdin.take();
        let too_long = |_| {
            Error::Interrupted(format!(
                "helm was stopped after {}",
                humantime::format_duration(self.limit)
            ))
        };
        let output = tokio::time::timeout(self.limit, child.wait_with_output())
            .await
            .map_err(too_long)??;
        let [stdout, stderr] =
            [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
        // `repo update` prints its cause apart from its error.
        let cause = stdout.lines().find_map(|line| line.strip_prefix('\t'));
        // Warnings come first.
        let error = stderr
            .strip_prefix("Error: ")
            .or_else(|| Some(stderr.split_once("\nError: ")?.1))
            .map(str::trim);
        match error {
            _ if output.status.success() => Ok(stdout.into_owned()),
            Some(error) if is_transient(error) => Err(Error::Interrupted(error.to_owned())),
            // It has appeared since the plan, and the next one will name it.
            Some(error) if error.contains("cannot be imported") => {
                Err(Error::Interrupted(error.to_owned()))
            }
            Some(error) => {
                Err(Error::Refused(cause.map_or(error.to_owned(), |cause| {
                    format!("{error}: {cause}")
                })))
            }
            None => Err(Error::Interrupted(format!(
                "helm ended with {}",
                output.status
            ))),
        }
    }
}

fn is_transient(error: &str) -> bool {
    is_passing_error(error)
        || error.contains("another operation (install/upgrade/rollback) is in progress")
}
