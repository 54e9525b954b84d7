//! Short-lived client certificates, minted from a cluster's bundle and renewed unaided, and the
//! transports that use them.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::{Connector, Fault, Protocol, Tls, Transport};
use kedge_base::Time;
use kedge_base::problem::Problem;
use kedge_machineconfig::Credentials;
use kedge_model::Trust;
use kedge_sys::clock::Clock;

const LIFETIME: Duration = Duration::from_secs(24 * 3600);

type Mint = dyn Fn(Time, Duration) -> Result<Credentials, Problem> + Send + Sync;

pub struct Admin {
    pub connector: Arc<dyn Connector>,
    pub clock: Clock,
    protocol: Protocol,
    mint: Box<Mint>,
    current: Mutex<Option<Current>>,
}

struct Current {
    minted: Time,
    tls: Tls,
    transports: BTreeMap<Ipv4Addr, Arc<dyn Transport>>,
}

impl Admin {
    pub fn new(
        connector: Arc<dyn Connector>,
        clock: Clock,
        protocol: Protocol,
        mint: Box<Mint>,
    ) -> Self {
        Self {
            connector,
            clock,
            protocol,
            mint,
            current: Mutex::default(),
        }
    }

    /// The transport to a node, and whether it has been used before.
    pub fn transport(&self, node: Ipv4Addr) -> Result<(Arc<dyn Transport>, bool), Fault> {
        let now = self.clock.now();
        let mut slot = self.current.lock().expect("no holder panics");
        let current = match slot
            .take()
            .filter(|current| (current.minted..current.minted + LIFETIME / 2).contains(&now))
        {
            Some(current) => slot.insert(current),
            None => {
                let identity = (self.mint)(now, LIFETIME)
                    .map_err(|problem| Fault::Unreachable(problem.message))?;
                let tls = Tls {
                    trust: Trust::Authority(identity.ca.clone()),
                    identity: Some(identity),
                };
                slot.insert(Current {
                    minted: now,
                    tls,
                    transports: BTreeMap::new(),
                })
            }
        };
        if let Some(transport) = current.transports.get(&node) {
            return Ok((transport.clone(), true));
        }
        let transport = match current
            .transports
            .values()
            .next()
            .and_then(|it| it.another())
        {
            Some(transport) => transport,
            None => self.connector.open(self.protocol, &current.tls)?,
        };
        current.transports.insert(node, transport.clone());
        Ok((transport, false))
    }

    pub fn cached(&self, node: Ipv4Addr) -> Option<Arc<dyn Transport>> {
        self.current
            .lock()
            .expect("no holder panics")
            .as_ref()?
            .transports
            .get(&node)
            .cloned()
    }

    /// Drops a connection that may be dead without either side knowing.
    pub fn forget(&self, node: Ipv4Addr) {
        if let Some(current) = &mut *self.current.lock().expect("no holder panics") {
            current.transports.remove(&node);
        }
    }
}
