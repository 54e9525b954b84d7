//! How `kedge sim stats` and `kedge sim fault` reach a running simulator.

use std::path::Path;
use std::time::Duration;

use super::{Fault, Simulator, Stats};
use kedge_base::problem::Problem;
use kedge_sys::socket::{self, Server};

const SOCKET: &str = "sim.sock";

pub struct Control(Server);

impl Control {
    pub fn bind(dir: &Path) -> Result<Self, Problem> {
        Server::bind(dir, SOCKET).map(Self)
    }

    /// Ends only if the socket fails.
    pub async fn answer(&self, simulator: &Simulator) -> Problem {
        let inject = |fault: Option<Fault>| fault.map_or(Ok(()), |fault| simulator.inject(fault));
        self.0
            .serve(|fault| std::future::ready(inject(fault).map(|()| simulator.stats())))
            .await
    }
}

/// Injects the fault, if any, into the simulator that runs in `dir`, and reads its statistics.
pub async fn ask(dir: &Path, fault: Option<Fault>) -> Result<Stats, Problem> {
    socket::ask(dir, SOCKET, &fault, Duration::from_secs(10))
        .await
        .map_err(|error| {
            Problem::new(format!(
                "no simulator answers in {}: {error}",
                dir.display()
            ))
            .hint("start one with `kedge sim up DIR`")
        })?
}
