//! The Proxmox VE API: failover, limits and errors. Each subject's calls are in a file of their
//! own.

mod arrivals;
mod ceph;
mod cluster;
mod ha;
mod lease;
mod log;
mod sdn;
mod silent_hosts;
mod storage;
mod tasks;
mod vms;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use bytes::Bytes;
use http::header::{AUTHORIZATION, CONTENT_LENGTH, CONTENT_TYPE};
use http::{HeaderValue, Method, Request, Response};
pub use lease::{StoredLease, Swap};
use secrecy::ExposeSecret;
use serde_json::Value;
use silent_hosts::SilentHosts;
use tasks::AwaitedTasks;
use tokio::sync::{Mutex, Semaphore};
use tokio::time::Instant;
use url::Url;
pub use vms::{Power, RunState};

use super::{Connector, Fault, Protocol, Tls, Transport};
use kedge_base::problem::Problem;
use kedge_model::ApiAccess;

/// Longer than the 30 s after which a host gives up forwarding.
const TIMEOUT: Duration = Duration::from_secs(40);
const GRANT_IT: &str = "add that privilege to the token's role; `kedge doctor` gives the command";

pub struct ProxmoxClient {
    settings: ApiAccess,
    transport: Result<Arc<dyn Transport>, Fault>,
    /// The endpoint that answered last.
    preferred: AtomicUsize,
    slots: Semaphore,
    /// Reads of VMs come by the hundred. They queue here first, so that any other request takes the
    /// next free slot.
    vm_reads: Semaphore,
    /// By storage. Parallel allocations time out on the storage's lock.
    allocating: std::sync::Mutex<BTreeMap<String, Arc<Mutex<()>>>>,
    pub(crate) arrivals: arrivals::Arrivals,
    silent_hosts: SilentHosts,
    awaited_tasks: AwaitedTasks,
}

#[derive(Debug, Clone, thiserror::Error)]
pub enum Error {
    #[error("{url}: {fault}")]
    Transport { url: Url, fault: Fault },
    #[error("{message} (HTTP {status} for {call})")]
    Api {
        call: String,
        status: u16,
        message: String,
    },
    #[error("the task failed: {status} ({upid})")]
    Task { upid: String, status: String },
}

type Params<'a> = &'a [(&'a str, String)];

/// What a call sends.
#[derive(Clone, Copy)]
enum Payload<'a> {
    Form(Params<'a>),
    Multipart { boundary: &'a str, body: &'a Bytes },
}

impl Error {
    fn status(&self) -> Option<u16> {
        match self {
            Self::Api { status, .. } => Some(*status),
            _ => None,
        }
    }

    /// Absent, duplicate, locked and stale are all HTTP 500, told apart only by their text.
    pub fn says(&self, fragment: &str) -> bool {
        matches!(self, Self::Api { message: text, .. } | Self::Task { status: text, .. } if text.contains(fragment))
    }

    /// Sending the same values again would not help.
    pub fn is_invalid(&self) -> bool {
        self.status() == Some(400)
    }

    /// The write may have happened, so only reading it again can tell.
    pub fn is_uncertain(&self) -> bool {
        matches!(
            self,
            Self::Transport {
                fault: Fault::NoReply(_),
                ..
            }
        ) || matches!(self.status(), Some(502 | 504 | 596 | 597))
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        match &error {
            Error::Api { status: 401, .. } => {
                Problem::new("Proxmox refused the API token (HTTP 401)")
                    .hint("check the token's secret, and that the token exists and has not expired")
            }
            Error::Api { status: 403, .. } => {
                Problem::new(format!("Proxmox: {error}")).hint(GRANT_IT)
            }
            Error::Transport {
                fault: Fault::Untrusted(_),
                ..
            } => Problem::new(format!("cannot trust Proxmox at {error}")).hint(
                "set `ca` to a copy of /etc/pve/pve-root-ca.pem, or leave it out if the hosts have \
                 public certificates; each endpoint must be a name or address in its certificate",
            ),
            Error::Transport {
                fault: Fault::UnlistedCertificate(_),
                ..
            } => Problem::new(format!("cannot trust Proxmox at {error}")).hint(
                "Proxmox may have renewed it: if `pvenode cert info` on that host shows this \
                 fingerprint, list it. To outlast renewals, replace `fingerprints` with `ca`, a copy \
                 of /etc/pve/pve-root-ca.pem, or with nothing for public certificates",
            ),
            Error::Transport { .. } => Problem::new(format!("cannot reach Proxmox at {error}"))
                .hint("check that the host is up, and the address and port in `endpoints`"),
            _ => Problem::new(format!("Proxmox: {error}")),
        }
    }
}

impl ProxmoxClient {
    pub fn new(connector: &dyn Connector, settings: &ApiAccess) -> Self {
        let tls = Tls {
            trust: settings.trust.clone(),
            identity: None,
        };
        Self {
            transport: match &settings.tunnels[..] {
                [] => connector.open(Protocol::Http, &tls),
                hosts => connector.open_tunnel(hosts, &settings.endpoints, &tls),
            },
            settings: settings.clone(),
            preferred: AtomicUsize::new(0),
            slots: Semaphore::new(settings.requests),
            vm_reads: Semaphore::new(settings.requests),
            allocating: Default::default(),
            arrivals: Default::default(),
            silent_hosts: SilentHosts::default(),
            awaited_tasks: AwaitedTasks::default(),
        }
    }

    pub fn serves(&self, settings: &ApiAccess) -> bool {
        let ApiAccess {
            endpoints,
            token,
            trust,
            tunnels,
            requests,
        } = &self.settings;
        *endpoints == settings.endpoints
            && token.expose_secret() == settings.token.expose_secret()
            && *trust == settings.trust
            && *tunnels == settings.tunnels
            && *requests == settings.requests
    }

    async fn get(&self, path: &str, params: Params<'_>) -> Result<Value, Error> {
        self.call(Method::GET, path, params).await
    }

    async fn rows(&self, path: &str, params: Params<'_>) -> Result<Vec<Value>, Error> {
        as_rows(self.get(path, params).await?, path)
    }

    async fn call(&self, method: Method, path: &str, params: Params<'_>) -> Result<Value, Error> {
        Ok(self.envelope(method, path, Payload::Form(params)).await?["data"].take())
    }

    /// Tries each endpoint in turn. A write goes to the next only if it cannot have reached the
    /// last.
    async fn envelope(
        &self,
        method: Method,
        path: &str,
        payload: Payload<'_>,
    ) -> Result<Value, Error> {
        let mut first_failure = None;
        for endpoint in self.endpoints() {
            match self.ask(endpoint, &method, path, payload, TIMEOUT).await {
                Err(error @ Error::Transport { .. }) => {
                    if method != Method::GET && error.is_uncertain() {
                        return Err(error);
                    }
                    first_failure.get_or_insert(error);
                }
                answer => {
                    if first_failure.is_some() {
                        self.prefer(endpoint);
                    }
                    return answer;
                }
            }
        }
        Err(first_failure.expect("there is at least one endpoint"))
    }

    /// Their positions in the settings, the preferred one first.
    fn endpoints(&self) -> impl ExactSizeIterator<Item = usize> + use<> {
        let first = self.preferred.load(Ordering::Relaxed);
        let count = self.settings.endpoints.len();
        (first..first + count).map(move |position| position % count)
    }

    fn prefer(&self, endpoint: usize) {
        self.preferred.store(endpoint, Ordering::Relaxed);
    }

    /// A list, from this endpoint and no other.
    async fn rows_from(
        &self,
        endpoint: usize,
        path: &str,
        timeout: Duration,
    ) -> Result<Vec<Value>, Error> {
        let reply = self.ask(endpoint, &Method::GET, path, Payload::Form(&[]), timeout);
        as_rows(reply.await?["data"].take(), path)
    }

    /// One call to one endpoint.
    async fn ask(
        &self,
        endpoint: usize,
        method: &Method,
        path: &str,
        payload: Payload<'_>,
        timeout: Duration,
    ) -> Result<Value, Error> {
        let _slot = self
            .slots
            .acquire()
            .await
            .expect("the semaphore is never closed");
        let is_read = method == Method::GET;
        if is_read && let Some(error) = self.silent_hosts.error_of(endpoint, path) {
            return Err(error);
        }
        let url = &self.settings.endpoints[endpoint];
        let asked = Instant::now();
        let response = self.exchange(url, method, path, payload, timeout).await;
        let response = response.map_err(|fault| Error::Transport {
            url: url.clone(),
            fault,
        })?;
        let answer = parse_response(response, format!("{method} /{path}"));
        if is_read && let Err(error) = &answer {
            self.silent_hosts
                .note(endpoint, path, error, asked.elapsed());
        }
        answer
    }

    async fn exchange(
        &self,
        base: &Url,
        method: &Method,
        path: &str,
        payload: Payload<'_>,
        timeout: Duration,
    ) -> Result<Response<Bytes>, Fault> {
        let form = match payload {
            Payload::Form(params) => url::form_urlencoded::Serializer::new(String::new())
                .extend_pairs(params)
                .finish(),
            Payload::Multipart { .. } => String::new(),
        };
        let mut token = HeaderValue::try_from(format!(
            "PVEAPIToken={}",
            self.settings.token.expose_secret()
        ))
        .map_err(|error| Fault::Unreachable(error.to_string()))?;
        token.set_sensitive(true);
        let request = Request::builder()
            .method(method)
            .header(AUTHORIZATION, token);
        let url = format!("{base}api2/json/{path}");
        let request = match (payload, method) {
            (Payload::Multipart { boundary, body }, _) => {
                (request.uri(url).header(CONTENT_LENGTH, body.len()))
                    .header(
                        CONTENT_TYPE,
                        format!("multipart/form-data; boundary={boundary}"),
                    )
                    .body(body.clone())
            }
            (_, &Method::POST | &Method::PUT) => {
                (request.uri(url).header(CONTENT_LENGTH, form.len()))
                    .header(CONTENT_TYPE, "application/x-www-form-urlencoded")
                    .body(form.into())
            }
            _ => request
                .uri(if form.is_empty() {
                    url
                } else {
                    format!("{url}?{form}")
                })
                .body(Bytes::new()),
        };
        let request = request.map_err(|error| Fault::Unreachable(error.to_string()))?;
        self.transport.clone()?.exchange(request, timeout).await
    }
}

fn parse_response(response: Response<Bytes>, call: String) -> Result<Value, Error> {
    let status = response.status();
    let reply: Value = serde_json::from_slice(response.body()).unwrap_or_default();
    if status.is_success() && reply.get("data").is_some() {
        return Ok(reply);
    }
    // Older hosts give the cause only in the status line.
    let phrase = response
        .extensions()
        .get::<hyper::ext::ReasonPhrase>()
        .map(|phrase| String::from_utf8_lossy(phrase.as_bytes()));
    let standard = if status.is_success() {
        Some("the reply is not Proxmox's")
    } else {
        status.canonical_reason()
    };
    let cause = reply["message"]
        .as_str()
        .or(phrase.as_deref())
        .or(standard)
        .unwrap_or_default()
        .trim();
    let fields = reply["errors"]
        .as_object()
        .into_iter()
        .flatten()
        .map(|(field, why)| format!(" {field}: {}", text(why).trim()));
    Err(Error::Api {
        call,
        status: status.as_u16(),
        message: (cause.to_owned() + &fields.collect::<String>()).replace('\n', " "),
    })
}

fn as_rows(data: Value, path: &str) -> Result<Vec<Value>, Error> {
    match data {
        Value::Array(rows) => Ok(rows),
        _ => Err(Error::Api {
            call: format!("GET /{path}"),
            status: 200,
            message: "the reply is not a list".into(),
        }),
    }
}

/// Proxmox sends the same field now as a number and now as a string.
fn text(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Null => String::new(),
        other => other.to_string(),
    }
}

fn is_set(value: &Value) -> bool {
    !matches!(&*text(value), "" | "0" | "false")
}
