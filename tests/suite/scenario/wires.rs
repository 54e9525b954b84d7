//! Connections to the simulator that need no socket, and that can copy the world at each write.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use http::{Method, Request, Response};
use http_body_util::BodyExt;
use kedge_io::clients::{Body, Connector, Fault, Protocol, Tls, Transport};
use kedge_model::Trust;
use kedge_sim::{Refusal, Session, Simulator};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);
const TALOS_READS: [&str; 10] = [
    "Get",
    "List",
    "Logs",
    "Read",
    "Version",
    "ServiceList",
    "EtcdAlarmList",
    "EtcdMemberList",
    "EtcdSnapshot",
    "EtcdStatus",
];

/// Called with a write's name just before it is sent, and again once it has taken effect but has
/// not been answered.
pub type Tap = Arc<dyn Fn(String) + Send + Sync>;

#[derive(Clone)]
pub struct Wires {
    pub simulator: Simulator,
    pub tap: Option<Tap>,
}

struct Wire {
    wires: Wires,
    protocol: Protocol,
    tls: Tls,
    /// gRPC keeps its connection, and so finds out late that a node has rebooted.
    kept: Mutex<Option<Session>>,
}

impl Connector for Wires {
    fn open(&self, protocol: Protocol, tls: &Tls) -> Result<Arc<dyn Transport>, Fault> {
        Ok(Arc::new(Wire {
            wires: self.clone(),
            protocol,
            tls: tls.clone(),
            kept: Mutex::default(),
        }))
    }

    /// The interop tests go through a real sshd.
    fn open_tunnel(
        &self,
        _: &[url::Url],
        _: &[url::Url],
        tls: &Tls,
    ) -> Result<Arc<dyn Transport>, Fault> {
        self.open(Protocol::Http, tls)
    }
}

impl Wire {
    async fn connect(&self, address: SocketAddr) -> Result<Session, Fault> {
        let trusts = |authority: Option<&str>| match &self.tls.trust {
            Trust::Authority(pem) => {
                authority.is_some_and(|authority| authority.trim() == pem.trim())
            }
            _ => true,
        };
        let untrusted = || Fault::Untrusted("invalid peer certificate: UnknownIssuer".into());
        match self.wires.simulator.dial(
            address,
            self.tls
                .identity
                .as_ref()
                .map(|identity| &*identity.certificate),
        ) {
            Ok(session) => trusts(session.authority().as_deref())
                .then_some(session)
                .ok_or_else(untrusted),
            Err(Refusal::Certificate { server_ca, .. }) if !trusts(Some(&server_ca)) => {
                Err(untrusted())
            }
            // Under TLS 1.3 a client learns only from its first request that it was turned away.
            Err(refusal @ Refusal::Certificate { .. }) => Err(Fault::NoReply(refusal.to_string())),
            Err(refusal) => {
                if refusal == Refusal::NoRoute {
                    tokio::time::sleep(CONNECT_TIMEOUT).await;
                }
                Err(Fault::Unreachable(refusal.to_string()))
            }
        }
    }

    fn is_write(&self, request: &Request<Bytes>) -> bool {
        match self.protocol {
            Protocol::Http | Protocol::ProxiedHttp => {
                let is_dry = request
                    .uri()
                    .query()
                    .is_some_and(|query| query.contains("dryRun"));
                let path = request.uri().path();
                let is_lease = path.contains("/mapping/usb");
                request.method() != Method::GET && path != "/schematics" && !is_dry && !is_lease
            }
            Protocol::Grpc => {
                !TALOS_READS.contains(&request.uri().path().rsplit('/').next().unwrap())
            }
        }
    }
}

#[async_trait]
impl Transport for Wire {
    async fn send(&self, request: Request<Bytes>) -> Result<Response<Body>, Fault> {
        let kept = self.kept.lock().unwrap().clone();
        let session = match kept {
            Some(session) => session,
            None => {
                self.connect(request.uri().authority().unwrap().as_str().parse().unwrap())
                    .await?
            }
        };
        *self.kept.lock().unwrap() =
            matches!(self.protocol, Protocol::Grpc).then(|| session.clone());
        let tap = self.wires.tap.as_ref().filter(|_| self.is_write(&request));
        let tap = tap.map(|tap| (tap, format!("{} {}", request.method(), request.uri())));
        if let Some((tap, name)) = &tap {
            tap(format!("before {name}"));
        }
        let mut call = std::pin::pin!(futures::future::maybe_done(session.call(request)));
        let _ = futures::poll!(call.as_mut());
        if let Some((tap, name)) = &tap {
            tap(format!("after {name}"));
        }
        call.as_mut().await;
        let response = call
            .take_output()
            .unwrap()
            .map_err(|dropped| Fault::NoReply(dropped.to_string()))?;
        Ok(response.map(|body| body.map_err(|never| match never {}).boxed_unsync()))
    }

    fn connections(&self) -> Option<u64> {
        matches!(self.protocol, Protocol::Grpc).then(|| self.kept.lock().unwrap().is_some().into())
    }
}
