//! Who answers at which address, and the way in for a connection and its requests.

use std::net::{Ipv4Addr, SocketAddrV4};

use bytes::Bytes;

use super::Guests;
use super::timeline::mix;
use crate::endpoint::{Body, Dropped, KUBERNETES_PORT, Listener, Peer, Refusal, TALOS_PORT};
use crate::talos::machine::Machine;
use crate::talos::pki::Tls;
use kedge_base::Time;

impl Guests {
    pub fn listeners(&self) -> Vec<Listener> {
        let nodes = self.machines.values().filter_map(Machine::address);
        let vips = self
            .clusters
            .values()
            .filter_map(|cluster| Some(cluster.vip?.address));
        let mut addresses: Vec<_> = nodes
            .flat_map(|ip| [TALOS_PORT, KUBERNETES_PORT].map(|port| SocketAddrV4::new(ip, port)))
            .chain(vips.map(|ip| SocketAddrV4::new(ip, KUBERNETES_PORT)))
            .collect();
        addresses.sort();
        addresses.dedup();
        addresses
            .into_iter()
            .filter_map(|address| self.answering(address).ok())
            .map(|(_, listener)| listener)
            .collect()
    }

    /// A TLS handshake. Kubernetes lets any client in, and turns it away at each request.
    pub fn dial(
        &mut self,
        address: SocketAddrV4,
        client_certificate: Option<&str>,
        now: Time,
    ) -> Result<Peer, Refusal> {
        self.catch_up(now);
        let (_, Listener { epoch, tls, .. }) = self.answering(address)?;
        let mut user = None;
        let (server_ca, roles) = match tls {
            Tls::Maintenance => (None, None),
            Tls::Kubernetes(ca, _) => {
                let client = client_certificate.and_then(|pem| ca.verify(pem, now).ok());
                user = client.as_ref().map(|client| client.name.clone());
                (
                    Some(ca.pem.clone()),
                    client.map(|client| client.organisations),
                )
            }
            Tls::Talos(ca, _) => {
                let refuse = |reason| Refusal::Certificate {
                    reason,
                    server_ca: ca.pem.clone(),
                };
                let pem = client_certificate.ok_or_else(|| refuse("certificate required"))?;
                let client = ca.verify(pem, now).map_err(refuse)?;
                if !client.only_client_auth {
                    return Err(refuse("bad certificate"));
                }
                (Some(ca.pem.clone()), Some(client.organisations))
            }
        };
        Ok(Peer {
            address,
            epoch,
            server_ca,
            roles,
            user,
        })
    }

    /// Whether a connection still stands, as of the last call that was given the time.
    pub fn is_open(&self, peer: &Peer) -> bool {
        self.answering(peer.address)
            .is_ok_and(|(_, listener)| listener.epoch == peer.epoch)
    }

    pub fn serve(
        &mut self,
        peer: &Peer,
        request: http::Request<Bytes>,
        now: Time,
    ) -> Result<http::Response<Body>, Dropped> {
        self.catch_up(now);
        let open = self
            .answering(peer.address)
            .ok()
            .filter(|(_, listener)| listener.epoch == peer.epoch);
        let disk = open.ok_or(Dropped)?.0.hardware.disk;
        if peer.address.port() == TALOS_PORT {
            self.serve_talos(disk, peer, &request)
        } else {
            self.serve_kubernetes(disk, peer, &request)
        }
    }

    pub(crate) fn machine_at(&self, ip: Ipv4Addr) -> Option<&Machine> {
        self.machines
            .values()
            .find(|machine| machine.address() == Some(ip))
    }

    fn answering(&self, address: SocketAddrV4) -> Result<(&Machine, Listener), Refusal> {
        let (machine, term) = match self.machine_at(*address.ip()) {
            Some(machine) => (machine, 0),
            None => {
                let vip = self.clusters.values().filter_map(|cluster| cluster.vip);
                let vip = vip
                    .into_iter()
                    .find(|vip| vip.address == *address.ip())
                    .ok_or(Refusal::NoRoute)?;
                let holder = if address.port() == KUBERNETES_PORT {
                    self.machines.get(&vip.holder)
                } else {
                    None
                };
                (holder.ok_or(Refusal::Closed)?, vip.term)
            }
        };
        let (epoch, tls) = match address.port() {
            TALOS_PORT => machine.apid(),
            KUBERNETES_PORT => machine.api_server(),
            _ => None,
        }
        .ok_or(Refusal::Closed)?;
        Ok((
            machine,
            Listener {
                address,
                epoch: epoch ^ mix(term),
                tls,
            },
        ))
    }
}
