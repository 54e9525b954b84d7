//! Fetches from a server in a child process. libgit2 cannot be interrupted while it waits for DNS
//! or a socket, but a process can be killed, and its socket closes with it.

use std::fs;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::time::Duration;

use git2::{Oid, Repository};
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use super::config::SourceConfig;
use super::mirror::Failure;
use super::transport;
use kedge_base::problem::Problem;

/// The argument that makes kedge the child. It is no command for people.
pub const ARGUMENT: &str = "--fetch-for-parent";
/// Unlike the binary's path, this still leads to the running version after a package upgrade.
pub const THIS_PROGRAM: &str = "/proc/self/exe";
const CHECK_EVERY: Duration = Duration::from_millis(50);
/// How libgit2 names a pack that it is still receiving.
const PARTIAL_PACK_PREFIX: &str = "pack_git2_";

/// Holds no secret: the child reads the token and the key from their files.
#[derive(Serialize, Deserialize)]
struct Request {
    clone: PathBuf,
    url: String,
    branch: String,
    username: Option<String>,
    token_file: Option<PathBuf>,
    ssh_key_file: Option<PathBuf>,
    known_hosts_file: Option<PathBuf>,
    ca_file: Option<PathBuf>,
}

#[derive(Serialize, Deserialize)]
enum Reply {
    Head(String),
    Damage(String),
    Failed(Problem),
}

/// Brings the branch into `clone`, and gives its head. The child has ended by the time this
/// returns.
pub fn fetch(
    program: &Path,
    clone: &Repository,
    config: &SourceConfig,
    cancelled: &CancellationToken,
) -> Result<Oid, Failure> {
    remove_partial_packs(clone);
    let SourceConfig {
        url,
        branch,
        username,
        token_file,
        ssh_key_file,
        known_hosts_file,
        ca_file,
        ..
    } = config.clone();
    let clone = clone.path().to_owned();
    let request = Request {
        clone,
        url,
        branch,
        username,
        token_file,
        ssh_key_file,
        known_hosts_file,
        ca_file,
    };
    match run_child(program, &request, cancelled) {
        Ok(Reply::Head(head)) => Ok(head.parse::<Oid>()?),
        Ok(Reply::Damage(cause)) => Err(git2::Error::from_str(&cause).into()),
        Ok(Reply::Failed(problem)) => Err(problem.into()),
        Err(error) => Err(transport::cannot_fetch(
            config,
            format!("the fetching process failed: {error}"),
        )
        .into()),
    }
}

/// A child that was killed leaves one behind.
fn remove_partial_packs(clone: &Repository) {
    for entry in fs::read_dir(clone.path().join("objects/pack"))
        .into_iter()
        .flatten()
        .flatten()
    {
        if entry
            .file_name()
            .to_string_lossy()
            .starts_with(PARTIAL_PACK_PREFIX)
        {
            let _ = fs::remove_file(entry.path());
        }
    }
}

fn run_child(
    program: &Path,
    request: &Request,
    cancelled: &CancellationToken,
) -> io::Result<Reply> {
    let (mut ours, theirs) = UnixStream::pair()?;
    ours.set_read_timeout(Some(CHECK_EVERY))?;
    let mut child = Command::new(program)
        .arg0("kedge")
        .arg(ARGUMENT)
        .env_remove("SOPS_AGE_KEY")
        .process_group(0)
        .stdin(OwnedFd::from(theirs.try_clone()?))
        .stdout(OwnedFd::from(theirs))
        .spawn()?;
    let reply = exchange(&mut ours, request, cancelled);
    child.kill()?;
    child.wait()?;
    reply
}

fn exchange(
    socket: &mut UnixStream,
    request: &Request,
    cancelled: &CancellationToken,
) -> io::Result<Reply> {
    socket.write_all((serde_json::to_string(request)? + "\n").as_bytes())?;
    let mut reply = Vec::new();
    while !cancelled.is_cancelled() {
        match socket.read_to_end(&mut reply) {
            Ok(_) if reply.is_empty() => {
                return Err(io::Error::other("it ended without an answer"));
            }
            Ok(_) => return Ok(serde_json::from_slice(&reply)?),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(error) => return Err(error),
        }
    }
    Err(ErrorKind::TimedOut.into())
}

/// The child's `main`.
pub fn serve_parent() -> ExitCode {
    let line = io::stdin()
        .lines()
        .next()
        .and_then(Result::ok)
        .unwrap_or_default();
    let Ok(request) = serde_json::from_str(&line) else {
        return ExitCode::FAILURE;
    };
    // Standard input closes when the parent ends, even if that is killed outright.
    std::thread::spawn(|| {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL)
    });
    let reply = match fetch_here(request) {
        Ok(head) => Reply::Head(head.to_string()),
        Err(Failure::Damage(error)) => Reply::Damage(error.message().to_owned()),
        Err(Failure::Refused(_, problem) | Failure::Other(problem)) => Reply::Failed(problem),
    };
    match writeln!(io::stdout(), "{}", serde_json::json!(reply)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(_) => ExitCode::FAILURE,
    }
}

fn fetch_here(request: Request) -> Result<Oid, Failure> {
    let Request {
        clone,
        url,
        branch,
        username,
        token_file,
        ssh_key_file,
        known_hosts_file,
        ca_file,
    } = request;
    let usual = SourceConfig::for_url(url);
    let config = SourceConfig {
        branch,
        username,
        token_file,
        ssh_key_file,
        known_hosts_file,
        ca_file,
        ..usual
    };
    transport::fetch(
        &Repository::open_bare(clone)?,
        &config,
        &config.check()?,
        &CancellationToken::new(),
    )
}
