//! The Unix socket through which `kedge sim stats` and `kedge sim fault` reach a running simulator.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::time::timeout;

use super::{Fault, Simulator, Stats};
use crate::problem::Problem;

const SOCKET: &str = "sim.sock";
const PATIENCE: Duration = Duration::from_secs(10);
const LARGEST_REQUEST: u64 = 1 << 20;

/// A request is a fault or `null`, and ends where its stream does. The reply is the statistics after it.
type Reply = Result<Stats, Problem>;

/// Removes its socket when dropped.
pub struct Control {
    listener: UnixListener,
    path: PathBuf,
}

impl Control {
    pub fn bind(dir: &Path) -> Result<Self, Problem> {
        let path = dir.join(SOCKET);
        let listener = UnixListener::bind(&path).map_err(|error| {
            Problem::new(format!("cannot listen: {error}"))
                .in_file(path.display())
                .hint("use a new directory whose path is under 100 bytes long")
        })?;
        Ok(Self { listener, path })
    }

    /// Ends only if the socket fails.
    pub async fn answer(&self, simulator: &Simulator) -> Problem {
        loop {
            match self.listener.accept().await {
                Ok((stream, _)) => drop(tokio::spawn(timeout(PATIENCE, answer(stream, simulator.clone())))),
                Err(error) => return Problem::new(format!("cannot accept: {error}")).in_file(self.path.display()),
            }
        }
    }
}

impl Drop for Control {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.path);
    }
}

async fn answer(mut stream: UnixStream, simulator: Simulator) -> io::Result<()> {
    let mut request = Vec::new();
    (&mut stream).take(LARGEST_REQUEST).read_to_end(&mut request).await?;
    let reply: Reply = serde_json::from_slice::<Option<Fault>>(&request)
        .map_err(|error| Problem::new(format!("the simulator does not understand the request: {error}")))
        .and_then(|fault| fault.map_or(Ok(()), |fault| simulator.inject(fault)))
        .map(|()| simulator.stats());
    stream.write_all(&serde_json::to_vec(&reply)?).await
}

/// Injects the fault, if any, into the simulator that runs in `dir`, and reads its statistics.
pub async fn ask(dir: &Path, fault: Option<Fault>) -> Reply {
    let exchange = async {
        let mut stream = UnixStream::connect(dir.join(SOCKET)).await?;
        stream.write_all(&serde_json::to_vec(&fault)?).await?;
        stream.shutdown().await?;
        let mut reply = Vec::new();
        stream.read_to_end(&mut reply).await?;
        io::Result::Ok(serde_json::from_slice::<Reply>(&reply)?)
    };
    timeout(PATIENCE, exchange).await.unwrap_or_else(|late| Err(late.into())).map_err(|error| {
        Problem::new(format!("no simulator answers in {}: {error}", dir.display()))
            .hint("start one with `kedge sim up DIR`")
    })?
}
