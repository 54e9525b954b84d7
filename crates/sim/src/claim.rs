//! Shares out 127.N.0.0/16 among the simulators on a machine.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, TcpListener};
use std::sync::atomic::{AtomicU32, Ordering};

use kedge_base::problem::Problem;

const NETWORKS: u32 = 254;

/// Held as a bound port, so the kernel frees it however the process ends.
#[derive(Debug)]
pub struct NetworkClaim {
    number: u8,
    _port: TcpListener,
}

impl NetworkClaim {
    pub fn number(&self) -> u8 {
        self.number
    }
}

pub fn claim_network() -> Result<NetworkClaim, Problem> {
    // Each claim starts somewhere new, away from clients that still dial a simulator that has just
    // ended.
    static CLAIMS: AtomicU32 = AtomicU32::new(0);
    let start = std::process::id().wrapping_add(CLAIMS.fetch_add(1, Ordering::Relaxed)) % NETWORKS;
    for offset in 0..NETWORKS {
        let number = ((start + offset) % NETWORKS + 1) as u8;
        let address = Ipv4Addr::new(127, number, 0, 254);
        match TcpListener::bind((address, 8005)) {
            Ok(port) => {
                return Ok(NetworkClaim {
                    number,
                    _port: port,
                });
            }
            Err(error) if error.kind() == ErrorKind::AddrInUse => {}
            Err(error) => {
                return Err(Problem::new(format!("cannot listen on {address}: {error}"))
                    .hint("the simulator needs all of 127.0.0.0/8 on loopback, as Linux has it"));
            }
        }
    }
    Err(Problem::new("port 8005 is taken on every loopback network")
        .hint("stop some simulators, or the program that listens on 0.0.0.0:8005"))
}
