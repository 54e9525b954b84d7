//! Requests and replies over a Unix socket that only its owner may use. Each is JSON, and ends
//! where its stream does.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::time::timeout;

use kedge_base::problem::Problem;

const LARGEST_REQUEST: u64 = 1 << 20;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

/// Removes its socket when dropped.
pub struct Server {
    listener: UnixListener,
    path: PathBuf,
}

impl Server {
    /// Replaces whatever a killed process left, so the caller must know that it is alone in `dir`.
    pub fn bind(dir: &Path, name: &str) -> Result<Self, Problem> {
        let path = dir.join(name);
        let _ = fs::remove_file(&path);
        let listener = File::open(dir).and_then(|dir| UnixListener::bind(short_path(&dir, name)));
        let listener = listener.and_then(|listener| {
            fs::set_permissions(&path, Permissions::from_mode(0o600)).map(|()| listener)
        });
        let listener = listener.map_err(|error| {
            Problem::new(format!("cannot listen: {error}")).in_file(path.display())
        })?;
        Ok(Self { listener, path })
    }

    /// Ends only if the socket fails.
    pub async fn serve<Q, A, F>(&self, answer: impl Fn(Q) -> F) -> Problem
    where
        Q: DeserializeOwned,
        A: Serialize,
        F: Future<Output = Result<A, Problem>>,
    {
        let handle = async |mut stream: UnixStream| {
            let mut request = Vec::new();
            timeout(
                REQUEST_TIMEOUT,
                (&mut stream)
                    .take(LARGEST_REQUEST)
                    .read_to_end(&mut request),
            )
            .await??;
            let reply = match serde_json::from_slice(&request) {
                Ok(request) => answer(request).await,
                Err(error) => Err(Problem::new(format!(
                    "the running kedge does not understand the request: {error}"
                ))),
            };
            stream.write_all(&serde_json::to_vec(&reply)?).await
        };
        let mut open = FuturesUnordered::new();
        loop {
            tokio::select! {
                accepted = self.listener.accept() => match accepted {
                    Ok((stream, _)) => open.push(handle(stream)),
                    Err(error) => return Problem::new(format!("cannot accept: {error}")).in_file(self.path.display()),
                },
                Some(_) = open.next() => {}
            }
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// The outer error says that nobody answered.
pub async fn ask<A: DeserializeOwned>(
    dir: &Path,
    name: &str,
    request: &impl Serialize,
    limit: Duration,
) -> io::Result<Result<A, Problem>> {
    let exchange = async {
        let dir = File::open(dir)?;
        let mut stream = UnixStream::connect(short_path(&dir, name)).await?;
        stream.write_all(&serde_json::to_vec(request)?).await?;
        stream.shutdown().await?;
        let mut reply = Vec::new();
        stream.read_to_end(&mut reply).await?;
        Ok(serde_json::from_slice(&reply)?)
    };
    timeout(limit, exchange).await?
}

/// A socket's address holds only 107 bytes.
fn short_path(dir: &File, name: &str) -> String {
    format!("/proc/self/fd/{}/{name}", dir.as_raw_fd())
}
